"""All parts' settings together. `--help` and docs/config.md are generated from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orarl.algorithm.settings import AlgorithmConfig, EntropyConfig, MaxEntConfig, ReferenceConfig, TeacherConfig
from orarl.config.trainer import TrainerConfig, ValidationConfig
from orarl.data.generated import EPISODES
from orarl.data.settings import DataConfig, MediaConfig, SamplerConfig
from orarl.envs.settings import REWARD, EnvConfig
from orarl.models.settings import ModelConfig
from orarl.options import changed, section, walk
from orarl.tools.settings import ToolsConfig
from orarl.workers.memory.settings import MemoryConfig
from orarl.workers.rewards.settings import RewardConfig
from orarl.workers.rollout.settings import RolloutConfig
from orarl.workers.settings import ActorConfig, WorkersConfig

# The keys that name parts, as a list of them or as one.
PART_LISTS = (
    *("reward.function", "tools.functions", "trainer.trackers"),
    *("algorithm.collect", "algorithm.stages", "algorithm.terms"),
)
PARTS = "algorithm.estimator", "algorithm.loss", "data.task", "model.family", "env.factory"


@dataclass(frozen=True)
class Config:
    """Every setting of a job. `trainer/build.py` takes it apart, and each part is given its own section."""

    model: ModelConfig = section(ModelConfig)
    data: DataConfig = section(DataConfig)
    media: MediaConfig = section(MediaConfig)
    rollout: RolloutConfig = section(RolloutConfig)
    reward: RewardConfig = section(RewardConfig)
    algorithm: AlgorithmConfig = section(AlgorithmConfig)
    maxent: MaxEntConfig = section(MaxEntConfig)
    entropy: EntropyConfig = section(EntropyConfig)
    reference: ReferenceConfig = section(ReferenceConfig)
    teacher: TeacherConfig = section(TeacherConfig)
    actor: ActorConfig = section(ActorConfig)
    workers: WorkersConfig = section(WorkersConfig)
    memory: MemoryConfig = section(MemoryConfig)
    sampler: SamplerConfig = section(SamplerConfig)
    tools: ToolsConfig = section(ToolsConfig)
    env: EnvConfig = section(EnvConfig)
    validation: ValidationConfig = section(ValidationConfig)
    trainer: TrainerConfig = section(TrainerConfig)
    given: frozenset[str] = field(default=frozenset(), compare=False)  # the keys that the user set

    def settings(self) -> dict[str, Any]:
        """Each value, by dotted key."""
        return {key: value for key, value, _ in walk(self)}

    def rewards(self) -> list[str]:
        """The run's reward functions, and then those of single sources."""
        return [
            *self.reward.function,
            *(name for own in self.data.source_settings("train", "val") for name in own.reward),
        ]

    def parts(self) -> list[tuple[str, str]]:
        """List each name of a reward, task, tool or other part that may be the user's code, with its key."""
        settings = self.settings()
        named = [(key, name) for key in PART_LISTS for name in _listed(settings[key])]
        named += [(key, settings[key]) for key in PARTS]
        for split in ("train", "val"):
            for source in self.data.source_settings(split):
                named += [(f"data.{split}_files", name) for name in (source.task or "", *source.reward)]
        return [(key, name) for key, name in named if name]

    def with_environment(self, train: bool) -> "Config":
        """An environment's reward joins the others, as in TRL, and it needs neither a task nor records."""
        if not self.env.name:
            return self
        functions, weights, data = self.reward.function, self.reward.weights, self.data
        if functions == ["task"] and "reward.function" not in self.given and not data.task:
            functions = []
        own: dict[str, Any] = {}
        if REWARD not in functions:
            own = {"reward.function": [*functions, REWARD], "reward.weights": weights and [*weights, 1.0]}
        if not (data.train_files if train else data.val_files):
            own |= {"data.val_files": data.val_files or [EPISODES]} | (
                {"data.train_files": [EPISODES]} if train else {}
            )
        return self.with_settings(own)

    def with_settings(self, settings: Mapping[str, Any]) -> "Config":
        return changed(self, settings)


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


KEYS = {key: (value, limits) for key, value, limits in walk(Config())}  # each key's default, and what is known of it
