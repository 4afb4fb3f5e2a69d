"""What a task provides. The base class is the task of records that bring their own reward function."""

import json
from collections.abc import Hashable, Sequence
from typing import Any

from orarl.types import Episode, Record


def accepted_answers(label: Any) -> list[str]:
    """Return the texts of a label that lists several, as SQuAD's does. Any other label has none."""
    texts = label
    if isinstance(label, dict) and "answer_start" in label:
        texts = label.get("text")
    if isinstance(texts, list) and all(isinstance(text, str) for text in texts):
        return texts
    return []


class Task:
    """A kind of question: its instruction, how its label is written as a response, and how a response is scored.

    A subclass must define `score`. It usually also sets `name`, `instruction` and `max_new_tokens`, and defines
    `oracle`. The other members have defaults that suit most tasks.
    """

    name = "custom"
    aliases: tuple[str, ...] = ()
    # The line that follows each question.
    instruction = ""
    # The default token limit of a response.
    max_new_tokens = 256
    # Whether a response works its way to the answer, so that a label is only one of many right responses.
    reasons = False
    # Whether scoring could run for ever, and so needs a process with a time limit.
    may_hang = False
    # The import paths of the tools that its records offer. They run without a time limit, so they must be quick.
    tools: tuple[str, ...] = ()
    # The benchmark metrics that every validation logs.
    logged: tuple[str, ...] = ()
    # The columns that it reads besides the question and the label.
    reads: tuple[str, ...] = ()
    # Further columns that may hold the question, and the label.
    question_in: tuple[str, ...] = ()
    label_in: tuple[str, ...] = ()

    def require(self) -> None:
        """Import what scoring needs, or raise an `InputError` that names the extra to install."""

    def claims(self, fields: dict[str, Any], answer: Any) -> bool:
        """Return whether a record that names no task is unmistakably of this one."""
        return False

    def survey(self, records: Sequence[Record]) -> dict[str, Any]:
        """Return fields that follow from all training records together. Every record gets them, as does the export."""
        return {}

    def instruct(self, record: Record) -> str:
        """Return the line that follows the record's question."""
        return self.instruction

    def instructs_first(self, record: Record) -> bool:
        """Return whether that line precedes the question instead. Prompts then share it, which pays if it is long."""
        return False

    def is_instructed(self, text: str, record: Record) -> bool:
        """Return whether a conversation already asks for the response's form, and so needs no instruction."""
        instruction = self.instruct(record)
        return instruction in text or ("<answer>" in instruction and "<answer>" in text)

    def truth(self, record: Record) -> Any:
        """Return the label in the form that scoring uses. Raise `ValueError` if it is unusable."""
        return record.answer

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        """Return why the label seems to be in other units than the task's. `seconds` is its clip's length, or 0."""
        return None

    def remark(self, record: Record) -> str | None:
        """Return what is doubtful about a usable label. A run's start prints it after a count, as in "12 records"."""
        return None

    def oracle(self, record: Record) -> str:
        """Return the label, written as a response. Raise `ValueError` if it is unusable."""
        answer = record.answer
        label_kind = record.schema.label_kind
        if answer is None or answer == "":
            raise ValueError("it has neither an answer nor an oracle field")
        if label_kind == "accepted" and answer == []:
            raise ValueError("its list of accepted answers is empty")
        if isinstance(answer, str):
            return answer
        accepted = accepted_answers(answer)
        if accepted and label_kind != "json":
            return accepted[0]
        return json.dumps(answer, ensure_ascii=False)

    def parse(self, response: str) -> Hashable | None:
        """Return the answer that a response gives, read leniently, or None if it gives none."""
        return response.strip() or None

    def score(self, response: str, record: Record) -> dict[str, float]:
        """Return the reward under `overall`, and its components. `response` is what follows any block of thought."""
        raise NotImplementedError

    def score_cut_off(self, response: str, record: Record) -> dict[str, float]:
        """Score a response that the token limit ended."""
        return self.score(response, record)

    def score_episode(self, episode: Episode, record: Record) -> dict[str, float]:
        """Score an episode. By default its final turn is the response, and one that was stopped has none."""
        response = "" if episode.stopped else record.final(episode.turns[-1].text)
        return self.score(response, record)

    def marks(self, response: str) -> dict[str, Any]:
        """Return what the report draws on the media: a `span` in seconds, and `boxes` as (time or None, box)."""
        return {}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """Return the lenient metrics that this task's benchmarks report, as shares from 0 to 1."""
        return {}
