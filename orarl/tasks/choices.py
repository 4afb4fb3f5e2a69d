"""A record's options, and the letter that a label or a response means."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, NamedTuple

from orarl.data.columns import OPTION_KEYS, by_folded_name, option_list
from orarl.data.saved_values import parse_saved
from orarl.tasks.parsing import payload_or_text, strict_payload

INSTRUCTION = "Give the letter of your choice, as in <answer>B</answer>."
# The ways in which a label can name an option.
CHOICE_KINDS = ("letter", "index", "option_text", "index_from_1")

# An option that brings its own letter or number: "B. blue", "(2) blue".
_LETTERED_OPTION = re.compile(
    r"\s*\(?(?P<letter>[A-Z]|\d+)[.):：、]\s*(?P<text>.*)", re.DOTALL | re.IGNORECASE | re.ASCII
)
# A label that is a letter, or opens with one: "B", "(B)", "B. blue".
_LETTER_LABEL = re.compile(r"\(?(?P<letter>[A-Z])(?:[.):].*)?", re.DOTALL | re.IGNORECASE | re.ASCII)
# A label that is a whole number, which a table may have saved as "2.0".
_NUMBER_LABEL = re.compile(r"(?P<digits>[0-9]{1,9})(?:\.0)?")
# What introduces a response's choice: "the answer is", "Choice: option".
_INTRODUCTION = re.compile(r"(?i:answer|choice|option)\W{0,9}(?:is\b|would be\b|:)\W{0,9}(?:(?i:option)\W{0,9})?")
_RULED_OUT = re.compile(r"\bnot \(?[A-Z]\b\)?")
_END_OF_CLAUSE = re.compile(r"[.!?]\s|\n|\bbecause\b|\bsince\b")
# "A" and "I" where they are English words, as in "A cat sits" and "I think", but not in "A or B".
_LETTER_AS_WORD = re.compile(
    r"(?:^|(?<=[.!?] ))A(?= (?!or |and |is |because )[a-z])|\bI(?= (?!or |and |is )[a-z]|['’])", re.MULTILINE
)


class Option(NamedTuple):
    """One option of a question. Options that came as one piece of text are one `Option` with an empty letter."""

    letter: str
    text: str
    line: str  # as the prompt shows it

    def is_in(self, prompt: str) -> bool:
        """Return whether a prompt has the option's text right after its letter."""
        if self.line in prompt:
            return True
        lettered = rf"(?<!\w){re.escape(self.letter)}[.):：、]\s{{0,9}}{re.escape(self.text)}"
        return re.search(lettered, prompt) is not None


def options_of(fields: dict[str, Any]) -> list[Option]:
    """Read a record's options from a list, from a map with letters as keys, or from ARC's labels and texts."""
    columns = by_folded_name(fields)
    value: Any = next((columns[key] for key in OPTION_KEYS if columns.get(key)), None)
    if isinstance(value, str) and value[0] in "[{":
        with suppress(ValueError):  # It may be text that happens to start with a bracket.
            value = parse_saved(value)

    if isinstance(value, str):
        return [Option("", value, value)]
    if isinstance(value, dict):
        labels = value.get("label")
        texts = value.get("text")
        if isinstance(labels, list) and isinstance(texts, list):
            return _pair_options(labels, texts)
        return _pair_options(list(value), list(value.values()))
    if not isinstance(value, list):
        return []
    if value and all(isinstance(item, dict) and "text" in item for item in value):
        labels = [item.get("label") for item in value]
        texts = [item["text"] for item in value]
        return _letter_options(texts) if None in labels else _pair_options(labels, texts)
    return _letter_options(value)


def _pair_options(letters: Sequence[Any], texts: Sequence[Any]) -> list[Option]:
    return [Option(str(letter), str(text), f"{letter}. {text}") for letter, text in zip(letters, texts, strict=False)]


def _letter_options(items: Sequence[Any]) -> list[Option]:
    """Give a list of options the letters A to Z and then numbers, unless each already starts with its letter."""
    lines = [str(item) for item in items]
    letters = list(ascii_uppercase[: len(lines)])
    letters += [str(number) for number in range(len(letters) + 1, len(lines) + 1)]
    options = []
    for letter, line in zip(letters, lines, strict=True):
        match = _LETTERED_OPTION.match(line)
        if match is None or match["letter"].upper() != letter:
            return _pair_options(letters, lines)
        options.append(Option(letter, match["text"], line))
    return options


def listed_options(fields: dict[str, Any]) -> list[Option]:
    """Return the options that can be told apart, so none where they are one piece of text."""
    return [option for option in options_of(fields) if option.letter]


