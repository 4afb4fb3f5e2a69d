"""A record's options, and the letter that a label or a response means."""

import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from orarl.data.columns import OPTION_KEYS, by_folded_name, option_list
from orarl.data.readers.saved_values import parse_saved
from orarl.tasks.parsing import envelope, payload_of

INSTRUCTION = "Give the letter of your choice, as in <answer>B</answer>."
CHOICE_KINDS = ("letter", "index", "option_text", "index_from_1")
_LETTERED = re.compile(r"\s*\(?([A-Z]|\d+)[.):：、]\s*(.*)", re.S | re.I | re.A)
_LABEL_LETTER = re.compile(r"\(?([A-Z])(?:[.):](.*))?", re.S | re.I | re.A)
_STATED = re.compile(r"(?i:answer|choice|option)\W{0,9}(?:is\b|would be\b|:)\W{0,9}(?:(?i:option)\W{0,9})?")
_WORDS = re.compile(r"(?:^|(?<=[.!?] ))A(?= (?!or |and |is |because )[a-z])|\bI(?= (?!or |and |is )[a-z]|['’])", re.M)


class Option(NamedTuple):
    letter: str
    text: str
    line: str  # as the prompt shows it

    def is_in(self, prompt: str) -> bool:
        """Whether a prompt has its text right after its letter."""
        lettered = rf"(?<!\w){re.escape(self.letter)}[.):：、]\s{{0,9}}{re.escape(self.text)}"
        return self.line in prompt or re.search(lettered, prompt) is not None


def options_of(fields: dict[str, Any]) -> list[Option]:
    """Read a list, a map from letters, or ARC's labels and texts. They get letters unless all have theirs."""
    value: Any = next(filter(None, map(by_folded_name(fields).get, OPTION_KEYS)), None)
    if isinstance(value, str):
        try:
            value = parse_saved(value) if value[0] in "[{" else value
        except ValueError:
            return [Option("", value, value)]
    if isinstance(value, list) and value and all(isinstance(item, dict) and "text" in item for item in value):
        texts = [item["text"] for item in value]
        labels = [item.get("label") for item in value]
        value = texts if None in labels else {"label": labels, "text": texts}
    if isinstance(value, dict):
        listed = isinstance(value.get("label"), list) and isinstance(value.get("text"), list)
        pairs = zip(value["label"], value["text"], strict=False) if listed else value.items()
        return [Option(str(letter), str(text), f"{letter}. {text}") for letter, text in pairs]
    if not isinstance(value, list):
        return [Option("", value, value)] if isinstance(value, str) else []
    lines = list(map(str, value))
    letters = [*ascii_uppercase, *map(str, range(27, len(lines) + 1))][: len(lines)]
    matches = [match for match in map(_LETTERED.match, lines) if match]
    if [match[1].upper() for match in matches] == letters:
        return [Option(letter, match[2], match.string) for letter, match in zip(letters, matches, strict=True)]
    return [Option(letter, line, f"{letter}. {line}") for letter, line in zip(letters, lines, strict=True)]


def listed_options(fields: dict[str, Any]) -> list[Option]:
    """Return the options that can be told apart, so none where they are one piece of text."""
    return [option for option in options_of(fields) if option.letter]


def with_options(cells: dict[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    """Gather options that have a column each under `options`."""
    return cells | {"options": option_list(map(cells.get, columns))} if len(columns) > 1 else cells


def bare_letter(label: Any) -> str | None:
    """Return the letter that a label is, or that it opens with as in `B. blue`."""
    match = _LABEL_LETTER.fullmatch(payload_of(str(label)).strip())
    return match[1].upper() if match else None


def label_readings(label: Any, options: Sequence[Option]) -> dict[str, str]:
    """Map each of `CHOICE_KINDS` that fits the label to the letter that it gives.

    A text that several options have gives an empty letter.
    """
    options = options[: len(ascii_uppercase)]
    names = [option.letter.upper() for option in options]
    letters = [name if len(name) == 1 and name.isalpha() else ascii_uppercase[n] for n, name in enumerate(names)]
    text = payload_of(str(label)).strip()
    number = re.fullmatch(r"([0-9]{1,9})(\.0)?", text)
    texts = [option.text.strip() for option in options]
    same = [place for place, option in enumerate(texts) if option == text or (number and option == number[1])]
    same = same or [place for place, option in enumerate(texts) if _folded(option) == _folded(text)]

    readings = {}
    if number and number[1] in names:  # the options are named by numbers
        readings["letter"] = letters[names.index(number[1])]
    elif number:
        if int(number[1]) < len(options):
            readings["index"] = letters[int(number[1])]
        if 0 < int(number[1]) <= len(options):
            readings["index_from_1"] = letters[int(number[1]) - 1]
    elif (letter := bare_letter(text)) in letters and not (same and len(text.strip("().:")) > 1):
        readings["letter"] = str(letter)
    if same and text:
        readings["option_text"] = letters[same[0]] if len(same) == 1 else ""
    return readings


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def labelled_letter(
    answer: Any, fields: dict[str, Any], last: str, kinds: Sequence[str] = ("letter", "option_text")
) -> str | None:
    """Return the letter up to `last` that the label means. Return None unless the `kinds` that fit it agree."""
    if options := listed_options(fields):
        found = {letter for kind, letter in label_readings(answer, options).items() if kind in kinds}
    else:
        found = {bare_letter(answer) or ""}
    return found.pop() if len(found) == 1 and "A" <= min(found) <= last else None


def letters_in(text: str, last: str) -> list[str]:
    """The letters up to `last` that stand alone. In lower case only a bare one counts, as "a" is also a word."""
    payload = payload_of(text).strip()
    bare = payload.strip("().").upper()
    return re.findall(rf"\b[A-{last}]\b", bare if len(bare) == 1 else payload)


def chosen_letter(response: str, last: str) -> str | None:
    """Return the one letter that a free response settles on. A response that offers several has none."""
    text = re.sub(r"\bnot \(?[A-Z]\b\)?", "", payload_of(response)).strip()
    stated = _STATED.split(text)
    for part in (stated[-1], text) if len(stated) > 1 else (text,):
        opening = re.match(rf"\(?([A-{last}])[.):]\s", part)  # as in "B. vitamin C"
        if opening and not re.search(rf"(?:\bor|\band|[,/\n]) ?\(?[A-{last}]\b", part):
            return opening[1]
        sentence = part if part is text else re.split(r"[.!?]\s|\n|\bbecause\b|\bsince\b", part)[0]
        if letters := set(letters_in(_WORDS.sub("", sentence), last)):
            return letters.pop() if len(letters) == 1 else None
    return None


def strict_letter(response: str, last: str) -> str | None:
    payload = (envelope(response) or "").upper()
    return payload if len(payload) == 1 and "A" <= payload <= last else None
