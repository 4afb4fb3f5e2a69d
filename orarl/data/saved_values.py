"""Lists and objects that a table holds as text, and the values at a dotted path inside a row."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

MAX_LITERAL_CHARACTERS = 100_000  # Python's parser takes far more memory than JSON's
_QUOTED_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.S)
_LIST_INDEX = re.compile(r"[0-9]{1,9}")


def parse_saved(text: str) -> Any:
    """Parse JSON, or a list or dict as pandas writes it to a table. Raise `ValueError` for any other text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > MAX_LITERAL_CHARACTERS:
        raise ValueError("it is not JSON")

    literal = _add_missing_commas(text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of unknown escapes in a string
            value = ast.literal_eval(literal)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("it is neither JSON nor a Python list") from error
    if not isinstance(value, list | dict):
        raise ValueError("it is not a list")
    return value


def _add_missing_commas(text: str) -> str:
    """Put a comma between neighbouring strings. NumPy prints `['a' 'b']`, which Python would read as `['ab']`."""
    pieces = []
    previous_end = 0
    for string in _QUOTED_STRING.finditer(text):
        between = text[previous_end : string.start()]
        follows_a_string = previous_end > 0 and not between.strip()
        pieces.append("," if follows_a_string else between)
        pieces.append(string[0])
        previous_end = string.end()
    pieces.append(text[previous_end:].rstrip())
    return "".join(pieces)


def split_path(path: str) -> list[str]:
    """Split a dotted path, such as `a.b[0].c` or `a.b[].c`, into its names and indices."""
    return re.findall(r"[^.\[\]]+", path)


def value_at(value: Any, steps: list[str]) -> Any:
    """Return what lies at the end of a split path, or None. Text on the way is parsed as a list or an object.

    In a list, an index picks one item, and a name is looked up in every item. So in `[{"a": 1}, {"a": 2}]`, the steps
    `["0", "a"]` give `1`, and `["a"]` gives `[1, 2]`.
    """
    if not steps or value is None:
        return value
    if isinstance(value, str):
        with suppress(ValueError):
            value = parse_saved(value)

    step = steps[0]
    if isinstance(value, dict):
        return value_at(value.get(step), steps[1:])
    if not isinstance(value, list):
        return None
    if _LIST_INDEX.fullmatch(step):
        index = int(step)
        return value_at(value[index], steps[1:]) if index < len(value) else None
    found = [value_at(item, steps) for item in value]
    return found if any(item is not None for item in found) else None
