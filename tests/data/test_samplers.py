import json
from collections import Counter

import pytest

from orarl.data.samplers import build_sampler
from orarl.data.settings import DataConfig, SamplerConfig
from orarl.errors import InputError
from orarl.types import Record

RECORDS = [Record("", "", "", task, file=int(task == "a")) for task in "b" * 7 + "a" * 3]


def sampler(**settings):
    return build_sampler(
        SamplerConfig(), DataConfig(**{"train_files": ["x", "y"], "prompts_per_step": 2} | settings), RECORDS, 1, 42
    )


def test_tasks_take_turns_in_name_order_and_partial_batches_are_dropped():
    subject = sampler(group_by_task=True)
    batches = [subject.draw(2) for _ in range(8)]
    assert ["".join(RECORDS[row].task for row in batch) for batch in batches] == ["aa", "bb", "bb", "bb"] * 2
    assert len({row for batch in batches[:4] for row in batch}) == 8
    with pytest.raises(InputError, match="a has 3 records"):
        sampler(group_by_task=True, prompts_per_step=4)


def test_files_are_drawn_by_weight():
    assert Counter(RECORDS[row].file for row in sampler(file_weights=[1, 3]).draw(40)) == {0: 10, 1: 30}


@pytest.mark.parametrize("settings", [{"group_by_task": True}, {"file_weights": [1, 3]}])
def test_a_restored_sampler_draws_the_same(settings):
    first, second = sampler(**settings), sampler(**settings)
    for _ in range(3):
        first.draw(2)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [first.draw(2) for _ in range(9)] == [second.draw(2) for _ in range(9)]
