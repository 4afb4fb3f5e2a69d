"""What every engine takes and gives."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from orarl.models.files import ModelFiles
from orarl.types import Episode, Media, Prompt
from orarl.workers.memory.plan import MemoryPlan
from orarl.workers.model.head import Distribution
from orarl.workers.prefills import PrefillCache
from orarl.workers.rollout.settings import RolloutConfig
from orarl.workers.weights import Weights


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and what ends a turn."""

    max_new_tokens: int
    distribution: Distribution
    eos_ids: tuple[int, ...]
    stop: tuple[str, ...] = ()
    greedy: bool = False
    most_rows: int | None = None  # that our own engine decodes at a time


@dataclass(frozen=True)
class Request:
    """One sample, or one turn of it. Its seed alone decides its random draws, whatever shares its batch."""

    prompt: Prompt
    seed: tuple[int, ...]
    begun: tuple[int, ...] = ()  # the response so far
    state: Any = None  # from the `Completion` of the turn before
    limit: int | None = None  # in place of `Sampling.max_new_tokens`
    media: tuple[Media, ...] = ()  # what the feature tokens in `begun` stand for

    @property
    def whole(self) -> Prompt:
        """All that the turn follows."""
        ids = np.concatenate([self.prompt.ids, np.array(self.begun, dtype=np.int32)])
        return Prompt(ids, self.prompt.media + self.media) if self.begun else self.prompt


@dataclass
class Completion:
    """A turn that an engine generated, or a whole reply."""

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    truncated: bool = False
    state: Any = None  # where the prompt offers tools: what the engine computed. It stays on its rank
    mask: list[int] = field(default_factory=list)  # of a whole reply: 0 on what tools and the template wrote
    episode: Episode | None = None
    media: tuple[Media, ...] = ()  # of a whole reply: what its tools returned


class RolloutEngine(Protocol):
    """Writes turns. Requests are submitted one by one, and replies are collected as they end."""

    @property
    def patience(self) -> float | None:
        """For how many seconds the caller may wait for its tools before it collects again; None is for ever."""

    def submit(self, ticket: int, request: Request) -> None: ...

    def collect(self, expecting: bool) -> list[tuple[int, Completion]] | None:
        """Work on, and return the turns that have ended, by ticket; or None once all work is done.

        `expecting` says that more will be submitted. Ranks that share an engine all call this until it gives None.
        """


@dataclass(frozen=True)
class EngineSetup:
    """What any engine is built from."""

    weights: Weights
    prefills: PrefillCache
    files: ModelFiles
    settings: RolloutConfig
    budgets: MemoryPlan
    max_tokens: int  # the longest prompt with its response
    seed: int
    trust_remote_code: bool


class Engine(RolloutEngine):
    """A speaker that generates with the actor's current weights."""

    is_actor: bool  # whether it runs the actor's own module, so that both give a token the same probability
    unmapped = 0  # the bytes that it gives back to a card between its turns

    def __init__(self, setup: EngineSetup) -> None:
        self.setup, self.weights = setup, setup.weights

    @staticmethod
    def check(model_config: Any, dtype: str) -> None:
        """Refuse what it cannot run here. This comes before any model loads."""

    @abstractmethod
    def awake(
        self, sampling: Sampling, requests: Sequence[Request] = (), for_update: bool = False
    ) -> AbstractContextManager[None]:
        """Turns on the prompts of `requests` are generated inside. All ranks enter and leave together."""

    def close(self) -> None:
        pass
