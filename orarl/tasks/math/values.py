"""Decide whether an answer is the label. The label says how: as a number, as a list, as an expression or as text."""

import re
import unicodedata
from decimal import Decimal

from orarl.tasks.math.expressions import are_equal_expressions, is_copied, is_expression
from orarl.tasks.math.numbers import HEDGES, are_equal_numbers, read_number, split_unit, units_agree

MAX_CHARACTERS = 2_000  # of an answer that is not the label's own text
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_NOTATION = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)(?:\{,\}|,?\\[,;! ]) ?(?=\d{3}(?!\d))", ","),
        (r"\\?[$€£¥]|(?<!\\)\\[][(),;! ]|\\(?:left|right|displaystyle|q?quad)(?![a-z])|~", " "),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\%", "%"),
        (r"\^\{? ?\\circ\}?|°", " degrees "),
        (r"(?<=[\w)}]) ?\*\* ?(?:(-?\d+(?:\.\d+)?|[a-z]\b)|\(([^()]{1,99})\))", r"^{\1\2}"),
        (r"(?<![\\a-z])sqrt\(([^()]{1,99})\)|√(\d+|\([^()]{0,99}\))", r"\\sqrt{\1\2}"),
        (r"\\(?:text|mbox|textbf|mathrm|mathbf) ?\{ ?(?!or|[ie] ?\})([a-zA-Z]{1,2}) ?\}", r"\\text{\1}"),
        (r"\\(?:text|mbox|textbf|mathrm|mathbf) ?\{(?!(?![ie]\}|or)[a-zA-Z]{1,2}\})([^{}]{0,200})\}", r" \1 "),
        ("×", r" \\times "),
        ("π", r"\\pi "),
        ("、", ","),
        (r"\s+", " "),
    )
]
_NAMED = re.compile(r"((?:[a-zA-Z]|\\[a-z]+)(?:_\{?\w+\}?)?(?:\([a-z]\))?) ?= ?([^=]+)")  # x = 3; f(x) = 2x
_SEPARATOR = re.compile(r"[([{]|[])}]|,? (?:and|or) |[,;和或与]")
_FORMULA_IN_WORDS = re.compile(r"((?:[^\W\d]|[\s',:])*)(?:\$\$?|\\[([])([^$]+?)(?:\$\$?|\\[])])[.\s]*")
_BRACKETED = re.compile(r"(\(|\[|\\\{)(.*)(\)|\]|\\\})")


def written(value: str | float) -> str:
    """Write a label as a reply would have it. A number has no `e`."""
    if isinstance(value, str | bool):
        return str(value).strip()
    number = Decimal(repr(value))
    if isinstance(value, int) or not number.is_finite() or abs(number.adjusted()) < 16:
        return format(number, "f")
    return f"{number.scaleb(-number.adjusted()).normalize():f} \\times 10^{{{number.adjusted()}}}"


def normalised(text: str) -> str:
    """Rewrite Unicode's and Python's notation as LaTeX, and remove what only sets type or closes a sentence."""
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: f"^{{{power[0].translate(_RAISED)}}}", text)
        text = re.sub("[¼-¾⅐-⅞]", lambda part: " " + unicodedata.normalize("NFKC", part[0]).replace("⁄", "/"), text)
    for pattern, replacement in _NOTATION:
        text = pattern.sub(replacement, text)
    return text.strip().rstrip(". ")


def are_equal(label: str, answer: str, question: str = "") -> bool:
    """Return whether the answer states the label. One that only repeats `question`, or is unfinished, does not."""
    if answer == label:
        return True
    if len(answer) > MAX_CHARACTERS:
        return False
    label, question = normalised(label), normalised(question)
    if _matches(label, normalised(answer), question):
        return True
    sentence = _FORMULA_IN_WORDS.fullmatch(answer)
    if sentence is None or HEDGES.search(sentence[1]):
        return False
    return _matches(label, normalised(sentence[2]), question)


def _matches(label: str, answer: str, question: str) -> bool:
    if answer == label:
        return True
    true = read_number(label)
    if true and not true.before:
        given = read_number(_result(answer, question))
        return bool(given and are_equal_numbers(true, given) and not is_copied(given.spelled, true.spelled, question))
    if len(items := _items(label)) > 1:
        given_items = _items(answer[2:-2] if answer.startswith("\\{") and answer.endswith("\\}") else answer)
        return _match_items(items, given_items, question, ordered=_order_counts(items, question))
    if named := _NAMED.fullmatch(label):
        stated = _NAMED.fullmatch(answer)
        if stated:
            return stated[1] == named[1] and _matches(named[2], stated[2], question)
        return "=" not in answer and _matches(named[2], answer, question)
    if "=" not in label:
        answer = _result(answer, question)
    if (listed := _BRACKETED.fullmatch(label)) and len(items := _items(listed[2])) > 1:
        is_set, other = listed[1] == "\\{", _BRACKETED.fullmatch(answer)
        if other is None:
            return is_set and _match_items(items, _items(answer), question, ordered=False)
        same_brackets = other.group(1, 3) == listed.group(1, 3)
        return same_brackets and _match_items(items, _items(other[2]), question, ordered=not is_set)
    formula, unit = split_unit(label)
    if is_expression(formula):
        answer, given_unit = split_unit(answer)
        if not units_agree(unit, given_unit):
            return False
        return answer == formula or are_equal_expressions(formula, answer, question)
    return _as_text(answer) == _as_text(label)


def _result(answer: str, question: str) -> str:
    """Return what a chain of equations comes to. Several equations, and one from the question, stay whole."""
    working, _, result = answer.rpartition("=")
    if not working or re.search(r"[<>!]$|\\not ?$", working) or is_copied(answer, result, question):
        return answer
    if len([item for item in _items(answer) if "=" in item]) > 1:
        return answer
    return result.strip()


def _items(text: str) -> list[str]:
    """Split a list at the separators outside all brackets. A text whose brackets do not balance is one item."""
    items, depth, start = [], 0, 0
    for mark in _SEPARATOR.finditer(text):
        if mark[0] in "([{":
            depth += 1
        elif mark[0] in ")]}":
            depth -= 1
        elif depth == 0:
            items.append(text[start : mark.start()].strip())
            start = mark.end()
        if depth < 0:
            return [text]
    return [*items, text[start:].strip()]


def _order_counts(items: list[str], question: str) -> bool:
    """A list's order counts if it gives several variables, or if the question has its items, as in sorting."""
    names = {named[1] for item in items if (named := _NAMED.fullmatch(item))}
    return len(names) > 1 or all(is_copied(item, "", question) for item in items)


def _match_items(true: list[str], given: list[str], question: str, ordered: bool) -> bool:
    if len(true) != len(given):
        return False
    left = list(given)
    for label in true:
        candidates = left[:1] if ordered else left
        match = next((item for item in candidates if _matches(label, item, question)), None)
        if match is None:
            return False
        left.remove(match)
    return True


def _as_text(text: str) -> str:
    """Ignore letter case, spaces that separate no digits, and the brackets around a choice's letter."""
    text = re.sub(r"\\text\{(\w+)\}", r"\1", text).casefold()
    text = re.sub(r"(?<!\d) | (?!\d)|(?<=_)\{(?=\d+\})|(?<=\d)\}$", "", text)
    return re.sub(r"^\((\w)\)$", r"\1", text)
