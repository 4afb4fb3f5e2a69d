"""How a config key is declared: its default, its meaning and its limits, in one place."""

import copy
import dataclasses
import math
import operator
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache
from typing import Any, TypeVar

from orarl.errors import InputError, suggest

T = TypeVar("T")
_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}

TYPED_TEXTS = "data.oracle_template", "data.instruction", "data.system_prompt", "teacher.hint", "rollout.stop"
_LATEX = "e|eq|eg|u|i|ot|otin|abla|mid|leq|geq|exists|ewline|onumber|parallel|subseteq"  # after a backslash and an n
_ESCAPES = re.compile(rf"\\\\[nt]|\\n(?!(?:{_LATEX})(?![a-zA-Z]))|\\t(?![a-z])")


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


def option(default: Any, meaning: str, *, free: bool = False, **limits: Any) -> Any:
    """A config key. `limits` are `choices`, `ge`, `gt`, `le` and `lt`; a float is finite unless `le=inf`.

    A `free` key may change when a run is resumed. `needs` names the part without which nothing reads the key.
    """
    if "needs" in limits:
        limits["needs"] = Feature(limits["needs"])  # TEMPORARY
    metadata = {"meaning": meaning, "free": free, **limits}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def read_escapes(value: Any) -> Any:
    r"""Read `\n` and `\t` in text from a command line. LaTeX's `\neq` and `\text` stay; `\\n` gives `\n`."""
    if isinstance(value, list):
        return list(map(read_escapes, value))
    if not isinstance(value, str):
        return value
    return _ESCAPES.sub(lambda match: {r"\n": "\n", r"\t": "\t"}.get(match[0], match[0][1:]), value)


def section(schema: type) -> Any:
    return dataclasses.field(default_factory=schema)


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """(dotted key, value, metadata) for every key."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        elif field.metadata:
            yield prefix + field.name, value, field.metadata


def changed(config: T, settings: Mapping[str, Any]) -> T:
    """A copy with these values, by dotted key."""
    own: dict[str, Any] = {}
    for key, value in settings.items():
        name, _, rest = key.partition(".")
        own[name] = changed(own.get(name, getattr(config, name)), {rest: value}) if rest else value
    return dataclasses.replace(config, **own)  # type: ignore[type-var]


@cache
def editable(schema: type) -> type:
    """The same keys in a dataclass that is not frozen, since OmegaConf would refuse to merge into one that is."""
    fields: list[Any] = []
    for field in dataclasses.fields(schema):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            fields.append((field.name, editable(field.type), section(editable(field.type))))
        elif field.metadata:
            fields.append((field.name, field.type, copy.copy(field)))
    return dataclasses.make_dataclass(schema.__name__, fields)


def check_limits(config: Any) -> None:
    for key, value, limits in walk(config):
        if value is None:
            continue
        if "choices" in limits and value not in limits["choices"]:
            choices = limits["choices"]
            raise InputError(f"{key}={value} is not one of {', '.join(choices)}.{suggest(str(value), choices)}")
        if isinstance(value, float) and not math.isfinite(value) and value != limits.get("le"):
            raise InputError(f"{key}={value} is not allowed. Use a finite number.")
        for name, (holds, words) in _BOUNDS.items():
            if name in limits and not holds(value, limits[name]):
                raise InputError(
                    f"{key}={value} is out of range. Use a value {words} {limits[name]}. ({limits['meaning']})"
                )
