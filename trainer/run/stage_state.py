"""Write a stage's `state_dict` as strict JSON, and read an equal one back.

A value that JSON has no form for becomes a tagged object. For example, `(1, inf)` is written as
`{"__type__": "tuple", "value": [1, {"__type__": "float", "value": "inf"}]}`. Pickle would need none of this, but
loading someone else's checkpoint could then run code.
"""

import math
from typing import Any

import numpy as np
import torch

from orarl.errors import InputError, brief

TYPE_TAG = "__type__"
TAGGED_TYPES = {"float": float, "dict": dict, "tuple": tuple, "set": set}


def encode_stage_state(value: Any, stage_name: str) -> Any:
    """Return a value as strict JSON. One that cannot be read back is refused, with the stage's name."""

    def encode(item: Any) -> Any:
        return encode_stage_state(item, stage_name)

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {TYPE_TAG: "float", "value": str(value)}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        if all(isinstance(key, str) and key != TYPE_TAG for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {TYPE_TAG: "dict", "value": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {TYPE_TAG: "tuple", "value": encode(list(value))}
    if isinstance(value, set):
        return {TYPE_TAG: "set", "value": encode(list(value))}
    if isinstance(value, np.ndarray):
        return {TYPE_TAG: "array", "dtype": str(value.dtype), "value": encode(value.tolist())}
    if isinstance(value, torch.Tensor):
        return {TYPE_TAG: "tensor", "dtype": str(value.dtype), "value": encode(value.tolist())}
    raise InputError(
        f"The state of the stage {stage_name} holds {brief(value)}, which a checkpoint cannot hold. Return numbers, "
        "text, arrays and tensors from state_dict, or lists, tuples, sets and dicts of them."
    )


def decode_stage_state(saved: Any) -> Any:
    """Return the value that `encode_stage_state` wrote."""
    if isinstance(saved, list):
        return [decode_stage_state(item) for item in saved]
    if not isinstance(saved, dict):
        return saved
    if TYPE_TAG not in saved:
        return {key: decode_stage_state(item) for key, item in saved.items()}

    value = decode_stage_state(saved["value"])
    if saved[TYPE_TAG] == "array":
        return np.array(value, dtype=saved["dtype"])
    if saved[TYPE_TAG] == "tensor":
        return torch.tensor(value, dtype=getattr(torch, saved["dtype"].removeprefix("torch.")))
    return TAGGED_TYPES[saved[TYPE_TAG]](value)
