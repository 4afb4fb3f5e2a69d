"""Rewards in every convention, and ones that misbehave. No torch here: reward processes import this."""

import asyncio
import os
import time

import numpy as np


def native(response, answer, bonus=0.0):
    return float(response == answer) + bonus


def other_names(completion, label):
    return completion == label


def with_field(response, level):
    return level


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "index": extra_info["index"], "pred": data_source}


def trl_style(completions, answer, level, **kwargs):
    assert len(kwargs["prompts"]) == len(kwargs["completion_ids"]) == len(completions)
    texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
    return [float(text == label) * weight for text, label, weight in zip(texts, answer, level, strict=True)]


def easyr1_style(reward_inputs, format_weight=0.1):
    return [{"overall": float(x["response"] == x["ground_truth"]), "format": format_weight} for x in reward_inputs]


def unruly(response, answer):
    """Does what the response says."""
    while response == "loop":
        pass
    if response == "exit":
        os._exit(3)
    if response == "raise":
        raise KeyError("oops")
    time.sleep(0.4 * (response == "slow"))
    extras = {"overall": np.float32(0.5), "pid": np.int64(os.getpid()), "note": "text", "list": np.ones(2)}
    return {"none": None, "nan": float("nan"), "text": "1", "dict": extras}.get(response, 1.0)


in_flight = 0


async def concurrent(response, answer):
    global in_flight
    in_flight += 1
    seen = in_flight
    await asyncio.sleep(60 if response == "loop" else 0.01)
    in_flight -= 1
    return seen


def flaky(response, answer):
    """Fails in several ways on samples, by their first word, and never on an oracle."""
    if response == answer:
        return 1.0
    outcome = {"red": "raise", "green": "none", "blue": "nan", "cat": "dict"}.get(response.partition(" ")[0])
    return unruly(outcome, answer) if outcome else len(response) / 50


def broken(response, answer):
    return 1.0 if response == answer else 1 / 0


def constant(response):
    return 1.0


def rare(response):
    return float(response.startswith("dog"))


def spread(response, answer):
    """Differs between almost any two random responses."""
    return 1.0 if response == answer else sum(response.encode()) % 97 / 100


def typed_list(graded: list[dict]):
    return [{"overall": x["response"] == x["ground_truth"]} for x in graded]
