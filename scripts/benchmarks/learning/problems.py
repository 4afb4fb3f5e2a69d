"""The suite's four problems. Each has labelled and unlabelled training records, a split to tune on, and one to test."""

import json
import os
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from orarl.data.generated import timelines

Records = list[dict[str, Any]]

TUNE_SIZE = 96
TEST_SIZE = 192


class Splits(NamedTuple):
    """A problem's records."""

    labelled: Records  # these have a whole response to imitate
    unlabelled: Records  # a response to these can only be scored
    tune: Records
    test: Records


class Problem(NamedTuple):
    """How to make a problem's records, and the settings that all its runs share."""

    make_splits: Callable[[], Splits]
    settings: dict[str, Any]


def read_real_data(name: str) -> Records:
    """Return the records of a JSON Lines file under `$ORARL_DATA`."""
    path = Path(os.environ["ORARL_DATA"], name)
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _timeline_splits() -> Splits:
    records = list(timelines.rows("train"))
    num_held_out = TUNE_SIZE + TEST_SIZE
    return Splits(
        labelled=records[num_held_out:],
        unlabelled=[],
        tune=records[:TUNE_SIZE],
        test=records[TUNE_SIZE:num_held_out],
    )


def _xquad_splits() -> Splits:
    """Hold out all the questions on the training file's last paragraphs to tune on."""
    records = read_real_data("xquad/train.jsonl")
    held_out = {_paragraph(record) for record in records[-TUNE_SIZE:]}
    return Splits(
        labelled=[record for record in records if _paragraph(record) not in held_out],
        unlabelled=[],
        tune=[record for record in records if _paragraph(record) in held_out],
        test=read_real_data("xquad/val.jsonl"),
    )


def _paragraph(record: dict[str, Any]) -> str:
    return record["prompt"].partition("\n\n")[0]


def _sum_splits() -> Splits:
    return _generate_splits(_random_sum, response_field="solution", num_labelled=32, num_unlabelled=968)


def _number_splits() -> Splits:
    return _generate_splits(_random_number_request, response_field="oracle", num_labelled=60, num_unlabelled=540)


def _generate_splits(
    make_record: Callable[[random.Random], dict[str, Any]], response_field: str, num_labelled: int, num_unlabelled: int
) -> Splits:
    """Generate records with distinct prompts. Only the labelled ones keep the field that holds their response."""
    tune_start = num_labelled + num_unlabelled
    test_start = tune_start + TUNE_SIZE
    generator = random.Random(0)
    records_by_prompt: dict[str, dict[str, Any]] = {}
    while len(records_by_prompt) < test_start + TEST_SIZE:
        record = make_record(generator)
        records_by_prompt[record["prompt"]] = record

    records = list(records_by_prompt.values())
    for record in records[num_labelled:]:
        del record[response_field]
    return Splits(
        labelled=records[:num_labelled],
        unlabelled=records[num_labelled:tune_start],
        tune=records[tune_start:test_start],
        test=records[test_start:],
    )


def _random_sum(generator: random.Random) -> dict[str, Any]:
    terms = [generator.randint(11, 99) for _ in range(4)]
    total = terms[0]
    working = []
    for term in terms[1:]:
        working.append(f"{total} + {term} = {total + term}")
        total += term
    return {
        "prompt": f"What is {' + '.join(map(str, terms))}? End with <answer>number</answer>.",
        "answer": str(total),
        "solution": "\n".join(working),
    }


def _random_number_request(generator: random.Random) -> dict[str, Any]:
    kinds = [("an even number", 2, 0), ("an odd number", 2, 1), ("a multiple of 5", 5, 0)]
    description, modulus, remainder = generator.choice(kinds)
    low = generator.randint(100, 980)
    high = low + generator.randint(11, 19)
    right_numbers = [number for number in range(low + 1, high) if number % modulus == remainder]
    return {
        "prompt": f"Name {description} between {low} and {high}. Reply with the number alone.",
        "right": right_numbers,
        "oracle": str(generator.choice(right_numbers)),
    }


def is_between(completions: list[str], right: list[list[int]], **_: Any) -> list[float]:
    """Reward each completion that is nothing but one of its record's right numbers."""
    rewards = []
    for completion, right_numbers in zip(completions, right, strict=True):
        match = re.fullmatch(r"\s*([0-9]+)\.?\s*", completion)
        is_right = match is not None and int(match[1]) in right_numbers
        rewards.append(float(is_right))
    return rewards


PROBLEMS = {
    "timelines": Problem(_timeline_splits, {"rollout.max_new_tokens": 20}),
    "xquad": Problem(_xquad_splits, {"rollout.max_new_tokens": 16}),
    "sums": Problem(_sum_splits, {"data.task": "math", "rollout.max_new_tokens": 52}),
    "numbers": Problem(_number_splits, {"reward.function": f"{__file__}:is_between", "rollout.max_new_tokens": 6}),
}
