"""All that a rank is told in order to start."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    """All that a rank needs in order to start."""

    folder: str  # the model's files
    model: ModelConfig
    actor: ActorConfig
    rollout: RolloutConfig
    tools: ToolsConfig
    env: EnvConfig
    media: MediaConfig
    workers: WorkersConfig
    memory: MemoryConfig
    load: Workload
    template_kwargs: dict[str, Any]
    seed: int
    max_tokens: int  # the longest prompt with its response
    objective: Objective | None = None  # None on a rank that only generates
    exact_entropy: bool = True
    frozen: Mapping[str, FrozenSource] = field(default_factory=dict)
    secrets: frozenset[str] = field(default=frozenset(), repr=False)  # for a rank's messages
