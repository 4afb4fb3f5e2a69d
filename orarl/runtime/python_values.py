"""The one conversion from NumPy's and torch's values to Python's."""

from typing import Any


def to_python(value: Any) -> Any:
    """Return an array or a tensor as nested lists, and a scalar of NumPy or torch as a Python scalar.

    Any other value is returned as it is, so a caller that walks lists and dicts applies this to each item.
    """
    if hasattr(value, "tolist"):
        return value.tolist()
    return value
