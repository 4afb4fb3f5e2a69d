"""Declare a config key with its default, its help text and its limits, and walk a tree of such keys."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, TypeVar

from orarl.errors import InputError, suggest

T = TypeVar("T")


class Feature(Enum):
    """A feature that a run must use for a key to have any effect. The value is how a warning names it."""

    CLIPPED_LOSS = "a clipped loss"
    TOKEN_LOSS = "a built-in loss on tokens"
    PPO_LOSS = "the PPO loss"
    CISPO_LOSS = "the cispo loss"
    LUFFY_LOSS = "the luffy loss"
    LISTWISE_LOSS = "the listwise loss"
    ORARL_ESTIMATOR = "the orarl estimator"
    OPMD_ESTIMATOR = "the opmd estimator"
    GRPO_OR_ORARL_ESTIMATOR = "the grpo or orarl estimator"
    SELECTION_STAGE = "the stage selection"
    CORRECTION_STAGE = "the stage correction"
    XDR_STAGE = "the stage xdr"
    SEED_STAGE = "the stage seed"
    VARIANCE_FILTER = "the variance filter"
    DYNAMIC_SAMPLING = "dynamic sampling"
    SAMPLING_METHOD = "a method that samples"
    ORACLE_METHOD = "a method with oracles"
    LABEL_METHOD = "a method that uses labels"
    SELF_DISTILLATION = "distillation without teacher.path"
    MAXENT = "maxent.enabled"
    MAXENT_META = "maxent.meta.enabled"
    ENTROPY_LOSS = "entropy.loss_coef"
    ENTROPY_KL_GATE = "entropy.kl_gate"
    REFERENCE_EMA = "reference.ema"
    REFERENCE_KL_TARGET = "reference.kl_target"
    CURRICULUM = "a curriculum"
    UNLOCK_SAMPLER = "sampler=unlock"
    MIXTURE_SAMPLER = "sampler=mixture"
    ENVIRONMENT = "an environment"
    VLLM = "rollout=vllm"
    RAY = "workers=ray"
    LR_DECAY = "a decaying actor.lr_schedule"
    SFT_STEPS = "trainer.sft_steps"
    PATIENCE = "trainer.patience"
    SAMPLED_VALIDATION = "validation.greedy_only=false"
    HOSTED_TRACKER = "the tracker wandb or mlflow"


@dataclasses.dataclass(frozen=True)
class Option:
    """What is declared about a config key, apart from its type and its default."""

    help: str
    free: bool = False  # whether the key may change when a run is resumed
    needs: Feature | None = None
    choices: Sequence[str] | None = None
    ge: float | None = None
    gt: float | None = None
    le: float | None = None  # a float must be finite, unless this is inf
    lt: float | None = None

    def check(self, key: str, value: Any) -> None:
        """Check that the value is within the limits. None always is."""
        if value is None:
            return
        if self.choices is not None and value not in self.choices:
            hint = suggest(str(value), self.choices)
            raise InputError(f"{key}={value} is not one of {', '.join(self.choices)}.{hint}")
        if isinstance(value, float) and not math.isfinite(value) and value != self.le:
            raise InputError(f"{key}={value} is not allowed. Use a finite number.")
        if bound := self._broken_bound(value):
            raise InputError(f"{key}={value} is out of range. Use a value {bound}. ({self.help})")

    def _broken_bound(self, value: Any) -> str | None:
        if self.ge is not None and value < self.ge:
            return f"at least {self.ge}"
        if self.gt is not None and value <= self.gt:
            return f"above {self.gt}"
        if self.le is not None and value > self.le:
            return f"at most {self.le}"
        if self.lt is not None and value >= self.lt:
            return f"below {self.lt}"
        return None


def option(default: Any, help: str, **declared: Any) -> Any:
    """Return the dataclass field of a config key. The keywords are the fields of `Option`."""
    metadata = {"option": Option(help, **declared)}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def section(schema: type) -> Any:
    """Return the dataclass field of a nested section, whose keys start at their defaults."""
    return dataclasses.field(default_factory=schema)


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Option]]:
    """Yield the dotted key, the value and the `Option` of every key, in the order of declaration."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        elif "option" in field.metadata:
            yield prefix + field.name, value, field.metadata["option"]


def changed(config: T, settings: Mapping[str, Any]) -> T:
    """Return a copy of a frozen config with these values, which are given by dotted key."""
    updates: dict[str, Any] = {}
    for key, value in settings.items():
        name, _, inner_key = key.partition(".")
        if inner_key:
            inner_section = updates.get(name, getattr(config, name))
            updates[name] = changed(inner_section, {inner_key: value})
        else:
            updates[name] = value
    return dataclasses.replace(config, **updates)  # type: ignore[type-var]


def check_limits(config: Any) -> None:
    """Check every key against its declared choices and bounds."""
    for key, value, declared in walk(config):
        declared.check(key, value)
