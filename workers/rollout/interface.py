"""What every rollout engine takes and gives."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from orarl.models.files import ModelFiles
from orarl.types import Episode, Media, Prompt, Row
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
    max_batch_rows: int | None = None  # a further limit on the rows that the transformers engine decodes at once


@dataclass(frozen=True)
class Request:
    """One sample, or one turn of it. Its seed alone decides its random draws, whatever shares its batch."""

    prompt: Prompt
    seed: tuple[int, ...]
    response_ids: tuple[int, ...] = ()  # the response so far, which this turn continues
    state: Any = None  # `Completion.state` of the previous turn
    max_new_tokens: int | None = None  # overrides `Sampling.max_new_tokens`
    media: tuple[Media, ...] = ()  # what the placeholder tokens in `response_ids` stand for
    trains_next: bool = True  # false for a later step's sample, whose prefill the next update has no use for
    stop: tuple[str, ...] = ()  # in addition to `Sampling.stop`

    @property
    def context(self) -> Prompt:
        """Return all that this turn follows: the prompt, and the response so far."""
        if not self.response_ids:
            return self.prompt
        ids = np.concatenate([self.prompt.ids, np.array(self.response_ids, dtype=np.int32)])
        return Prompt(ids, self.prompt.media + self.media)

    def token_limit(self, sampling: Sampling) -> int:
        """Return the most tokens that may be generated for this request."""
        return self.max_new_tokens or sampling.max_new_tokens


@dataclass
class Completion:
    """One turn as an engine generated it, or a whole response. Checkpoints store these fields by name."""

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    truncated: bool = False
    state: Any = None  # the KV cache from which a next turn continues. It never leaves its rank.
    # Only a whole response has the rest.
    mask: list[int] = field(default_factory=list)  # 0 on the tokens that tools and the chat template wrote
    episode: Episode | None = None
    media: tuple[Media, ...] = ()  # what its tools returned
    paused: bool = False  # whether a later step goes on with it, under `rollout.max_staleness`
    prompt: Prompt | None = None  # what `ids` follow, where an agent wrote that in place of the request's prompt
    further_rows: tuple[Row, ...] = ()

    @property
    def sampled_tokens(self) -> int:
        """The number of tokens that the model wrote, in all rows."""
        return sum(self.mask) + sum(sum(row.mask) for row in self.further_rows)


class RolloutEngine(Protocol):
    """Writes assistant turns. Requests are submitted one by one, and their turns are collected as they end."""

    @property
    def poll_timeout_s(self) -> float | None:
        """Return how long the caller may wait for its tools before it calls `collect` again. None is no limit."""

    def submit(self, request_id: int, request: Request) -> None:
        """Queue a request. Its id may be used again once its turn has been collected."""

    def collect(self, expect_more: bool) -> list[tuple[int, Completion]] | None:
        """Do some work, and return the turns that have ended, with their ids. Return None once all work is done.

        `expect_more` says that more requests may yet be submitted. Ranks that share an engine must all call this until
        it returns None.
        """


@dataclass(frozen=True)
class EngineSetup:
    """What any engine is built from."""

    weights: Weights
    prefills: PrefillCache
    files: ModelFiles
    settings: RolloutConfig
    memory: MemoryPlan
    max_tokens: int  # of the longest prompt together with its response
    seed: int
    trust_remote_code: bool


class Engine(RolloutEngine):
    """A rollout engine that generates with the actor's current weights."""

    is_actor: bool  # whether it runs the actor's module, so that both give a token the same probability
    released_bytes = 0  # the GPU memory that it releases while it sleeps, and that torch still counts

    def __init__(self, setup: EngineSetup) -> None:
        self.setup = setup
        self.weights = setup.weights

    @staticmethod
    def check(model_config: Any, dtype: str) -> None:
        """Refuse a model that this engine cannot run on this machine. It is called before any model loads."""

    @abstractmethod
    def awake(
        self, sampling: Sampling, requests: Sequence[Request] = (), for_update: bool = False
    ) -> AbstractContextManager[None]:
        """Return a context in which turns on the prompts of `requests` can be generated.

        All ranks enter and leave it together. `for_update` says that the actor will train on the responses.
        """

    def close(self) -> None:
        """Release what the engine holds."""
