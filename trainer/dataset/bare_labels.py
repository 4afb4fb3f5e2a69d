"""Decide for each source whether a label that is only a final answer may be imitated.

Where a response should reason, such an oracle teaches the model to skip its working. No reward is called to find that
out: the setting, the template, the task and the labels decide, in that order.
"""

import re
from collections.abc import Sequence

from orarl.data.settings import DataConfig
from orarl.errors import brief
from orarl.runtime.refusals import refuse
from orarl.tasks import TASKS, task_of
from orarl.tasks.math.answers import final_answer
from orarl.types import THINK, Example, Oracle, Record

WORKING_WORDS = 12  # besides its final answer, a worked solution has this many words, or a line of equations
WORKING_TOKENS = 16  # a token limit that leaves fewer beside the label has no room for working
VALUE_WORDS = 3  # beside a number, as in "The answer is 18"
_MARKUP = re.compile(r"</?\w+>|\\[a-zA-Z]+")
_UNSPACED = r"[\u3040-\u9fff]"  # Chinese and Japanese count by character
_WORD = re.compile(rf"{_UNSPACED}|[^\W\d_]{{2,}}")
_TERM = re.compile(rf"{_UNSPACED}|\w+")
_DIGIT = re.compile(r"\d")


def oracle_of(example: Example) -> Oracle:
    assert example.oracle is not None
    return example.oracle


def bare_labels(source: Sequence[Example], data: DataConfig, token_limit: int | None) -> list[int]:
    """List the positions of the labels that must not be imitated. The examples share a source and a task.

    The run is refused if the labels may be either whole responses or the results of working that they do not show.
    """
    first = source[0].record
    imitate = (
        data.imitate_answers if first.source_settings.imitate_answers is None else first.source_settings.imitate_answers
    )
    if imitate:
        return []
    task = task_of(first)
    thinks = data.template_kwargs["enable_thinking"]
    needs_thought = [thinks or _opens_a_thought(example.record) for example in source]
    needs_working = imitate is False or task.reasons
    if not needs_working and first.task not in TASKS and not all(needs_thought):
        limit = first.source_settings.max_new_tokens or token_limit or task.max_new_tokens
        needs_working = _labels_call_for_working(source, limit)

    bare = []
    for place, example in enumerate(source):
        if not (needs_working or needs_thought[place]):
            continue
        thought, text = example.record.thinking.split(oracle_of(example).text)
        if not thought and not (needs_working and _shows_working(text)):
            bare.append(place)
    return bare


def _opens_a_thought(record: Record) -> bool:
    return record.thinking.opened or record.thinking.opening in record.added or THINK[0] in record.asked


def _labels_call_for_working(source: Sequence[Example], limit: int) -> bool:
    """Read the labels of a task that does not say whether its responses reason."""
    values = [example for example in source if _is_value(example)]
    if not values or limit - max(len(oracle_of(example).ids) for example in values) < WORKING_TOKENS:
        return False
    worked = 0
    if len(values) < len(source):
        worked = sum(_is_worked_solution(oracle_of(example).text) for example in source)
    if 2 * (len(values) + worked) <= len(source):  # text, with a year or a count among it
        return False
    if worked:
        return True
    record = values[0].record
    refuse(
        f"{len(values)} of the {len(source)} labels of {record.origin} are only a number, a letter or an expression, "
        f"such as {brief(oracle_of(values[0]).text)}, and nothing says whether the model should work its way to them. "
        "If it should, set data.imitate_answers=false: those records then train as plain GRPO groups. If the label is "
        "the whole response that you want, set data.imitate_answers=true."
    )
    return False


def _is_value(example: Example) -> bool:
    """Tell whether a label is a number, a letter or an expression, as opposed to text or a JSON object."""
    text = oracle_of(example).text
    words = len(_WORD.findall(_MARKUP.sub(" ", text)))
    if words > VALUE_WORDS or isinstance(example.record.answer, dict):
        return False
    return (not words or bool(_DIGIT.search(text))) and not _has_equations(text)


def _is_worked_solution(text: str) -> bool:
    return _has_equations(text) or (final_answer(text) is not None and _shows_working(text))


def _has_equations(text: str) -> bool:
    return "=" in text and "\n" in text.strip()


def _shows_working(text: str) -> bool:
    answer = final_answer(text)
    rest = _MARKUP.sub(" ", text.replace(answer, " ") if answer else text)
    return len(_TERM.findall(rest)) >= WORKING_WORDS or ("=" in rest and "\n" in text.strip())
