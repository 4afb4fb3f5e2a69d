"""Tell a result from a calculation that is still to be done.

math-verify evaluates both, so a model could earn the full reward for "What is 97 + 45?" by replying `97 + 45`.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

NUMERAL = re.compile(r"\d+(?:\.\d+)?|\.\d+")
_SEPARATOR = re.compile(r"(?<=\d)(?:[, ]|\{,\}|,?\\[,;! ])\s?(?=\d)")
SHORT_FRACTION = re.compile(r"frac\s?(\d)\s?(\d)")  # \frac12
_POWER_OF_TEN = re.compile(r"(?<![\d.])10\s?(?:\^|\*\*)\s?[{(]?([-+]?\d{1,3})(?!\d)")


def is_worked_out(found: list[Any]) -> bool:
    """Whether the text states each number that it comes to. `found` is math-verify's value and text."""
    text = SHORT_FRACTION.sub(r"\1/\2", str(found[-1]))
    readings = {text, _SEPARATOR.sub("", text), text.replace(",", ".")}
    scale = Fraction(10) ** sum(map(int, _POWER_OF_TEN.findall(text)))
    stated = {number * factor for own in readings for factor in (1, scale) for number in _stated(own)}
    return all(_is_arithmetic(value) and _is_among(value, stated) for value in _numbers(found[0]))


def is_left_unsolved(true: Any, given: Any) -> bool:
    """math-verify solves and simplifies too, so that `2x + 1 = 7` would pass for `x = 3`, and `x / x` for 1."""
    from sympy import Expr, Rel

    if isinstance(true, Expr) and isinstance(given, Expr):
        return bool(given.free_symbols) and not true.free_symbols

    def is_solved(relation: Any) -> bool:
        return any(side.is_Symbol for side in relation.args) and any(side.is_number for side in relation.args)

    return isinstance(true, Rel) and isinstance(given, Rel) and is_solved(true) and not is_solved(given)


def _is_among(value: Any, numbers: set[Fraction]) -> bool:
    from sympy import Rational, UnevaluatedExpr

    percent = UnevaluatedExpr(Rational(1, 100))  # whose sign math-verify may leave out of the text
    size = abs(value.xreplace({percent: Rational(1)}).doit().evalf())
    return bool(size.is_finite) and any(abs(size - number) <= 1e-12 * size for number in numbers)


def _numbers(parsed: Any) -> Iterator[Any]:
    """Of an answer: itself, an equation's right side, or the members of a set, a tuple or a matrix."""
    from sympy import Basic, Equality, Expr, MatrixBase, oo

    if isinstance(parsed, MatrixBase):
        members = list(parsed)
    elif isinstance(parsed, Expr):
        members = []
        if parsed.is_number and not parsed.has(oo, -oo):
            yield parsed
    else:
        members = [parsed.rhs] if isinstance(parsed, Equality) else [*parsed.args] if isinstance(parsed, Basic) else []
    for member in members:
        yield from _numbers(member)


def _is_arithmetic(value: Any) -> bool:
    """Sums, roots, functions and towers of powers are calculations in any case. Some take for ever to evaluate."""
    from sympy import Mul, UnevaluatedExpr

    if value.is_Pow:
        small = value.exp == -1 or (value.exp.is_Integer and abs(value.exp) < 1000 and value.base.is_Number)
        return bool(small) and _is_arithmetic(value.base)
    if isinstance(value, Mul | UnevaluatedExpr):
        return all(map(_is_arithmetic, value.args))
    return bool(value.is_Rational or value.is_Float)


def _stated(text: str) -> Iterator[Fraction]:
    """Each numeral, and what neighbours may be: a fraction that is no whole number, or a mixed number."""
    numerals = [Fraction(Decimal(numeral)) for numeral in NUMERAL.findall(_POWER_OF_TEN.sub("1", text))]
    yield from numerals
    for before, top, bottom in zip([Fraction(0), *numerals], numerals, numerals[1:], strict=False):
        if bottom and top % bottom:
            yield from (top / bottom, before + top / bottom)
