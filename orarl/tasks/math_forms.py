"""Tell an answer from the question's own expression, where the question asks to write that in another form.

To math-verify, `(x + 1)^2` is a right answer to "Expand (x + 1)^2", since it equals the label.
"""

import re
from collections import Counter

from orarl.tasks.math_digits import SHORT_FRACTION, is_worked_out
from orarl.tasks.math_values import are_equal, expression, without_words

_LAYOUT = re.compile(r"\\(?:[dt]?frac|left|right|cdot|times|div|displaystyle)")
_THOUSANDS = re.compile(r"(?<=\d)(?:,|\{,\})(?=\d{3})")
_SYMBOL = re.compile(r"\d+(?:\.\d+)?|[a-zA-Z(]")
_MOST_TRIED = 8  # of a question's expressions, as each comparison may be slow


def repeats_question(answer: str, label: str, question: str) -> bool:
    """Whether an answer that equals the label is written more like an equal expression of the question."""
    own, true = _symbols(answer), _symbols(label)
    if not (gap := _distance(own, true)):
        return False
    parts = _expressions(question)
    numeric = [part for part in parts if re.search(r"\d", part)]
    if _is_plain_number(label) and not (len(numeric) == 1 and _is_plain_number(numeric[0])):
        return False  # unless one number is to be converted, a likeness is chance, as in 1 - 1/2
    near = {part: _distance(own, symbols) for part, symbols in parts.items() if symbols != true}
    return any(
        near[part] <= gap and are_equal(label, part) for part in sorted(near, key=near.__getitem__)[:_MOST_TRIED]
    )


def _is_plain_number(text: str) -> bool:
    found = expression(text.rpartition("=")[2].rstrip("\\% "))
    return bool(found and getattr(found[0], "is_number", False)) and is_worked_out(found)


def _expressions(question: str) -> dict[str, Counter[str]]:
    pieces = re.split(r"\$|\\[][()]|[=?\n]|[.:]\s|</?answer>|\\boxed\{\}", question)
    return {part: symbols for piece in pieces for part in without_words(piece) if (symbols := _symbols(part))}


def _symbols(text: str) -> Counter[str]:
    """The numerals, letters and brackets of what it comes to, in no order."""
    result = SHORT_FRACTION.sub(r"frac{\1}{\2}", " ".join(without_words(text.rpartition("=")[2])))
    symbols = _SYMBOL.findall(_LAYOUT.sub(" ", _THOUSANDS.sub("", result)))
    return Counter(symbol.rstrip("0").rstrip(".") if "." in symbol else symbol for symbol in symbols)


def _distance(one: Counter[str], other: Counter[str]) -> int:
    return (one - other).total() + (other - one).total()
