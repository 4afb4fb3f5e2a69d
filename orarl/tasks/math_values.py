"""Whether two answers are the same. math-verify compares expressions; here words are first told from values."""

import math
import re
import unicodedata
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from orarl.tasks.math_digits import NUMERAL, is_left_unsolved, is_worked_out

_UNITS = (
    *(
        "seconds?|secs?|秒",
        "minutes?|mins?|分钟",
        "hours?|hrs?|小时",
        "days?|天",
        "weeks?|周",
        "months?|个月",
        "years?|年",
    ),
    *("mm|millimet..s?|毫米", "cm|centimet..s?|厘米", "km|kilomet..s?|千米|公里", "met(er|re)s?|米"),
    *("inch(es)?", "foot|feet|ft", "yards?", "miles?", "kg|kilograms?|千克|公斤", "grams?|克", "ounces?|oz"),
    *("ml|millilit..s?|毫升", "lit(er|re)s?|升", "dollars?|美元", "cents?"),
)
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "万": 4, "亿": 8}
_DOZENS = re.compile(r"(?<![\d.,/])(\d{1,9}(?:\.\d{1,9}|/[1-9])?)\s{0,9}dozens?(?![a-z])")
# Words with which a sentence no longer states the value in it.
_HEDGES = re.compile(
    r"\b(?:not|no|\w+n't|than|least|most|negative|minus|half|twice|squared|cubed|root)\b|[不非负]|[大小]于|至[少多]"
)
_FUNCTIONS = "sin|cos|tan|cot|sec|csc|log|exp|sqrt|arcsin|arccos|arctan|mod|max|min|gcd|lcm|abs|inf"
_LATIN = r"[A-Za-z][a-z']{2,}|is|or|of|to|so|be|in|at|as|it|no|we|he|mm|cm|km|kg|ml|ft|oz"
_WORD = (
    rf"(?<![\w\\^{{+*/-])(?<![+*/] )(?!(?:{_FUNCTIONS})\b\s?[(\d\\a-z])"
    rf"(?:{_LATIN})(?:\^\{{?[23]\}}?|(?![\w^(]| ?[+*/]| - ))"
    r"|[^\W\d_a-zA-Z\u0370-\u03ff]+"
)
_TEXT = re.compile(r"\\(?:text|mbox|textbf|mathrm)\s?\{([^{}]{0,200})\}(?:\^\{?[23]\}?)?")
# Not 2e-1, which is how people write one less than twice Euler's number.
_SCIENTIFIC = re.compile(r"(?![2-9]e[+-][12]$)-?\d{1,30}(?:\.\d{0,30})?[eE][+-]?\d{1,3}")
_PYTHON_POWER = re.compile(r"(?<=[\w)}]) ?\*\* ?(?:(-?\d+(?:\.\d+)?|[a-z]\b)|\(([^()]{1,99})\))")
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")


class Reading(NamedTuple):
    """An answer's values in order, and what its words say of them."""

    values: tuple[str, ...]
    units: tuple[int, ...] = ()
    hedges: tuple[str, ...] = ()


def written(value: str | float) -> str:
    """A label as a reply would have it. A number has no `e`."""
    if isinstance(value, str | bool):
        return str(value).strip()
    number = Decimal(repr(value))
    if isinstance(value, int) or not number.is_finite() or abs(number.adjusted()) < 16:
        return format(number, "f")
    return f"{number.scaleb(-number.adjusted()).normalize():f} \\times 10^{{{number.adjusted()}}}"


def are_equal(label: str, answer: str) -> bool:
    true, given = _read(label), _read(answer)
    if true.hedges != given.hedges or (true.units and given.units and true.units != given.units):
        return False
    return len(true.values) == len(given.values) and all(map(_are_equal, true.values, given.values))


def _are_equal(true: str, given: str) -> bool:
    """25% is also 25 and 0.25, as labels differ in which they give."""
    bare = [re.sub(r"\s{0,9}\\?%$", "", value) for value in (true, given)]
    pairs = [bare]
    if (bare[0] != true) != (bare[1] != given):
        pairs.append(
            [
                part if part == whole else f"({part}) \\times 10^{{-2}}"
                for part, whole in zip(bare, (true, given), strict=True)
            ]
        )
    return any(agree(expression(one), expression(other)) for one, other in pairs)


def is_found(label: str, text: str) -> bool:
    """Whether math-verify finds the label in a text that marks no answer."""
    true = _read(label)
    value = true.values[0].rstrip("\\% ")
    return len(true.values) == 1 and not true.hedges and agree(expression(value), unmarked_answer(text))


@lru_cache(maxsize=1)
def unmarked_answer(text: str) -> list[Any]:
    """Its value and how it is written, or nothing."""
    from math_verify import parse

    return list(parse(text))


