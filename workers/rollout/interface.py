"""What every engine takes and gives."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from orarl.data.types import Prompt
from orarl.workers.model.head import Distribution


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    distribution: Distribution
    eos_ids: tuple[int, ...]
    stop: tuple[str, ...] = ()
    greedy: bool = False


@dataclass(frozen=True)
class Request:
    """One sample. Its seed alone decides its random draws, whatever shares its batch."""

    uid: Hashable  # equal for requests with one prompt
    prompt: Prompt
    seed: tuple[int, ...]


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    truncated: bool = False


class Engine(Protocol):
    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take the actor's weights, and forget everything computed with the old ones."""

    def awake(self) -> AbstractContextManager[None]:
        """Generation happens inside. All ranks enter and leave together."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]: ...
