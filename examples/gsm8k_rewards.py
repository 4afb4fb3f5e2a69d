"""Rewards for GSM8K as a TRL script usually has them: one for the answer, and several for the form."""

import re

Completions = list[str | list[dict[str, str]]]


def _texts(completions: Completions) -> list[str]:
    return [reply if isinstance(reply, str) else reply[0]["content"] for reply in completions]


def _answer(text: str) -> str:
    return text.rpartition("<answer>")[2].partition("</answer>")[0].strip()


def correct(completions: Completions, answer: list[str], **_: object) -> list[float]:
    results = (label.rpartition("####")[2].strip() for label in answer)
    return [2.0 * (_answer(text) == result) for text, result in zip(_texts(completions), results, strict=True)]


def is_number(completions: Completions, **_: object) -> list[float]:
    return [0.5 * _answer(text).isdigit() for text in _texts(completions)]


def has_format(completions: Completions, **_: object) -> list[float]:
    form = re.compile(r"<reasoning>.*</reasoning>\s*<answer>.*</answer>\s*", re.S)
    return [0.5 * bool(form.fullmatch(text)) for text in _texts(completions)]
