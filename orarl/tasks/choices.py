"""A record's options, and the letter that a label or a reply means."""

import re
from string import ascii_uppercase
from typing import Any, NamedTuple

from orarl.calls import from_json
from orarl.data.columns import OPTION_KEYS, by_folded_name
from orarl.tasks.parsing import envelope, payload_of

INSTRUCTION = "Give the letter of your choice, as in <answer>B</answer>."


class Option(NamedTuple):
    letter: str
    text: str
    line: str  # as the prompt shows it

    def is_in(self, prompt: str) -> bool:
        """Whether a prompt has its text right after its letter."""
        lettered = rf"(?<!\w){re.escape(self.letter)}[.):：、]\s{{0,9}}{re.escape(self.text)}"
        return self.line in prompt or re.search(lettered, prompt) is not None


def options_of(fields: dict[str, Any]) -> list[Option]:
    """From a list, a map from letters, or ARC's labels and texts. They get letters unless all have theirs."""
    value: Any = next(filter(None, map(by_folded_name(fields).get, OPTION_KEYS)), [])
    if isinstance(value, str):
        try:
            value = from_json(value) if value[0] in "[{" else value
        except ValueError:
            return [Option("", value, value)]
    if isinstance(value, dict):
        listed = isinstance(value.get("label"), list) and isinstance(value.get("text"), list)
        pairs = zip(value["label"], value["text"], strict=False) if listed else value.items()
        return [Option(str(letter), str(text), f"{letter}. {text}") for letter, text in pairs]
    if not isinstance(value, list):
        return [Option("", value, value)] if isinstance(value, str) else []
    lines = list(map(str, value))
    letters = [*ascii_uppercase, *map(str, range(27, len(lines) + 1))]
    own = [
        re.match(rf"\s*\(?{letter}[.):：、]\s*(.*)", line, re.S | re.I)
        for letter, line in zip(letters, lines, strict=False)
    ]
    if all(own):
        return [Option(letter, found[1], found.string) for letter, found in zip(letters, own, strict=False) if found]
    return [Option(letter, line, f"{letter}. {line}") for letter, line in zip(letters, lines, strict=False)]


def labelled_letter(answer: Any, fields: dict[str, Any], last: str) -> str | None:
    """A label is a letter up to `last`, perhaps with its option's text, or that text alone."""
    text = payload_of(str(answer)).strip()
    if match := re.fullmatch(rf"\(?([A-{last}])(?:[.):].*)?", text, re.I | re.S | re.A):
        return match[1].upper()
    same = [option.letter for option in options_of(fields) if option.text.strip().casefold() == text.casefold()]
    return same[0] if isinstance(answer, str) and len(same) == 1 and "A" <= same[0] <= last else None


def letters_in(text: str, last: str) -> list[str]:
    """The letters up to `last` that stand alone. In lower case only a bare one counts, as "a" is also a word."""
    payload = payload_of(text).strip()
    bare = payload.strip("().").upper()
    return re.findall(rf"\b[A-{last}]\b", bare if len(bare) == 1 else payload)


def strict_letter(response: str, last: str) -> str | None:
    payload = (envelope(response) or "").upper()
    return payload if len(payload) == 1 and "A" <= payload <= last else None
