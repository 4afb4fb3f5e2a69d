"""What every engine takes and gives."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from orarl.data.types import Episode, Prompt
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
    """One sample, or one turn of it. Its seed alone decides its random draws, whatever shares its batch."""

    uid: Hashable  # equal for requests with one prompt
    prompt: Prompt
    seed: tuple[int, ...]
    begun: tuple[int, ...] = ()  # the response so far
    state: Any = None  # from the `Completion` of the turn before
    limit: int | None = None  # in place of `Sampling.max_new_tokens`


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    truncated: bool = False
    state: Any = (
        None  # where the prompt offers tools: what the engine computed, for the next turn. It stays on its rank
    )
    mask: list[int] = field(default_factory=list)  # of a whole reply: 0 on what tools and the template wrote
    episode: Episode | None = None


class Engine(Protocol):
    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take the actor's weights, and forget everything computed with the old ones."""

    def awake(self, requests: Sequence[Request] = (), for_update: bool = False) -> AbstractContextManager[None]:
        """Generation on the prompts of `requests` happens inside. All ranks enter and leave together."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """All ranks call this equally often, if need be with no requests."""
