"""Tell an answer from the question's own expression, where the question asks to write that in another form.

To math-verify, `(x + 1)^2` and `x^2 + x + x + 1` are right answers to "Expand (x + 1)^2", since they equal the label.
"""

import re
from collections import Counter
from decimal import Decimal
from typing import Any

from orarl.tasks.math_digits import NUMERAL, SHORT_FRACTION, is_worked_out
from orarl.tasks.math_values import are_equal, expression, without_words

_LAYOUT = re.compile(r"\\(?:[dt]?frac|left|right|cdot|times|div|displaystyle)")
_THOUSANDS = re.compile(r"(?<=\d)(?:,|\{,\})(?=\d{3})")
_REPEATED_FACTOR = re.compile(r"(\([^()]{1,99}\))\1+")
_MOST_TRIED = 8  # of a question's expressions, as each comparison may be slow

Symbols = Counter[str | Decimal]


def is_unfinished(answer: str, label: str, question: str) -> bool:
    """Whether an answer that equals the label only repeats an expression of the question, or stops on the way."""
    own, true = _symbols(answer), _symbols(label)
    if not (gap := _distance(own, true)):
        return False
    parts = _expressions(question)
    numeric = [part for part in parts if re.search(r"\d", part)]
    if _is_plain_number(label) and not (len(numeric) == 1 and _is_plain_number(numeric[0])):
        return False  # unless one number is to be converted, a likeness is chance, as in 1 - 1/2
    near = {part: _distance(own, symbols) for part, symbols in parts.items() if symbols != true}
    equal = (part for part in sorted(near, key=near.__getitem__)[:_MOST_TRIED] if are_equal(label, part))
    if (source := next(equal, None)) is None:
        return False
    return near[source] <= gap or (_is_algebra(source) and _is_algebra(label) and not _has_form(answer, label))


def _has_form(answer: str, label: str) -> bool:
    """SymPy tidies both to one tree, and the answer needs no more tidying than the label.

    Tidying neither expands nor factors. It does reduce `2/6` and `x + x`, whose numerals or terms give them away.
    """
    own, true = (_REPEATED_FACTOR.sub(r"\1", _written(text)) for text in (answer, label))
    numerals = all(numeral == 1 or numeral in _numerals(true) for numeral in _numerals(own))
    counts = all(len(re.findall(mark, own)) <= len(re.findall(mark, true)) for mark in ("[a-zA-Z]", r"[\w)}][+-]"))
    return numerals and counts and _is_algebra(answer) and _value(answer).doit() == _value(label).doit()


def _is_algebra(text: str) -> bool:
    """Not an integral or a function, whose value has many fair forms, such as ln 4 and 2 ln 2."""
    from sympy import Expr, preorder_traversal

    value = _value(text)
    nodes = preorder_traversal(value)
    return isinstance(value, Expr) and all(node.is_Atom or node.is_Add or node.is_Mul or node.is_Pow for node in nodes)


def _is_plain_number(text: str) -> bool:
    return bool(getattr(_value(text), "is_number", False)) and is_worked_out(_parsed(text))


def _parsed(text: str) -> Any:
    return expression(text.rpartition("=")[2].rstrip("\\% "))


def _value(text: str) -> Any:
    return next(iter(_parsed(text)), None)


def _expressions(question: str) -> dict[str, Symbols]:
    pieces = re.split(r"\$|\\[][()]|[=?\n]|[.:]\s|</?answer>|\\boxed\{\}", question)
    return {part: symbols for piece in pieces for part in without_words(piece) if (symbols := _symbols(part))}


def _written(text: str) -> str:
    """What it comes to, without words or layout. Spaces remain only between numerals."""
    result = SHORT_FRACTION.sub(r"frac{\1}{\2}", " ".join(without_words(text.rpartition("=")[2])))
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(_LAYOUT.sub(" ", _THOUSANDS.sub("", result)).split()))


def _numerals(written: str) -> list[Decimal]:
    return [*map(Decimal, NUMERAL.findall(written))]


def _symbols(text: str) -> Symbols:
    """Its numerals, letters, brackets and double minus signs, in no order."""
    written = _written(text)
    return Counter([*_numerals(written), *re.findall(r"[a-zA-Z(]|--", written)])


def _distance(one: Symbols, other: Symbols) -> int:
    return (one - other).total() + (other - one).total()
