"""Reading responses and labels. Everything here takes linear time, whatever the text."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

NUMBER = r"(?<![\d.])(?:\d{1,15}(?:\.\d{0,20})?|\.\d{1,20})(?!\d)"
_OPEN, _CLOSE = re.compile("<answer>", re.I | re.A), re.compile("</answer>", re.I | re.A)


def canonical(name: object) -> str:
    """A task's name in lower case, with any separators as one underscore."""
    return re.sub(r"[^a-z0-9]+", "_", str(name).lower()).strip("_")


def envelope(response: str) -> str | None:
    """The payload, if the whole response is optional thinking and then one non-empty answer block."""
    rest = re.split("</think>", response, flags=re.I | re.A)[-1].strip()
    if not (_OPEN.match(rest) and _CLOSE.fullmatch(rest[-9:])):
        return None
    payload = rest[8:-9].strip()
    return None if _OPEN.search(payload) or _CLOSE.search(payload) else payload or None


def last_block(text: str) -> str | None:
    """The content of the last answer block."""
    for piece in reversed(_OPEN.split(text)[1:]):
        if end := _CLOSE.search(piece):
            return piece[: end.start()].strip()
    return None


def payload_of(text: str) -> str:
    """The last answer block, or the whole text where there is none."""
    block = last_block(text)
    return text if block is None else block


def unfenced(text: str) -> str:
    """A reply's payload, without the Markdown fence that may stand around all of it."""
    text = payload_of(text).strip()
    head, _, rest = text.partition("\n")
    return rest[:-3].strip() if re.fullmatch(r"```\w*\s*", head) and rest.endswith("```") else text


def tagged(payload: Any) -> str:
    text = payload if isinstance(payload, str) else json.dumps(_whole(payload), separators=(",", ":"))
    return f"<answer>{text}</answer>"


def _whole(value: Any) -> Any:
    """Integers where they are exact: 405, not 405.0."""
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def strict_json(response: str) -> Any:
    """The envelope's payload as JSON with no repeated key; None if it is not that."""
    try:
        return json.loads(envelope(response) or "", object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def lenient(value: Any) -> Any:
    """A native value as it is; from text, the first JSON in its last answer block, or else that block's text."""
    if not isinstance(value, str):
        return value
    text = payload_of(value)
    fenced = text.partition("```json")[2] or text
    for _, start in zip(range(16), re.finditer(r"[\[{]", fenced), strict=False):
        try:
            return json.JSONDecoder().raw_decode(fenced, start.start())[0]
        except (ValueError, RecursionError):
            continue
    return text.strip()


def number(value: Any) -> float | None:
    """A finite number, also from numeric text. True and False are not numbers."""
    try:
        return float(value) if not isinstance(value, bool) and abs(float(value)) < 1e15 else None
    except (TypeError, ValueError, OverflowError):
        return None


def numbers(value: Any, count: int) -> tuple[float, ...] | None:
    """A list of exactly `count` finite numbers."""
    if not isinstance(value, list | tuple) or len(value) != count:
        return None
    found = tuple(x for x in map(number, value) if x is not None)
    return found if len(found) == count else None


def written(value: float) -> str:
    """A number as an oracle writes it: whole where it is whole, and never with an exponent."""
    return f"{value:.6f}".rstrip("0").rstrip(".")


def mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / max(1, len(listed))


def shares(name: str, ious: Sequence[float], thresholds: Sequence[float] = (0.3, 0.5, 0.7)) -> dict[str, float]:
    return {f"{name}@{threshold}": mean(iou >= threshold for iou in ious) for threshold in thresholds}
