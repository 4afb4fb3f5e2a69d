"""Maths problems, graded by their final answer. The oracle is the worked solution where the record has one."""

import logging
import re
import threading
from typing import Any

from orarl.errors import InputError, brief
from orarl.tasks.base import Task
from orarl.tasks.math.answers import boxed_spans, final_answer, remove_answer_lines, to_plain_text, unmarked_answer
from orarl.tasks.math.expressions import parse_expression
from orarl.tasks.math.values import are_equal, write_label
from orarl.tasks.parsing import last_payload
from orarl.types import Record, message_text

# The markers by which a prompt asks for the final answer, each with the format in which the oracle then writes it.
ANSWER_FORMATS = {
    "\\boxed": "\\boxed{{{}}}",
    "####": "#### {}",
    "<answer>": "<answer>{}</answer>",
    "Answer:": "Answer: {}",
}
DEFAULT_MARKER = "\\boxed"
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*>>")  # as in GSM8K's "2*3=<<2*3=6>>6"


class Math(Task):
    """The response is a solution with a final answer, and scores 1 if that is the label's."""

    name = "math"
    aliases = ("maths", "mathematics", "gsm8k")
    instruction = "Reason step by step, and put your final answer in \\boxed{}."
    max_new_tokens = 512
    reasons = True
    may_hang = True
    reads = ("solution", "extra_info")

    def require(self) -> None:
        try:
            import math_verify  # noqa: F401

            # The first parse is slow, and should not count against a call's time limit. math-verify has limits of its
            # own, which work only in the main thread.
            if threading.current_thread() is threading.main_thread():
                parse_expression("1")
        except ImportError as error:
            raise InputError('Task math needs math-verify. In the checkout, run: pip install ".[math]"') from error
        logging.getLogger("math_verify").setLevel(logging.CRITICAL)

    def claims(self, fields: dict[str, Any], answer: Any) -> bool:
        """Claim GSM8K's own records, and the maths data sets in verl's layout."""
        if re.search("gsm8k|math|aime", str(fields.get("data_source", "")), re.IGNORECASE):
            return True
        return isinstance(answer, str) and "\n#### " in answer

    def is_instructed(self, text: str, record: Record) -> bool:
        return any(marker in text for marker in ANSWER_FORMATS)

    def truth(self, record: Record) -> list[str]:
        """Return the accepted final answers."""
        labels = record.answer if isinstance(record.answer, list) else [record.answer]
        if not labels or not all(isinstance(label, str | int | float) and str(label).strip() for label in labels):
            raise ValueError(f"the answer {brief(record.answer)} is not a number or an expression, or a list of them")
        texts = [write_label(label) for label in labels]
        return [final_answer(text) or to_plain_text(text) for text in texts]

    def oracle(self, record: Record) -> str:
        """Return the worked solution, if there is one, with its final answer marked once and as the prompt asks."""
        accepted = self.truth(record)
        answer = accepted[0]
        solution = _worked_solution(record, accepted)
        marker = _requested_marker(record)
        thought, _, after_thought = solution.rpartition("</think>")
        if marker in after_thought and final_answer(after_thought) == answer:
            return solution

        solution = _unbox_last(solution)
        if marker == "<answer>" and "<think>" in record.prompt_text and not thought:
            solution = f"<think>{solution}</think>"
        return f"{solution}\n{ANSWER_FORMATS[marker].format(answer)}".strip()

    def parse(self, response: str) -> str | None:
        answer = final_answer(response)
        return None if answer is None else re.sub(r"[\s$]", "", answer)

    def score(self, response: str, record: Record) -> dict[str, float]:
        """Return 1 or 0. Where no answer is marked, the last claim counts, and `format` is 0."""
        marked = final_answer(response)
        answer = unmarked_answer(response) if marked is None else marked
        accuracy = float(any(are_equal(label, answer, record.text) for label in self.truth(record)))
        return {"overall": accuracy, "accuracy": accuracy, "format": float(marked is not None)}

    def score_cut_off(self, response: str, record: Record) -> dict[str, float]:
        """Count only an answer that was marked and finished. The last number of unfinished working is none."""
        if not last_payload(response) and not boxed_spans(response):
            # The last line may be "#### 1" on its way to "#### 18".
            response = response.rpartition("\n")[0]
        if not final_answer(response):
            response = ""
        return self.score(response, record)


def _worked_solution(record: Record, accepted: list[str]) -> str:
    """Return the first of a record's texts that is more than a final answer, without its answer lines, or ""."""
    extra_info = record.fields.get("extra_info")
    candidates = [
        extra_info.get("answer") if isinstance(extra_info, dict) else None,
        record.fields.get("solution"),
        record.answer,
        message_text(record.ending.label_turn or {}),
    ]
    for text in candidates:
        if isinstance(text, str) and to_plain_text(text).strip() not in accepted:
            return remove_answer_lines(_CALCULATOR_NOTE.sub("", text)).strip()
    return ""


def _requested_marker(record: Record) -> str:
    """Return the marker that the prompt asks for. What was added to the question, such as an instruction, is first."""
    for text in (record.added_text, record.text):
        for marker in ANSWER_FORMATS:
            if marker in text:
                return marker
    return DEFAULT_MARKER


def _unbox_last(text: str) -> str:
    """Replace the last box of a text by its content."""
    spans = boxed_spans(text)
    if not spans:
        return text
    start, end = spans[-1]
    command_start = text.rindex("\\boxed", 0, start)
    return text[:command_start] + text[start:end] + text[end + 1 :]