@lru_cache(maxsize=4096)
def expression(value: str) -> Any:
    """Its value and how it is written, as math-verify reads it."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    if _SCIENTIFIC.fullmatch(value := _in_latex(value)):
        sign, digits, power = Decimal(value).as_tuple()
        value = f"{'-' * sign}{''.join(map(str, digits))} \\times 10^{{{power}}}"
    value = re.sub(r"^(-?\d{1,9}) (\d{1,9})/(\d{1,9})$", r"\1\\frac{\2}{\3}", value)  # math-verify reads 2 1/2 as 3/2
    latex = LatexExtractionConfig()
    if re.search(r"[\w)}] ?[+-]", value) and re.search(r"[\d} ][a-z]$", value):  # in 2 + 6s, s is no unit
        latex = LatexExtractionConfig(normalization_config=replace(latex.normalization_config, units=False))
    if len(NUMERAL.findall(value)) > 1:  # or a text that cannot be read would count as its last number
        return parse(f"\\boxed{{{value}}}", [latex], extraction_mode="first_match")
    return parse(f"\\boxed{{{value}}}", [latex, ExprExtractionConfig()])


def agree(true: list[Any], given: list[Any]) -> bool:
    """Where the label is a plain number, a calculation that comes to it is not yet the answer."""
    if not _have_one_value(true, given) or is_left_unsolved(true[0], given[0]):
        return False
    return is_worked_out(given) or not is_worked_out(true)


def _have_one_value(true: list[Any], given: list[Any]) -> bool:
    """math-verify rounds to six places and to 15 digits, so that all small values would be equal."""
    from math_verify import verify
    from sympy import Basic, Float, Pow

    parsed = [found[0] for found in (true, given) if found and isinstance(found[0], Basic)]
    small = [abs(float(atom)) for value in parsed for atom in value.atoms(Float) if 0 < abs(atom) < 1e-2]
    places = max([6, *(3 - math.floor(math.log10(size)) for size in small if size)])
    simple = [
        value
        for value in parsed
        if value.is_number and all(p.exp.is_Integer and abs(p.exp) < 999 for p in value.atoms(Pow))
    ]
    sizes = [size for value in simple if (size := value.evalf(20)).is_Float or size.is_zero]
    if len(sizes) == 2 and (larger := max(map(abs, sizes))) > 0:
        rounded = any(value.has(Float) for value in simple)
        if larger < 1e-2 or (larger > 1e15 and rounded):
            return bool(abs(sizes[0] - sizes[1]) <= (5e-4 if rounded and larger < 1 else 1e-14) * larger)
    return bool(verify(true, given, float_rounding=places))


@lru_cache(maxsize=4096)
def _read(answer: str) -> Reading:
    whole = _in_latex(answer).strip().rstrip(".")
    text = _TEXT.sub(lambda found: f" {found[1]} " if re.search(_WORD, found[1]) else found[0], whole)
    text = _DOZENS.sub(lambda found: f" {12 * Fraction(found[1])} ", text)
    for word, power in _POWERS.items():
        text = re.sub(rf"(?<=[\d}}])\s{{0,9}}{word}s?(?![a-z])", rf" \\times 10^{{{power}}} ", text)
    pieces = re.split(f"({_WORD})", re.sub(r"(?<=\d)\s{0,9}percent\b", r"\\%", text))
    words, parts = [word.lower() for word in pieces[1::2]], [_bare(part) for part in pieces[::2]]
    listed = bool(words) and set(words) <= {"and", "or", "和", "或", "与"}
    values = [part for part in parts if part and (listed or re.search(r"[\d\\]", part))]
    if not values or "\\begin" in whole or any(value.count("{") != value.count("}") for value in values):
        return Reading((whole,))
    units = (n for word in words for n, names in enumerate(_UNITS) if re.fullmatch(names, word))
    hedges = tuple(_HEDGES.findall(" ".join(words)))
    return Reading((", ".join(values),) if listed else tuple(values), tuple(units), hedges)


def without_words(text: str) -> list[str]:
    """What stands between its words."""
    return [_bare(part) for part in re.split(_WORD, _in_latex(text))]


def _bare(part: str) -> str:
    """Without the marks that open and close maths, or the punctuation of its sentence."""
    part = (
        re.sub(r"\\?\$|\\[][()]|\\[,; ](?!\d)|\\q?quad", " ", part).strip(" \t\n,;:~").rstrip(". ").removeprefix(". ")
    )
    extra = part.count("(") + part.count("[") - part.count(")") - part.count("]")
    return (part.rstrip("( ") if extra > 0 else part.lstrip(") ") if extra < 0 else part).strip()


def _in_latex(text: str) -> str:
    text = _PYTHON_POWER.sub(lambda power: f"^{{{power[1] or power[2]}}}", text)
    text = re.sub(r"(?<![\\a-z])sqrt\(([^()]{1,99})\)", r"\\sqrt{\1}", text)
    if text.isascii():
        return text
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: f"^{{{power[0].translate(_RAISED)}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda f: "\\frac{" + unicodedata.normalize("NFKC", f[0]).replace("⁄", "}{") + "}", text)
    text = re.sub(r"√(\d+|\([^()]{0,99}\))", r"\\sqrt{\1}", text)
    return text.replace("×", " \\times ").replace("、", ",").replace("π", "\\pi ")
