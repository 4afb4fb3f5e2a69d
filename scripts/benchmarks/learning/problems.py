"""The suite's four problems. Each has labelled and unlabelled training records, a split to tune on, and one to test."""

import json
import os
import random
import re
from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple

from orarl.data.generated import timelines

Records = list[dict[str, Any]]
TUNE, TEST = 96, 192


class Splits(NamedTuple):
    labelled: Records  # these have a whole reply to imitate
    others: Records  # these can only be scored
    tune: Records
    test: Records


class Problem(NamedTuple):
    splits: Callable[[], Splits]
    settings: dict[str, Any]


def real_data(name: str) -> Records:
    return [json.loads(line) for line in (Path(os.environ["ORARL_DATA"]) / name).read_bytes().splitlines()]


def timeline_splits() -> Splits:
    records = list(timelines.rows("train"))
    return Splits(records[TUNE + TEST :], [], records[:TUNE], records[TUNE : TUNE + TEST])


def xquad_splits() -> Splits:
    """The questions on the last paragraphs of the training file are held out to tune on."""
    records = real_data("xquad/train.jsonl")
    held = {record["prompt"].partition("\n\n")[0] for record in records[-TUNE:]}
    tune = [record for record in records if record["prompt"].partition("\n\n")[0] in held]
    return Splits([record for record in records if record not in tune], [], tune, real_data("xquad/val.jsonl"))


def _partly_labelled(make: Callable[[random.Random], dict[str, Any]], label: str, labelled: int, others: int) -> Splits:
    """No prompt comes twice. Only the first records keep the field that holds their reply."""
    generator = random.Random(0)
    made: dict[str, dict[str, Any]] = {}
    while len(made) < labelled + others + TUNE + TEST:
        record = make(generator)
        made[record["prompt"]] = record
    records: Iterator[dict[str, Any]] = iter(made.values())
    whole = list(islice(records, labelled))
    bare = ({key: value for key, value in record.items() if key != label} for record in records)
    return Splits(whole, *(list(islice(bare, count)) for count in (others, TUNE, TEST)))


def _sum(generator: random.Random) -> dict[str, Any]:
    terms = [generator.randint(11, 99) for _ in range(4)]
    totals = list(accumulate(terms))
    return {
        "prompt": f"What is {' + '.join(map(str, terms))}? End with <answer>number</answer>.",
        "answer": str(totals[-1]),
        "solution": "\n".join(f"{totals[n]} + {terms[n + 1]} = {totals[n + 1]}" for n in range(3)),
    }


def _number_between(generator: random.Random) -> dict[str, Any]:
    kind, step, rest = generator.choice([("an even number", 2, 0), ("an odd number", 2, 1), ("a multiple of 5", 5, 0)])
    low = generator.randint(100, 980)
    high = low + generator.randint(11, 19)
    right = [number for number in range(low + 1, high) if number % step == rest]
    return {
        "prompt": f"Name {kind} between {low} and {high}. Reply with the number alone.",
        "right": right,
        "oracle": str(generator.choice(right)),
    }


def is_between(completions: list[str], right: list[list[int]], **_: Any) -> list[float]:
    numbers = (re.fullmatch(r"\s*([0-9]+)\.?\s*", reply) for reply in completions)
    return [float(bool(number and int(number[1]) in own)) for number, own in zip(numbers, right, strict=True)]


PROBLEMS = {
    "timelines": Problem(timeline_splits, {"rollout.max_new_tokens": 20}),
    "xquad": Problem(xquad_splits, {"rollout.max_new_tokens": 16}),
    "sums": Problem(
        lambda: _partly_labelled(_sum, "solution", 32, 968), {"data.task": "math", "rollout.max_new_tokens": 52}
    ),
    "numbers": Problem(
        lambda: _partly_labelled(_number_between, "oracle", 60, 540),
        {"reward.function": f"{__file__}:is_between", "rollout.max_new_tokens": 6},
    ),
}