def with_options(cells: dict[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    """Return a row in which options that have a column each are also gathered under `options`."""
    if len(columns) <= 1:
        return cells
    return cells | {"options": option_list(cells.get(column) for column in columns)}


def bare_letter(label: Any) -> str | None:
    """Return the letter that a label is, or that it opens with as in `B. blue`."""
    match = _LETTER_LABEL.fullmatch(payload_or_text(str(label)).strip())
    return match["letter"].upper() if match else None


def label_readings(label: Any, options: Sequence[Option]) -> dict[str, str]:
    """Map each of `CHOICE_KINDS` that fits the label to the letter that it gives.

    With the options "2", "1" and "0", the label 1 gives {"index": "B", "index_from_1": "A", "option_text": "B"}. A text
    that several options have gives an empty letter.
    """
    options = options[: len(ascii_uppercase)]
    names = [option.letter.upper() for option in options]
    # A response chooses by letter, even where the record numbers its options.
    letters = [name if len(name) == 1 and name.isalpha() else ascii_uppercase[i] for i, name in enumerate(names)]
    text = payload_or_text(str(label)).strip()
    number = _NUMBER_LABEL.fullmatch(text)
    digits = number["digits"] if number else None

    option_texts = [option.text.strip() for option in options]
    matching = [index for index, option_text in enumerate(option_texts) if option_text in (text, digits)]
    if not matching:
        folded = _fold(text)
        matching = [index for index, option_text in enumerate(option_texts) if _fold(option_text) == folded]

    readings = {}
    if digits is None:
        letter = bare_letter(text)
        # "A. Lincoln" is not the letter A if it is the whole text of an option.
        is_option_text = bool(matching) and len(text.strip("().:")) > 1
        if letter is not None and letter in letters and not is_option_text:
            readings["letter"] = letter
    elif digits in names:
        readings["letter"] = letters[names.index(digits)]
    else:
        index = int(digits)
        if index < len(options):
            readings["index"] = letters[index]
        if 0 < index <= len(options):
            readings["index_from_1"] = letters[index - 1]
    if matching and text:
        readings["option_text"] = letters[matching[0]] if len(matching) == 1 else ""
    return readings


def _fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def letter_of_label(
    label: Any, fields: dict[str, Any], last_letter: str, kinds: Sequence[str] = ("letter", "option_text")
) -> str | None:
    """Return the letter up to `last_letter` that a label means. Return None unless the `kinds` that fit it agree."""
    options = listed_options(fields)
    if options:
        letters = {letter for kind, letter in label_readings(label, options).items() if kind in kinds}
        letter = letters.pop() if len(letters) == 1 else None
    else:
        letter = bare_letter(label)
    return letter if letter and "A" <= letter <= last_letter else None


def find_letters(text: str, last_letter: str) -> list[str]:
    """Return the letters up to `last_letter` that stand alone in a text.

    A lower-case letter counts only if it is the whole text, because "a" is also a word.
    """
    text = payload_or_text(text).strip()
    bare = text.strip("().").upper()
    return re.findall(rf"\b[A-{last_letter}]\b", bare if len(bare) == 1 else text)


def chosen_letter(response: str, last_letter: str) -> str | None:
    """Return the one letter that a free response settles on. A response that offers several has none.

    What follows the last "the answer is" is read first, up to the end of its clause, and then the whole response.
    """
    text = _RULED_OUT.sub("", payload_or_text(response)).strip()
    letters: set[str] = set()
    pieces = _INTRODUCTION.split(text)
    if len(pieces) > 1:
        statement = pieces[-1]
        clause = _END_OF_CLAUSE.split(statement)[0]
        letters = _opening_letter(statement, last_letter) or _offered_letters(clause, last_letter)
    if not letters:
        letters = _opening_letter(text, last_letter) or _offered_letters(text, last_letter)
    return letters.pop() if len(letters) == 1 else None


def _opening_letter(text: str, last_letter: str) -> set[str]:
    """Return {"B"} for a text like "B. vitamin C", unless it goes on to list another option."""
    opening = re.match(rf"\(?([A-{last_letter}])[.):]\s", text)
    if opening is None or re.search(rf"(?:\bor|\band|[,/\n]) ?\(?[A-{last_letter}]\b", text):
        return set()
    return {opening[1]}


def _offered_letters(text: str, last_letter: str) -> set[str]:
    return set(find_letters(_LETTER_AS_WORD.sub("", text), last_letter))


def strict_letter(response: str, last_letter: str) -> str | None:
    """Return the letter of a response whose strict payload is one letter up to `last_letter`."""
    payload = (strict_payload(response) or "").upper()
    return payload if len(payload) == 1 and "A" <= payload <= last_letter else None
