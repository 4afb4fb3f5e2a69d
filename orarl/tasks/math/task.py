"""Maths problems, graded by their final answer. The oracle is the worked solution where the record has one."""

import logging
import re
import threading
from typing import Any

from orarl.errors import InputError, brief
from orarl.tasks.base import Task
from orarl.tasks.math.answers import boxed_spans, final_answer, plain, unmarked_answer, without_final_lines
from orarl.tasks.math.expressions import parsed
from orarl.tasks.math.values import are_equal, written
from orarl.tasks.parsing import last_block
from orarl.types import Record, message_text

# How a prompt asks for the final answer, and how the oracle then writes it.
_FORMATS = {"\\boxed": "\\boxed{{{}}}", "####": "#### {}", "<answer>": "<answer>{}</answer>", "Answer:": "Answer: {}"}


class Math(Task):
    name = "math"
    aliases = ("maths", "mathematics", "gsm8k")
    instruction = "Reason step by step, and put your final answer in \\boxed{}."
    reads = ("solution", "extra_info")
    max_new_tokens = 512
    reasons = may_hang = True

    def require(self) -> None:
        try:
            import math_verify  # noqa: F401

            if threading.current_thread() is threading.main_thread():  # only there can its time limits work
                parsed("1")  # the first parse is slow, and should not count against a call
        except ImportError as error:
            raise InputError('Task math needs math-verify. In the checkout, run: pip install ".[math]"') from error
        logging.getLogger("math_verify").setLevel(logging.CRITICAL)

    def claims(self, fields: dict[str, Any], answer: Any) -> bool:
        """GSM8K's own records, and the maths data sets in verl's layout."""
        named = re.search("gsm8k|math|aime", str(fields.get("data_source", "")), re.I)
        return bool(named or (isinstance(answer, str) and "\n#### " in answer))

    def is_instructed(self, text: str, record: Record) -> bool:
        return any(mark in text for mark in _FORMATS)

    def truth(self, record: Record) -> list[str]:
        """The accepted answers."""
        labels = record.answer if isinstance(record.answer, list) else [record.answer]
        if not labels or not all(isinstance(label, str | int | float) and str(label).strip() for label in labels):
            raise ValueError(f"the answer {brief(record.answer)} is not a number or an expression, or a list of them")
        return [final_answer(text) or plain(text) for text in map(written, labels)]

    def oracle(self, record: Record) -> str:
        final, extra = (accepted := self.truth(record))[0], record.fields.get("extra_info")
        texts = (extra.get("answer") if isinstance(extra, dict) else None, record.fields.get("solution"), record.answer)
        closing = message_text(record.ending.reply or {})
        worked = next((t for t in (*texts, closing) if isinstance(t, str) and plain(t).strip() not in accepted), "")
        worked = without_final_lines(re.sub(r"<<[^<>\n]*>>", "", worked)).strip()
        mark = next((mark for text in (record.added, record.text) for mark in _FORMATS if mark in text), "\\boxed")
        thought, answer = worked.rpartition("</think>")[::2]
        if mark in answer and final_answer(answer) == final:
            return worked
        for start, end in reversed(boxed_spans(worked)[-1:]):  # the final answer is marked once, as asked
            worked = worked[: worked.rindex("\\boxed", 0, start)] + worked[start:end] + worked[end + 1 :]
        if mark == "<answer>" and "<think>" in record.asked and not thought:
            worked = f"<think>{worked}</think>"
        return f"{worked}\n{_FORMATS[mark].format(final)}".strip()

    def parse(self, response: str) -> str | None:
        answer = final_answer(response)
        return None if answer is None else re.sub(r"[\s$]", "", answer)

    def score(self, response: str, record: Record) -> dict[str, float]:
        """Right or wrong. Where no answer is marked, the last claim counts, and `format` is 0."""
        marked = final_answer(response)
        answer = unmarked_answer(response) if marked is None else marked
        right = any(are_equal(label, answer, record.text) for label in self.truth(record))
        return {"overall": float(right), "accuracy": float(right), "format": float(marked is not None)}

    def score_cut_off(self, response: str, record: Record) -> dict[str, float]:
        """Only an answer that was marked and finished counts. The last number of unfinished working is none."""
        finished = response if last_block(response) or boxed_spans(response) else response.rpartition("\n")[0]
        return self.score(finished if final_answer(finished) else "", record)
