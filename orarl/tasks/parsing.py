"""Read responses and labels, and write answers in tags.

An answer block is `<answer>...</answer>`, and its payload is the text inside. Rewards read a response strictly, so that
the model learns the format. Labels and benchmark metrics are read leniently. A model may write anything, so every
function here takes linear time whatever the text.
"""

import json
import re
from itertools import islice
from typing import Any

# An unsigned decimal. The bounds keep a search linear, and the value finite.
NUMBER_PATTERN = r"(?<![\d.])(?:\d{1,15}(?:\.\d{0,20})?|\.\d{1,20})(?!\d)"
MAX_MAGNITUDE = 1e15
MAX_JSON_ATTEMPTS = 16  # the opening brackets of a text at which JSON is looked for

OPENING_TAG = "<answer>"
CLOSING_TAG = "</answer>"
_OPENING = re.compile(OPENING_TAG, re.IGNORECASE | re.ASCII)
_CLOSING = re.compile(CLOSING_TAG, re.IGNORECASE | re.ASCII)
_END_OF_THOUGHT = re.compile("</think>", re.IGNORECASE | re.ASCII)
_FENCE = "```"


def canonical_name(name: object) -> str:
    """Return a name in lower case, with each run of separators as one underscore."""
    return re.sub(r"[^a-z0-9]+", "_", str(name).lower()).strip("_")


def strict_payload(response: str) -> str | None:
    """Return the payload if the whole response is optional thinking and then one answer block that is not empty."""
    block = _END_OF_THOUGHT.split(response)[-1].strip()
    if not _OPENING.match(block) or not _CLOSING.fullmatch(block[-len(CLOSING_TAG) :]):
        return None
    payload = block[len(OPENING_TAG) : -len(CLOSING_TAG)].strip()
    if not payload or _OPENING.search(payload) or _CLOSING.search(payload):
        return None
    return payload


def last_payload(text: str) -> str | None:
    """Return the payload of the last closed answer block, or None if there is none."""
    after_each_opening = _OPENING.split(text)[1:]
    for piece in reversed(after_each_opening):
        closing = _CLOSING.search(piece)
        if closing:
            return piece[: closing.start()].strip()
    return None


def payload_or_text(text: str) -> str:
    """Return the payload of the last answer block, or the whole text if there is none."""
    payload = last_payload(text)
    return text if payload is None else payload


def strip_code_fence(text: str) -> str:
    """Return the payload or text without the Markdown code fence that may stand around all of it."""
    text = payload_or_text(text).strip()
    first_line, _, rest = text.partition("\n")
    if re.fullmatch(rf"{_FENCE}\w*\s*", first_line) and rest.endswith(_FENCE):
        return rest.removesuffix(_FENCE).strip()
    return text


def read_strict_json(response: str) -> Any:
    """Return the strict payload of a response as JSON. Return None if it is not JSON, or repeats a key."""
    try:
        return json.loads(strict_payload(response) or "", object_pairs_hook=_dict_without_repeats)
    except (ValueError, RecursionError):
        return None


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("a key is repeated")
    return mapping


def read_lenient_json(value: Any) -> Any:
    """Return the first JSON list or object in a text's payload, or else that text. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    text = payload_or_text(value)
    searched = text.partition(f"{_FENCE}json")[2] or text
    for bracket in islice(re.finditer(r"[\[{]", searched), MAX_JSON_ATTEMPTS):
        try:
            return json.JSONDecoder().raw_decode(searched, bracket.start())[0]
        except (ValueError, RecursionError):
            continue
    return text.strip()


def to_float(value: Any) -> float | None:
    """Return a number or a numeric text as a finite float, or None. True and False are not numbers."""
    if isinstance(value, bool):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if abs(number) < MAX_MAGNITUDE else None


def to_floats(value: Any, count: int) -> tuple[float, ...] | None:
    """Return a list of exactly `count` numbers as floats, or None if it is anything else."""
    if not isinstance(value, list | tuple) or len(value) != count:
        return None
    numbers = tuple(number for number in map(to_float, value) if number is not None)
    return numbers if len(numbers) == count else None


def format_number(value: float) -> str:
    """Write a number for an oracle, with no trailing zeros and no exponent."""
    return f"{value:.6f}".rstrip("0").rstrip(".")


def in_answer_tags(payload: Any) -> str:
    """Write an answer block. A payload that is not text is written as compact JSON."""
    if not isinstance(payload, str):
        payload = json.dumps(_with_integers(payload), separators=(",", ":"))
    return f"{OPENING_TAG}{payload}{CLOSING_TAG}"


def _with_integers(value: Any) -> Any:
    """Turn each whole float in a value into an integer, so that it is written as 405 and not as 405.0."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_integers(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
