"""Maths problems, graded by math-verify. The oracle is the worked solution where the record has one."""

import logging
import re
import threading
from functools import lru_cache
from typing import Any

from orarl.errors import InputError, brief
from orarl.tasks.base import Task
from orarl.tasks.parsing import last_block
from orarl.types import Record

_FINAL_LINE = re.compile(r"(?:####|^(?:A|Answer|Final answer):)[ \t]*(\S.*)$", re.I | re.M)
# How a prompt asks for the final answer, and how the oracle then writes it.
_FORMATS = {"\\boxed": "\\boxed{{{}}}", "####": "#### {}", "<answer>": "<answer>{}</answer>", "Answer:": "Answer: {}"}


def boxed_spans(text: str) -> list[tuple[int, int]]:
    """Where the content of each closed \\boxed{...} starts and ends, in order of closing."""
    spans = []
    opened: list[int | None] = []  # per open brace: where its content starts, if it is a box
    for match in re.finditer(r"\\boxed ?\{|\\[{}]|[{}]", text):
        if match[0] == "}" and opened:
            if (start := opened.pop()) is not None:
                spans.append((start, match.start()))
        elif match[0] not in ("}", "\\{", "\\}"):
            opened.append(None if match[0] == "{" else match.end())
    return spans


def final_answer(text: str) -> str | None:
    """The answer that a text marks as final: tagged, boxed, or on a line of its own."""
    block = last_block(text)
    if spans := boxed_spans(block or text):
        return (block or text)[slice(*spans[-1])].strip() or None
    lines = _FINAL_LINE.findall(text)
    return block or (lines[-1].strip() if lines else None)


@lru_cache(maxsize=4096)
def _expression(answer: str) -> Any:
    from math_verify import parse

    # Words around a value would be read as a product of variables.
    wordy = re.search(r"(^|\s)[A-Za-z]{3,}\b", answer) and re.search(r"\d", answer) and "\\" not in answer
    return (parse(answer) if wordy else None) or parse(f"\\boxed{{{answer.rstrip('.')}}}")


class Math(Task):
    name = "math"
    aliases = ("maths", "mathematics", "gsm8k")
    instruction = "Reason step by step, and put your final answer in \\boxed{}."
    max_new_tokens = 512
    reasons = may_hang = True

    def require(self) -> None:
        try:
            import math_verify  # noqa: F401

            if threading.current_thread() is threading.main_thread():  # only there can its time limits work
                _expression("1")  # the first parse is slow, and should not count against a call
        except ImportError as error:
            raise InputError('Task math needs math-verify. In the checkout, run: pip install ".[math]"') from error
        logging.getLogger("math_verify").setLevel(logging.CRITICAL)

    def claims(self, fields: dict[str, Any], answer: Any) -> bool:
        """GSM8K's own records, and the maths data sets in verl's layout."""
        named = re.search("gsm8k|math|aime", str(fields.get("data_source", "")), re.I)
        return bool(named or (isinstance(answer, str) and "\n#### " in answer))

    def prompt(self, record: Record) -> str:
        return record.text if any(mark in record.text for mark in _FORMATS) else super().prompt(record)

    def truth(self, record: Record) -> str:
        if not isinstance(record.answer, str | int | float) or not str(record.answer).strip():
            raise ValueError(f"the answer {brief(record.answer)} is not a number or an expression")
        return final_answer(str(record.answer)) or str(record.answer).strip()

    def oracle(self, record: Record) -> str:
        final, extra = self.truth(record), record.fields.get("extra_info")
        texts = (extra.get("answer") if isinstance(extra, dict) else None, record.fields.get("solution"), record.answer)
        worked = next((text for text in texts if isinstance(text, str) and text.strip() != final), "")
        worked = _FINAL_LINE.sub("", re.sub(r"<<[^<>\n]*>>", "", worked)).strip()
        mark = next((mark for mark in _FORMATS if mark in record.text), "\\boxed")
        if mark == "\\boxed" and final_answer(worked) == final:
            return worked
        for start, end in reversed(boxed_spans(worked)[-1:]):  # the final answer is marked once, as asked
            worked = worked[: worked.rindex("\\boxed", 0, start)] + worked[start:end] + worked[end + 1 :]
        if mark == "<answer>" and "<think>" in record.text:
            worked = f"<think>{worked}</think>"
        return f"{worked}\n{_FORMATS[mark].format(final)}".strip()

    def parse(self, response: str) -> str | None:
        answer = final_answer(response)
        return None if answer is None else re.sub(r"[\s$]", "", answer)

    def score(self, response: str, record: Record) -> dict[str, float]:
        """Right or wrong. Where no answer is marked, math-verify looks for one, and `format` is 0."""
        from math_verify import parse, verify

        marked = final_answer(response)
        right = verify(_expression(self.truth(record)), parse(response) if marked is None else _expression(marked))
        return {"overall": float(right), "accuracy": float(right), "format": float(marked is not None)}

    def score_cut_off(self, response: str, record: Record) -> dict[str, float]:
        """Only an answer that was marked and finished counts. The last number of unfinished working is none."""
        finished = response if last_block(response) or boxed_spans(response) else response.rpartition("\n")[0]
        return self.score(finished if final_answer(finished) else "", record)
