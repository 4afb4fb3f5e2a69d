"""The nouns of the data path."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

Messages = list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Record:
    """One row of a file, with its aliases resolved."""

    where: str  # file and row, for messages
    problem: str | Messages
    answer: Any
    task: str
    fields: dict[str, Any] = field(default_factory=dict)  # the whole row, as written

    @property
    def source(self) -> str:
        return str(self.fields.get("source") or self.fields.get("data_source") or self.task)

    @property
    def text(self) -> str:
        """The problem's words, whatever its form."""
        if isinstance(self.problem, str):
            return self.problem
        return "\n".join(message_text(message) for message in self.problem)


def message_text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    """What a worker needs of a prompt. All rows of a group point at the same one."""

    ids: np.ndarray  # [P]


@dataclass(frozen=True, slots=True, eq=False)
class Oracle:
    text: str
    ids: np.ndarray  # [R], EOS included


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    record: Record
    prompt: Prompt
    oracle: Oracle | None = None
