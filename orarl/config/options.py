"""How a config key is declared: its default, its meaning and its limits, in one place."""

import copy
import dataclasses
import math
import operator
from collections.abc import Iterator
from typing import Any

from orarl.errors import InputError, suggest

_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}


def option(default: Any, meaning: str, *, free: bool = False, **limits: Any) -> Any:
    """A config key. `limits` are `choices`, `ge`, `gt`, `le` and `lt`; a float is finite unless `le=inf`.

    A `free` key may change when a run is resumed.
    """
    metadata = {"meaning": meaning, "free": free, **limits}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def section(schema: type) -> Any:
    return dataclasses.field(default_factory=schema)


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """(dotted key, value, metadata) for every key."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value, field.metadata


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
                raise InputError(f"{key}={value} is out of range. Use a value {words} {limits[name]}.")
