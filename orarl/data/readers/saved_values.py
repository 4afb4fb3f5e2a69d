"""Lists and objects that a table holds as text, and the values at a dotted path inside a row."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.S)
_LONGEST_LITERAL = 100_000  # characters, since Python's parser takes far more memory than JSON's


def parse_saved(text: str) -> Any:
    """Read JSON, or a list or dict as pandas writes it to a table. Raises `ValueError` for any other text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > _LONGEST_LITERAL:
        raise ValueError("it is not JSON")
    # NumPy prints no commas, and Python would join its neighbouring strings into one.
    pieces, end = [], 0
    for string in _QUOTED.finditer(text):
        between = text[end : string.start()]
        pieces += [between if between.strip() or not end else ",", string[0]]
        end = string.end()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a string's unknown escapes
            value = ast.literal_eval("".join(pieces) + text[end:].rstrip())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("it is neither JSON nor a Python list") from error
    if not isinstance(value, list | dict):
        raise ValueError("it is not a list")
    return value


def path_steps(path: str) -> list[str]:
    """Split `a.b[0].c` or `a.b[].c` into names and numbers."""
    return re.findall(r"[^.\[\]]+", path)


def value_at(value: Any, steps: list[str]) -> Any:
    """Follow a path, or return None. In a list, a number picks one item, and a name is looked up in every item."""
    if not steps or value is None:
        return value
    if isinstance(value, str):
        with suppress(ValueError):
            value = parse_saved(value)
    if isinstance(value, dict):
        return value_at(value.get(steps[0]), steps[1:])
    if not isinstance(value, list):
        return None
    if re.fullmatch(r"[0-9]{1,9}", steps[0]):
        return value_at(value[int(steps[0])], steps[1:]) if int(steps[0]) < len(value) else None
    items = [value_at(item, steps) for item in value]
    return items if any(item is not None for item in items) else None
