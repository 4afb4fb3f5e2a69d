"""Read a text that states one number, perhaps among words. A calculation is not a number."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

# Words with which a text no longer states just the number in it: those before the number, and those right after it.
HEDGES = re.compile(
    r"\b(?:not|no|\w+n't|or|maybe|than|least|most|between|over|under|negative|minus|plus|times|half|twice|root"
    r"|pi|sqrt|sin|cos|tan|log|ln|exp)\b|[不非负或]|[大小]于|至[少多]",
    re.I,
)
_MODIFIERS = re.compile(
    r"\b(?:or|maybe|plus|minus|half|halves|thirds?|quarters?|tenths?|hundredths?|squared|cubed|root|factorial|pi|sqrt"
    r"|sin|cos|tan|log|mod|base|north|south|east|west|[ap]\.?m|bce?)\b|[或半]|以[上下]",
    re.I,
)
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"百": 100, "千": 10**3, "万": 10**4, "亿": 10**8}
_SCALE = rf"(?:{'|'.join(_SCALES)})(?![a-rt-z米克瓦])"
_NUMBER = re.compile(
    rf"""
    (?P<sign>[-+]?)\ ?
    (?: (?:(?P<whole>\d{{1,30}})\ )?(?P<top>-?\d{{1,99}})\ ?/\ ?(?P<bottom>\d{{1,99}})
      | 10\^\{{?(?P<power>[-+]?\d{{1,3}})\}}?
      | (?![2-9]e[+-][12]$)  # 2e-1 is how people write one less than twice Euler's number
        (?P<decimal>(?:[1-9]\d{{0,2}}(?:[, ]\d{{3}}){{1,99}}|\d{{1,400}})(?:\.\d{{1,400}})?|\.\d{{1,400}})
        (?:(?:[eE]|\ ?(?:\\times|\\cdot|\*)\ ?10\^\{{?)(?P<exponent>[-+]?\d{{1,3}})\}}?)?
    )
    (?P<scales>(?:\ ?{_SCALE}s?){{0,3}})
    (?P<percent>\ ?(?:%|percent\b))?
    """,
    re.X,
)
_INTEGER_FRACTION = re.compile(r"(?<=\d) ?(?=\\frac)|\\frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))")
_LETTER = r"[^\W\d_\u0370-\u03ff]"  # Greek letters are variables
_WORDS = re.compile(rf"(?:{_LETTER}|[ ',.:;!?]|(?<={_LETTER})[-/](?={_LETTER}))*")
# After a number, one or two letters are variables, unless they are set as text or are among these.
_SHORT_WORDS = r"(?:[cmk]m|[km]g|m[lL]|ft|oz|lb|hr|in|of|on|at|to|by|is|a \w+)\b"
_FIRST_WORD = re.compile(rf" ?(?:\\text|[,.;]|{_SHORT_WORDS}|(?![a-zA-Z]){_LETTER}|/{_LETTER}{{3}})| {_LETTER}{{3}}")
_TRAILING_UNIT = re.compile(r"(?: square| cubic)?(?:\\text\{\w+\}| [a-z]{4,}| [cmk]m)(?: ?\^\{?[23]\}?)?$")


class Number(NamedTuple):
    """A number as a text states it."""

    value: Fraction
    spelled: str  # its part of the text
    is_percent: bool
    is_reduced: bool  # False for 6/36 and 221/17, which are divisions still to be done
    rounding: Fraction  # how far off a decimal of many places may be
    before: str
    unit: tuple[str, ...]  # the words after it, in the singular


def read_number(text: str) -> Number | None:
    """Return the one number that `text` states, or None. `text` is as `math_values.normalised` gives it."""
    text = _INTEGER_FRACTION.sub(_with_slash, text)
    start = re.search(r"(?:[-+] ?)?\.?\d", text)
    found = start and _NUMBER.match(text, start.start())
    if not found or found["bottom"] and not int(found["bottom"]):
        return None
    before, after = text[: found.start()], text[found.end() :]
    words = re.sub(r"\\text\{(\w+)\}|\^\{?([23])\}?", lambda match: f" {match[1]} " if match[1] else " power ", after)
    if not _WORDS.fullmatch(f"{before} per{words}"):
        return None
    if HEDGES.search(" ".join(before.split()[-3:])) or _MODIFIERS.search(" ".join(words.split()[:3])):
        return None
    follows_variable = re.search(r"[a-zA-Z]$|\b[b-zB-Z] $", before) or (before and found[0][:2] in ("+ ", "- "))
    if follows_variable or (after and not _FIRST_WORD.match(after)):
        return None
    value, is_reduced, rounding = _value(found)
    scale = math.prod(_SCALES[word] for word in re.findall(_SCALE, found["scales"]))
    unit = _unit(after)
    sign = -1 if found["sign"] == "-" else 1
    return Number(sign * value * scale, found[0], bool(found["percent"]), is_reduced, rounding, before.strip(), unit)


def split_unit(text: str) -> tuple[str, tuple[str, ...]]:
    """Split an expression in LaTeX from the unit after it, if it has one."""
    found = _TRAILING_UNIT.search(text)
    if found is None or "\\" not in text[: found.start()] or _MODIFIERS.search(found[0]) or re.search(_SCALE, found[0]):
        return text, ()
    return text[: found.start()].strip(), _unit(found[0])


def _unit(words: str) -> tuple[str, ...]:
    return tuple(word.removesuffix("s") or word for word in re.findall(r"\w+", words.replace("\\text", " ").casefold()))


def _with_slash(match: re.Match[str]) -> str:
    return f"{match[1] or match[2]}/{match[3] or match[4]}" if match[0].strip() else " "


def _value(found: re.Match[str]) -> tuple[Fraction, bool, Fraction]:
    """Return the size of a number, whether it is reduced, and its rounding."""
    if found["top"]:
        top, bottom = int(found["top"]), int(found["bottom"])
        is_reduced = bottom > 1 and math.gcd(top, bottom) == 1 and (not found["whole"] or 0 < top < bottom)
        return int(found["whole"] or 0) + Fraction(top, bottom), is_reduced, Fraction(0)
    if found["power"]:
        return Fraction(10) ** int(found["power"]), True, Fraction(0)
    digits = re.sub("[, ]", "", found["decimal"])
    value = Fraction(digits)
    if found["exponent"]:
        return value * Fraction(10) ** int(found["exponent"]), value < 10, Fraction(0)
    places = len(digits.partition(".")[2])
    if places < 6 or value * 10**places < 1000:
        return value, True, Fraction(0)
    return value, True, max(Fraction(1, 2 * 10**places), value / 10**15)  # a float has no more digits than that


def are_equal_numbers(true: Number, given: Number) -> bool:
    """Compare values and units. 25% is also 25 and 0.25, as labels differ in which they give."""
    if not given.is_reduced or not units_agree(true.unit, given.unit):
        return False
    factors = [Fraction(1)]
    if true.is_percent != given.is_percent:
        factors.append(Fraction(1, 100) if given.is_percent else Fraction(100))
    return any(abs(given.value * k - true.value) <= max(true.rounding, given.rounding * k) for k in factors)


def units_agree(true: tuple[str, ...], given: tuple[str, ...]) -> bool:
    """An answer may add a unit, or leave out one that is a single word, such as "cm" or "square feet"."""
    if not true or true == given:
        return True
    return not given and len([word for word in true if word not in ("square", "cubic", "2", "3")]) == 1
