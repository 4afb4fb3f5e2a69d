"""Validation generates the greedy response to equal prompts once."""

import pytest

from orarl.workers.group import WorkerGroup
from tests.helpers import tiny

ROWS = tiny.rows(3)
REPEATED = [row | {"answer": answer} for answer in tiny.WORDS[:4] for row in ROWS]  # each prompt has four references


@pytest.fixture
def validate(train, tmp_path):
    """Return the lines of the first validation on these rows."""

    def run(rows, *overrides):
        path = tiny.write_jsonl(tmp_path / f"val{len(rows)}.jsonl", rows)
        return train(f"data.val_files={path}", "trainer.steps=1", "validation.batch_size=1", *overrides).answers(0)

    return run


def test_a_repeated_prompt_is_decoded_once_and_scored_against_each_label(validate, monkeypatch):
    responses = [line["response"] for line in validate(ROWS)]
    greedy_requests = []
    generate = WorkerGroup.generate

    def count_requests(self, requests, *arguments, **options):
        if options.get("greedy"):
            greedy_requests.append(len(requests))
        return generate(self, requests, *arguments, **options)

    monkeypatch.setattr(WorkerGroup, "generate", count_requests)
    lines = validate(REPEATED)
    assert greedy_requests == [3, 3]  # before and after the step
    assert [line["response"] for line in lines] == responses * 4
    assert [line["answer"] for line in lines] == [row["answer"] for row in REPEATED]


def test_each_record_of_a_repeated_prompt_has_samples_of_its_own(validate):
    lines = validate(REPEATED, "validation.greedy_only=false", "validation.k=3")
    samples = [tuple(sample["response"] for sample in line["samples"]) for line in lines]
    assert {len(of_record) for of_record in samples} == {3}
    assert len(set(samples)) == len(REPEATED)
