"""What a task provides. The base class is the task of records that bring their own reward function."""

import json
from collections.abc import Hashable, Sequence
from typing import Any

from orarl.types import Episode, Record


def accepted_answers(label: Any) -> list[str]:
    """Return the texts of a label that lists several, as SQuAD's does. Any other label has none."""
    texts = label.get("text") if isinstance(label, dict) and "answer_start" in label else label
    return texts if isinstance(texts, list) and all(isinstance(text, str) for text in texts) else []


class Task:
    """A kind of question: its instruction, how its label is read and written as a reply, and how a reply is scored."""

    name = "custom"
    aliases: tuple[str, ...] = ()
    instruction = ""
    reads: tuple[str, ...] = ()  # the fields that it looks at, besides the label
    question_in: tuple[str, ...] = ()  # further fields that may hold the question
    label_in: tuple[str, ...] = ()  # and the label
    logged: tuple[str, ...] = ()  # the benchmark metrics that every validation logs
    max_new_tokens = 256
    tools: tuple[str, ...] = ()  # functions that its records offer, by import path. Their time must be bounded
    reasons = False  # whether a reply works its way to the answer, so that a label is only one of many right ones
    may_hang = False  # whether scoring needs a process with a time limit

    def require(self) -> None:
        """Import what scoring needs, or raise `InputError` naming the extra."""

    def claims(self, fields: dict[str, Any], answer: Any) -> bool:
        """Whether a record that names no task is unmistakably of this one."""
        return False

    def survey(self, records: Sequence[Record]) -> dict[str, Any]:
        """Fields that follow from all training records together. Every record gets them, and so does the export."""
        return {}

    def instruct(self, record: Record) -> str:
        """The line that follows the question."""
        return self.instruction

    def is_instructed(self, text: str, record: Record) -> bool:
        """Whether a conversation already asks for the reply's form, and so needs no instruction."""
        instruction = self.instruct(record)
        return instruction in text or ("<answer>" in instruction and "<answer>" in text)

    def truth(self, record: Record) -> Any:
        """The label in the form that scoring uses. Raises `ValueError` if it is unusable."""
        return record.answer

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        """Why the label looks to be in other units than the task's. `seconds` is its clip's length, or 0."""
        return None

    def remark(self, record: Record) -> str | None:
        """Return what is doubtful about a usable label, as it follows "12 records". The start counts each remark."""
        return None

    def oracle(self, record: Record) -> str:
        """The label, written as a response. Raises `ValueError` if it is unusable."""
        if record.answer is None or record.answer == "":
            raise ValueError("it has neither an answer nor an oracle field")
        if record.schema.label_kind != "json" and (accepted := accepted_answers(record.answer)):
            return accepted[0]
        if record.schema.label_kind == "accepted" and record.answer == []:
            raise ValueError("its list of accepted answers is empty")
        return record.answer if isinstance(record.answer, str) else json.dumps(record.answer, ensure_ascii=False)

    def parse(self, response: str) -> Hashable | None:
        """The response's answer, read leniently; None if it has none."""
        return response.strip() or None

    def score(self, response: str, record: Record) -> dict[str, float]:
        """The reward under `overall`, and its components. `response` is what follows any block of thought."""
        raise NotImplementedError

    def score_cut_off(self, response: str, record: Record) -> dict[str, float]:
        """Of a response that the token limit ended."""
        return self.score(response, record)

    def score_episode(self, episode: Episode, record: Record) -> dict[str, float]:
        """By default the final turn is the response, and an episode that was stopped has none."""
        return self.score("" if episode.stopped else record.final(episode.turns[-1].text), record)

    def marks(self, response: str) -> dict[str, Any]:
        """What the report draws: a `span` in seconds, and `boxes` as (time or None, box)."""
        return {}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """The lenient metrics that this task's benchmarks report, as shares from 0 to 1."""
        return {}
