"""Decide for each source whether a bare label, which is only a final answer, may be imitated.

Where a response should reason, the oracle "72" teaches the model to skip its working. No reward is called to find out
whether it should. The setting `imitate_answers`, the chat template, the task and the labels decide, in that order.
"""

import re
from collections.abc import Sequence

from orarl.data.settings import DataConfig
from orarl.errors import brief
from orarl.runtime.refusals import refuse
from orarl.tasks import TASKS, task_of
from orarl.tasks.math.answers import final_answer
from orarl.trainer.dataset.oracles import oracle_of
from orarl.types import THINK, Example, Record

MIN_WORKING_WORDS = 12  # Besides its final answer, a worked solution has this many words, or a line of equations.
MIN_WORKING_TOKENS = 16  # A token limit that leaves fewer than this beside the label has no room for working.
MAX_VALUE_WORDS = 3  # A value may have this many words beside its number, as "The answer is 18" has.

_MARKUP = re.compile(r"</?\w+>|\\[a-zA-Z]+")  # tags and LaTeX commands
_CJK_CHARACTER = r"[\u3040-\u9fff]"  # Chinese and Japanese have no spaces, so each character counts as a word.
_WORD = re.compile(rf"{_CJK_CHARACTER}|[^\W\d_]{{2,}}")
_WORD_OR_NUMBER = re.compile(rf"{_CJK_CHARACTER}|\w+")
_DIGIT = re.compile(r"\d")


class BareLabelFinder:
    """Finds the labels that must not be imitated, and remembers what the labels of each whole source showed."""

    def __init__(self, data: DataConfig) -> None:
        self.data = data
        self._needs_working: dict[tuple[str, str], bool] = {}  # by task and `data_source`

    def find(self, source: Sequence[Example], max_new_tokens: int | None, whole_source: bool) -> list[int]:
        """Return the indices of the labels that must not be imitated. The examples share a source and a task.

        Labels may be either whole responses or the results of working that they do not show. A whole source of such
        labels is refused. A few records follow their source in the training set, and otherwise are not imitated.
        """
        first = source[0].record
        imitate = first.source_settings.imitate_answers
        if imitate is None:
            imitate = self.data.imitate_answers
        if imitate:
            return []

        task = task_of(first)
        thinking_is_on = self.data.template_kwargs["enable_thinking"]
        needs_thought = [thinking_is_on or _asks_for_thought(example.record) for example in source]
        needs_working = imitate is False or task.reasons
        if not needs_working and first.task not in TASKS and not all(needs_thought):
            limit = first.source_settings.max_new_tokens or max_new_tokens or task.max_new_tokens
            needs_working = self._infer_needs_working(source, limit, whole_source)

        bare = []
        for index, example in enumerate(source):
            if not needs_working and not needs_thought[index]:
                continue
            thought, text = example.record.thinking.split(oracle_of(example).text)
            if thought or (needs_working and _shows_working(text)):
                continue
            bare.append(index)
        return bare

    def _infer_needs_working(self, source: Sequence[Example], limit: int, whole_source: bool) -> bool:
        first = source[0].record
        key = (first.task, str(first.fields.get("data_source")))
        if not whole_source and key in self._needs_working:
            return self._needs_working[key]
        needs_working = _labels_call_for_working(source, limit, refuse_if_unclear=whole_source)
        if whole_source:
            self._needs_working.setdefault(key, needs_working)
        return needs_working


def _asks_for_thought(record: Record) -> bool:
    return record.thinking.opened or record.thinking.opening in record.added_text or THINK[0] in record.prompt_text


def _labels_call_for_working(source: Sequence[Example], limit: int, refuse_if_unclear: bool) -> bool:
    """Tell from the labels whether responses should reason, for a task that does not say."""
    values = [example for example in source if _is_value(example)]
    if not values:
        return False
    longest_value = max(len(oracle_of(example).ids) for example in values)
    if limit - longest_value < MIN_WORKING_TOKENS:
        return False

    num_worked = 0
    if len(values) < len(source):
        num_worked = sum(_is_worked_solution(oracle_of(example).text) for example in source)
    if 2 * (len(values) + num_worked) <= len(source):
        return False  # Most labels are text, with a year or a count among them.
    if num_worked or not refuse_if_unclear:
        return True

    example = values[0]
    refuse(
        f"{len(values)} of the {len(source)} labels of {example.record.origin} are only a number, a letter or an "
        f"expression, such as {brief(oracle_of(example).text)}, and nothing says whether the model should work its way "
        "to them. If it should, set data.imitate_answers=false: those records then train as plain GRPO groups. If the "
        "label is the whole response that you want, set data.imitate_answers=true."
    )
    return False


def _is_value(example: Example) -> bool:
    """Return whether a label is a number, a letter or an expression, as opposed to text or a JSON object."""
    text = oracle_of(example).text
    num_words = len(_WORD.findall(_MARKUP.sub(" ", text)))
    if num_words > MAX_VALUE_WORDS or isinstance(example.record.answer, dict):
        return False
    if num_words and not _DIGIT.search(text):
        return False
    return not _has_equations(text)


def _is_worked_solution(text: str) -> bool:
    if _has_equations(text):
        return True
    return final_answer(text) is not None and _shows_working(text)


def _has_equations(text: str) -> bool:
    return "=" in text and "\n" in text.strip()


def _shows_working(text: str) -> bool:
    """Return whether a label has enough words, or a line of equations, besides its final answer."""
    answer = final_answer(text)
    rest = text.replace(answer, " ") if answer else text
    rest = _MARKUP.sub(" ", rest)
    if len(_WORD_OR_NUMBER.findall(rest)) >= MIN_WORKING_WORDS:
        return True
    return "=" in rest and "\n" in text.strip()
