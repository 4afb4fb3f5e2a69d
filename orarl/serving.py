"""Give an exported model a record exactly as its validation did."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import StoppingCriteriaList

from orarl.config.schema import Config
from orarl.data.media.frames import decode
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.records.reading import read_row
from orarl.tasks import CUSTOM, task_of
from orarl.trainer.run import protocol_config
from orarl.trainer.run.protocol import Protocol
from orarl.types import Prompt, Record

__all__ = ["model_inputs"]

ROW_NAME = "the row"  # stands where a file's name would, as in error messages


class _Export(NamedTuple):
    """An exported model, opened without its weights."""

    config: Config
    builder: PromptBuilder
    token_limits: Mapping[str, int]  # those of its validation, by task


def model_inputs(model: str | Path, row: dict[str, Any], source: str | None = None) -> dict[str, Any]:
    """Return the arguments of transformers' `generate` for one record, given a run's `model/` folder.

    The record needs no label. Its media paths start at the working directory. If the run's sources were prompted
    differently, `source` names the one to follow.
    """
    export = _open_export(str(model), source)
    config = export.config
    files = export.builder.files
    record = read_row(config.data, row, config.data.source_settings("val")[0])
    (prompt,) = export.builder.build([record], config.media)
    input_ids = torch.tensor(prompt.ids, dtype=torch.long)[None]  # [1, T]

    inputs = _media_inputs(export.builder, record, prompt, input_ids) if prompt.media else {}
    if config.rollout.stop:
        inputs["stopping_criteria"] = _stopping_criteria(config.rollout.stop, files.tokenizer, prompt.length)
    return inputs | {
        "input_ids": input_ids,
        "attention_mask": torch.ones_like(input_ids),
        "max_new_tokens": _token_limit(record, export.token_limits),
        "suppress_tokens": list(files.banned_ids) or None,
        "eos_token_id": list(files.eos_ids),
        "do_sample": False,
        "repetition_penalty": 1.0,
    }


def _media_inputs(builder: PromptBuilder, record: Record, prompt: Prompt, input_ids: torch.Tensor) -> dict[str, Any]:
    vision = builder.files.vision
    frames = [decode(item) for item in prompt.media]
    inputs = vision.process(builder.render(record), prompt.media, frames)
    if "mm_token_type_ids" in inputs:  # The processor's are for its token ids, which may differ from ours.
        inputs["mm_token_type_ids"] = torch.tensor(vision.processor.create_mm_token_type_ids(input_ids.tolist()))
    positions = vision.positions(builder.files.config, prompt)
    if positions is not None:
        inputs["position_ids"] = positions[:, None]
    return inputs


def _token_limit(record: Record, limits: Mapping[str, int]) -> int:
    """Return the limit of the record's source, or else of its task in validation, or else a default for the task."""
    if record.source_settings.max_new_tokens:
        return record.source_settings.max_new_tokens
    if record.task in limits:
        return limits[record.task]
    if record.task == CUSTOM:
        return max(limits.values())
    return task_of(record).max_new_tokens


def _stopping_criteria(stop_strings: Sequence[str], tokenizer: Any, prompt_length: int) -> StoppingCriteriaList:
    """Stop at these strings in the response alone. transformers' `stop_strings` also match across the prompt's end."""

    def has_stopped(input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:  # [B]
        responses = tokenizer.batch_decode(input_ids[:, prompt_length:])
        stopped = [any(text in response for text in stop_strings) for response in responses]
        return torch.tensor(stopped, device=input_ids.device)

    return StoppingCriteriaList([has_stopped])


@cache
def _open_export(folder: str, source: str | None) -> _Export:
    protocol = Protocol.read(Path(folder))
    if protocol is None:
        raise InputError(f"{folder} has no orarl.json. Name the model/ folder of a run.")
    entry = {"path": ROW_NAME, "name": source} if source else ROW_NAME
    requested = Config().with_settings({"model.path": folder, "data.val_files": [entry]})
    # No code that the export names may run here. Its tools are described by their stored schemas instead.
    config = protocol_config.with_protocol(
        requested, protocol, without=("reward.", "validation.reward", "tools.", "env.")
    )
    builder = PromptBuilder(ModelFiles(folder, config.model), config.data, described=protocol.tool_schemas)
    return _Export(config, builder, protocol.token_limits)
