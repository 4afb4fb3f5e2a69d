"""The config of a job, which joins the settings of all parts. `orarl keys` and docs/config.md are generated from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orarl.algorithm.settings import AlgorithmConfig, EntropyConfig, MaxEntConfig, ReferenceConfig, TeacherConfig
from orarl.config.trainer import TrainerConfig, ValidationConfig
from orarl.data.generated import EPISODES
from orarl.data.settings import DataConfig, MediaConfig, SamplerConfig
from orarl.envs.settings import REWARD, EnvConfig
from orarl.models.settings import ModelConfig
from orarl.options import Option, changed, section, walk
from orarl.tools.settings import ToolsConfig
from orarl.workers.memory.settings import MemoryConfig
from orarl.workers.rewards.settings import JUDGE, RewardConfig
from orarl.workers.rollout.settings import RolloutConfig
from orarl.workers.settings import ActorConfig, WorkersConfig

# The keys whose value is a list of parts. Each part is a built-in name, an import path or a Python object.
PART_LIST_KEYS = (
    "reward.function",
    "validation.reward",
    "tools.functions",
    "trainer.trackers",
    "algorithm.collect",
    "algorithm.stages",
    "algorithm.terms",
)
# The keys whose value is one such part.
PART_KEYS = ("algorithm.estimator", "algorithm.loss", "data.task", "model.family", "env.factory", "env.agent")
SOURCE_KEYS = ("data.train_files", "data.val_files")


@dataclass(frozen=True)
class Config:
    """Every setting of a job. Each part is given only its section."""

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
        """Return every value, by dotted key."""
        return {key: value for key, value, _ in walk(self)}

    def with_settings(self, settings: Mapping[str, Any]) -> "Config":
        """Return a copy with these values, which are given by dotted key."""
        return changed(self, settings)

    @property
    def max_staleness(self) -> int:
        """How many steps old a sampled token may be. Separate sampling ranks are at least one step behind."""
        if self.rollout.max_staleness is None:
            return 1 if self.workers.sampler_ranks else 0
        return self.rollout.max_staleness

    def rewards(self) -> list[str]:
        """Return the run's reward functions, followed by those of validation and of single sources."""
        names = [*self.reward.function, *self.validation.reward]
        for source in self.data.source_settings("train", "val"):
            names += source.reward
        return names

    def servers(self) -> dict[str, str]:
        """Return the address of each server that is sent the user's records, by its key."""
        addresses = {"env.url": self.env.url, "reward.judge.url": self.reward.judge.url}
        return {key: address for key, address in addresses.items() if address}

    @property
    def validates_by_rank(self) -> bool:
        """Whether validation is scored by a judge that only compares responses."""
        return self.reward.judge.mode == "rank" and JUDGE in (self.validation.reward or self.reward.function)

    def parts(self) -> list[tuple[str, str]]:
        """Return the key and the name of each reward, task, tool or other part that may be the user's code."""
        settings = self.settings()
        parts = []
        for key in (*PART_LIST_KEYS, *PART_KEYS):
            names = settings[key] if isinstance(settings[key], list | tuple) else [settings[key]]
            parts += [(key, name) for name in names]
        for split in ("train", "val"):
            for source in self.data.source_settings(split):
                parts += [(f"data.{split}_files", name) for name in (source.task, *source.reward)]
        return [(key, name) for key, name in parts if name]

    def with_environment(self, train: bool) -> "Config":
        """Return the config with what an environment implies, if it has one.

        The environment's reward is added to the others, as in TRL. It needs neither a task nor records: without
        records, the job plays generated episodes.
        """
        if not self.env.name:
            return self
        settings: dict[str, Any] = {}

        functions = self.reward.function
        has_default_reward = functions == ["task"] and "reward.function" not in self.given
        if has_default_reward and not self.data.task:
            functions = []
        if REWARD not in functions:
            settings["reward.function"] = [*functions, REWARD]
            if self.reward.weights:
                settings["reward.weights"] = [*self.reward.weights, 1.0]

        files = self.data.train_files if train else self.data.val_files
        if not files:
            settings["data.val_files"] = self.data.val_files or [EPISODES]
            if train:
                settings["data.train_files"] = [EPISODES]
        return self.with_settings(settings)


class Key(NamedTuple):
    """The declaration of a config key."""

    default: Any
    option: Option


KEYS = {key: Key(default, option) for key, default, option in walk(Config())}
# The keys that hold free-form arguments, such as `reward.kwargs`.
MAPPING_KEYS = tuple(key for key in KEYS if isinstance(KEYS[key].default, dict))
