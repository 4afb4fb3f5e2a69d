"""Rewards in every convention, and ones that misbehave. No torch here: reward processes import this."""

import asyncio
import json
import os
import re
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np


def native(response, answer, bonus=0.0):
    return float(response == answer) + bonus


def other_names(completion, label):
    return completion == label


def with_field(response, level):
    return level


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "index": extra_info["index"], "pred": data_source}


def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    rows = zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)
    return [compute_score(*row) | {"rows": len(solution_strs)} for row in rows]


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
    if response == "slow":
        time.sleep(0.4)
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


def _content(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def _in_answer_tags(text):
    return text.split("<answer>")[-1].split("</answer>")[0].strip()


def xml_correct(completions, answer, **_):
    return [2.0 * (_in_answer_tags(_content(c)) == label) for c, label in zip(completions, answer, strict=True)]


def xml_integer(completions, **_):
    return [0.5 * _in_answer_tags(_content(c)).isdigit() for c in completions]


def xml_format(completions, **_):
    form = r"<reasoning>\n.*\n</reasoning>\n<answer>\n.*\n</answer>\n"
    return [0.5 * bool(re.fullmatch(form, _content(c))) for c in completions]


def xml_parts(response, answer):
    (form,) = xml_format([response])
    (right,) = xml_correct([response], [answer])
    return {"overall": form + right, "format": form}


def xml_sum(response, answer):
    return xml_parts(response, answer)["overall"]


def xml_or_raise(response, answer):
    return float(response.split("<answer>")[1].split("</answer>")[0].strip() == answer)


def last_number(response, answer):
    return float(re.findall(r"\d+", response)[-1:] == re.findall(r"\d+", answer)[-1:])


def brevity(response):
    return -0.01 * len(response)


def repetition(response):
    words = response.split()
    return len(set(words)) / len(words) - 1 if words else 0.0


def right_minus_length(response, answer):
    return (response == answer) - 0.2 * len(response)


def half(response):
    return 0.5


def needs_three_words(response, answer):
    """Trips over a response of any other length, as parsers do."""
    first, second, third = response.split()
    return 1.0 if response == answer else 0.5


def needs_three_words_each(completions, answer, **_):
    return list(map(needs_three_words, completions, answer))


def only_level(completions, level, **_):
    return [1.0 if value == 1 else None for value in level]


def judge(response, answer, prompt):
    """A service. Each line of the file JUDGE_FAULTS fails one call; `*TEXT` fails all whose prompt starts so."""
    path = Path(os.environ["JUDGE_FAULTS"])
    faults = path.read_text().splitlines() if path.exists() else []
    if any(fault.startswith("*") and prompt.startswith(fault[1:]) for fault in faults):
        if os.environ.get("JUDGE_GARBLES"):
            raise KeyError("choices")
        raise ConnectionError("the judge is down")
    if faults and not faults[0].startswith("*"):
        path.write_text("\n".join(faults[1:]))
        if faults[0] == "hang":
            time.sleep(60)
        raise ConnectionError("the judge is busy")
    return spread(response, answer)


def runs_a_program(response, answer):
    """Its verdict is lost if a signal ends the program. With SIGNAL set, one call signals the run's process group."""
    program = subprocess.Popen(["sleep", "0.5" if _signal_once() else "0"])
    return spread(response, answer) if program.wait() == 0 else 0.0


def _signal_once():
    trigger = Path(os.environ.get("SIGNAL_TRIGGER", "/nowhere"))
    if trigger.exists():
        with suppress(FileNotFoundError):
            name = trigger.read_text()
            trigger.unlink()
            threading.Timer(0.2, os.killpg, [os.getpgid(os.getppid()), signal.Signals[name]]).start()
            return True
    return False


def cats(response):
    return response.split().count("cat") / 6


def few_cats(response):
    return cats(response) / 4


def no_cats(response):
    return 1 - cats(response)


def fewest_words(response):
    return -len(response.split()) / 6


def nothing(response):
    return 0.0


CALLS = []


async def noted(response):
    CALLS.append(response)
    return len(response)


def prompt_first(prompt: list[dict], completion, answer):
    assert prompt == "Say yes."
    return float(completion == answer)


def only_argument(reply):
    return float(reply == "yes")


def scripted(response, is_validation, position=0):
    """In validation, give the score that SCRIPTED_SCORES has for SCRIPTED_RUN's step. A list has one for each row."""
    if not is_validation:
        return spread(response, None)
    step = len(Path(os.environ["SCRIPTED_RUN"], "metrics.jsonl").read_text().splitlines())
    scores = {int(first_step): score for first_step, score in json.loads(os.environ["SCRIPTED_SCORES"]).items()}
    score = scores[max(first_step for first_step in scores if first_step <= step)]
    return score[position] if isinstance(score, list) else score
