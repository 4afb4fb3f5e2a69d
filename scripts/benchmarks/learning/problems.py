"""The suite's five problems. Each has the records that a user would bring, and others to test on."""

import csv
import json
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Records = list[dict[str, Any]]

TEST_PROMPTS = 400
E2E_TEST_PROMPTS = 200  # each has about seven texts
BETWEEN_REWARD = Path(__file__).parents[3] / "examples" / "between.py"


class Problem(NamedTuple):
    """How to make a problem's records, the one setting that scores them, and the training time of each arm."""

    make_records: Callable[[], tuple[Records, Records]]  # to train on, and to test on
    settings: dict[str, Any]
    minutes: float  # on one core
    sft_levels_off: bool = True  # within that time


def read_json_lines(name: str) -> Records:
    """Return the records of a JSON Lines file under `$ORARL_DATA`."""
    path = Path(os.environ["ORARL_DATA"], name)
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_csv(name: str, prompt: str, answer: str) -> Records:
    """Return two columns of a CSV under `$ORARL_DATA` as records."""
    with Path(os.environ["ORARL_DATA"], name).open(encoding="utf-8", newline="") as file:
        return [{"prompt": row[prompt], "answer": row[answer]} for row in csv.DictReader(file)]


def _with_some_prompts(records: Records, count: int) -> Records:
    prompts = sorted({record["prompt"] for record in records})
    chosen = set(random.Random(0).sample(prompts, count))
    return [record for record in records if record["prompt"] in chosen]


def _e2e() -> tuple[Records, Records]:
    test = read_csv("e2e/testset_w_refs.csv", "mr", "ref")
    return read_csv("e2e/devset.csv", "mr", "ref"), _with_some_prompts(test, E2E_TEST_PROMPTS)


def _wnut17() -> tuple[Records, Records]:
    test = read_json_lines("wnut17/test.jsonl")
    return read_json_lines("wnut17/train.jsonl"), _with_some_prompts(test, TEST_PROMPTS)


def _banking77() -> tuple[Records, Records]:
    test = read_csv("banking77/test.csv", "text", "category")
    return read_csv("banking77/train.csv", "text", "category"), _with_some_prompts(test, TEST_PROMPTS)


def _sums() -> tuple[Records, Records]:
    return _generate(_random_sum, response_field="solution", num_labelled=32, num_records=1000)


def _numbers() -> tuple[Records, Records]:
    return _generate(_random_number_request, response_field="oracle", num_labelled=60, num_records=600)


def _generate(
    make_record: Callable[[random.Random], dict[str, Any]], response_field: str, num_labelled: int, num_records: int
) -> tuple[Records, Records]:
    """Generate records with distinct prompts. Only the labelled ones keep the field that holds their response."""
    generator = random.Random(0)
    records_by_prompt: dict[str, dict[str, Any]] = {}
    while len(records_by_prompt) < num_records + TEST_PROMPTS:
        record = make_record(generator)
        records_by_prompt[record["prompt"]] = record

    records = list(records_by_prompt.values())
    for record in records[num_labelled:]:
        del record[response_field]
    return records[:num_records], records[num_records:]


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


PROBLEMS = {
    "e2e": Problem(_e2e, {"data.task": "text"}, minutes=12),
    "wnut17": Problem(_wnut17, {"data.task": "entities"}, minutes=9, sft_levels_off=False),
    "banking77": Problem(_banking77, {"data.task": "classification"}, minutes=9, sft_levels_off=False),
    "sums": Problem(_sums, {"data.task": "math"}, minutes=9),
    "numbers": Problem(_numbers, {"reward.function": f"{BETWEEN_REWARD}:is_right"}, minutes=3),
}
