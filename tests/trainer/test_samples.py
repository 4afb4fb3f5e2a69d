"""The samples log says which stage dropped each row. It goes by the trace's declarations, and not by stage names."""

from types import SimpleNamespace

import numpy as np
import torch
from verl import DataProto

from orarl.trainer.logs.samples import trace_groups
from orarl.trainer.logs.trace import StageOutput
from orarl.types import Record


def batch(*uids, advantage=0.0):
    """Make a batch with a group of one row for each uid."""
    example = SimpleNamespace(record=Record("row 1", "say red", "red", "extractive_qa"))
    values = {
        "example": example,
        "prompt": SimpleNamespace(media=()),
        "sample": 0,
        "is_oracle_row": False,
        "response_text": "red",
    }
    columns = {name: np.array([value] * len(uids), dtype=object) for name, value in values.items()}
    columns["uid"] = np.array(uids, dtype=object)
    tensors = {"advantages": torch.full((len(uids), 1), advantage), "response_mask": torch.ones(len(uids), 1)}
    return DataProto.from_dict(tensors, columns)


def rows_by_uid(trace):
    return {group["uid"]: group["rows"][0] for group in trace_groups(trace)}


def test_a_row_is_dropped_by_the_next_stage_of_its_round_or_by_the_stage_that_ran_the_rounds():
    trace = [
        StageOutput("sample", batch("a", "b", "c")),
        StageOutput("sieve", batch("a", "b")),
        StageOutput("sample", batch("d", "e", "f"), round=1),
        StageOutput("sieve", batch("d", "e"), round=1),
        StageOutput("redraw", batch("a", "d")),
    ]
    dropped_by = {uid: row["dropped_by"] for uid, row in rows_by_uid(trace).items()}
    assert dropped_by == {"a": None, "b": "redraw", "c": "sieve", "d": None, "e": "redraw", "f": "sieve"}


def test_a_row_keeps_the_advantage_that_a_selecting_stage_of_any_name_saw():
    trace = [
        StageOutput("estimate", batch("a", "b", advantage=1.0)),
        StageOutput("pick", batch("a", advantage=2.0), selects_rows=True),
    ]
    rows = rows_by_uid(trace)
    assert rows["a"]["advantage_at_selection"] == 1.0
    assert rows["a"]["advantage"] == 2.0
    assert rows["a"]["kept"]
    assert not rows["b"]["kept"]
