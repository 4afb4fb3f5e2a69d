"""Everything that the controller tells a rank at its start."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from orarl.algorithm.objective import Objective
from orarl.data.settings import MediaConfig
from orarl.envs.settings import EnvConfig
from orarl.models.settings import ModelConfig
from orarl.tools.settings import ToolsConfig
from orarl.workers.frozen import FrozenSource
from orarl.workers.memory.estimate import Workload
from orarl.workers.memory.settings import MemoryConfig
from orarl.workers.rollout.settings import RolloutConfig
from orarl.workers.settings import ActorConfig, WorkersConfig


@dataclass(frozen=True)
class WorkerConfig:
    """The sections of the config that a rank reads, and what the controller has derived from the data."""

    folder: str  # holds the model's files
    model: ModelConfig
    actor: ActorConfig
    rollout: RolloutConfig
    tools: ToolsConfig
    env: EnvConfig
    media: MediaConfig
    workers: WorkersConfig
    memory: MemoryConfig
    workload: Workload
    template_kwargs: dict[str, Any]
    seed: int
    max_tokens: int  # of the longest prompt with its response
    objective: Objective | None = None  # None on a rank that only generates
    max_staleness: int = 0
    exact_entropy: bool = True
    frozen: Mapping[str, FrozenSource] = field(default_factory=dict)
    secrets: frozenset[str] = field(default=frozenset(), repr=False)  # which the rank must hide in its messages

    @property
    def trains(self) -> bool:
        """Whether the rank holds an actor and an optimiser."""
        return self.objective is not None

    def for_samplers(self) -> WorkerConfig:
        """Return the config of the ranks that only sample, which need no memory for an update."""
        return replace(
            self,
            objective=None,
            frozen={},
            workload=replace(self.workload, groups=0),
            workers=replace(self.workers, shard_size=None),
        )
