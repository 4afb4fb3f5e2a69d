"""Read a text that states one number, perhaps among words, and compare two of those. A calculation is not a number."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

# A decimal may be a rounded one if it has this many places, and this many significant digits.
MIN_ROUNDED_PLACES = 6
MIN_ROUNDED_DIGITS = 4
FLOAT_DIGITS = 15
CONTEXT_WORDS = 3  # This many words on either side of a number can change its meaning.

# With one of these words before it, a text no longer states just its number: "not 3", "less than 3", "twice 3".
WORD_BEFORE_CHANGES_NUMBER = re.compile(
    r"\b(?:not|no|\w+n't|or|maybe|than|least|most|between|over|under|negative|minus|plus|times|half|twice|root"
    r"|pi|sqrt|sin|cos|tan|log|ln|exp)\b|[不非负或]|[大小]于|至[少多]",
    re.IGNORECASE,
)
# The same for the words after it: "3 or so", "3 squared", "3 pm".
_WORD_AFTER_CHANGES_NUMBER = re.compile(
    r"\b(?:or|maybe|plus|minus|half|halves|thirds?|quarters?|tenths?|hundredths?|squared|cubed|root|factorial|pi|sqrt"
    r"|sin|cos|tan|log|mod|base|north|south|east|west|[ap]\.?m|bce?)\b|[或半]|以[上下]",
    re.IGNORECASE,
)
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
    "百": 100,
    "千": 10**3,
    "万": 10**4,
    "亿": 10**8,
}
# A scale may be in the plural, but it must not start another word, as in "hundredth" or 千米 (kilometre).
_SCALE = rf"(?:{'|'.join(_SCALES)})(?![a-rt-z米克瓦])"
_NUMBER = re.compile(
    rf"""
    (?P<sign>[-+]?)\ ?
    (?: # A fraction, as in 3/4 or 2 1/2.
        (?:(?P<whole>\d{{1,30}})\ )? (?P<numerator>-?\d{{1,99}}) \ ?/\ ? (?P<denominator>\d{{1,99}})
      | # A power of ten.
        10\^\{{?(?P<power>[-+]?\d{{1,3}})\}}?
      | # A decimal, as in 1,200.5 or 4.5e33. But 2e-1 is how people write one less than twice Euler's number.
        (?![2-9]e[+-][12]$)
        (?P<decimal>(?:[1-9]\d{{0,2}}(?:[, ]\d{{3}}){{1,99}}|\d{{1,400}})(?:\.\d{{1,400}})?|\.\d{{1,400}})
        (?:(?:[eE]|\ ?(?:\\times|\\cdot|\*)\ ?10\^\{{?)(?P<exponent>[-+]?\d{{1,3}})\}}?)?
    )
    (?P<scales>(?:\ ?{_SCALE}s?){{0,3}})
    (?P<percent>\ ?(?:%|percent\b))?
    """,
    re.VERBOSE,
)
_START_OF_NUMBER = re.compile(r"(?:[-+] ?)?\.?\d")
_DIGIT_BEFORE_FRACTION = re.compile(r"(?<=\d) ?(?=\\frac)")
_INTEGER_FRACTION = re.compile(r"\\frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))")  # \frac{3}{4} or \frac34
_LETTER = r"[^\W\d_\u0370-\u03ff]"  # Greek letters are variables.
# Letters and punctuation, with no digit and no operator. A hyphen or a slash may join letters, as in "km/h".
_PROSE = re.compile(rf"(?:{_LETTER}|[ ',.:;!?]|(?<={_LETTER})[-/](?={_LETTER}))*")
# After a number, one or two letters are variables, as in "5t", unless they are set as text or are among these.
_SHORT_WORD = r"(?:[cmk]m|[km]g|m[lL]|ft|oz|lb|hr|in|of|on|at|to|by|is|a \w+)\b"
_START_OF_PROSE = re.compile(rf" ?(?:\\text|[,.;]|{_SHORT_WORD}|(?![a-zA-Z]){_LETTER}|/{_LETTER}{{3}})| {_LETTER}{{3}}")
_ENDS_IN_VARIABLE = re.compile(r"[a-zA-Z]$|\b[b-zB-Z] $")
_TRAILING_UNIT = re.compile(r"(?: square| cubic)?(?:\\text\{\w+\}| [a-z]{4,}| [cmk]m)(?: ?\^\{?[23]\}?)?$")
_DIMENSION_WORDS = ("square", "cubic", "2", "3")

Unit = tuple[str, ...]  # the words after a number, in lower case and in the singular


class Number(NamedTuple):
    """A number as a text states it."""

    value: Fraction
    spelling: str  # its part of the text
    is_percent: bool
    is_reduced: bool  # This is false for 6/36 and 221/17, which are divisions still to be done.
    tolerance: Fraction  # how far off it may be, if it is a rounded decimal
    words_before: str
    unit: Unit


class _Magnitude(NamedTuple):
    """What the digits of a number say, without its sign and its scale."""

    value: Fraction
    is_reduced: bool = True
    tolerance: Fraction = Fraction(0)


def read_number(text: str) -> Number | None:
    """Return the one number that a normalised text states, or None.

    "She has 1.5 thousand apples" states 1500. "1000 + 500", "not 1500" and "1500t" state no number.
    """
    text = _DIGIT_BEFORE_FRACTION.sub(" ", text)
    text = _INTEGER_FRACTION.sub(r"\1\2/\3\4", text)
    start = _START_OF_NUMBER.search(text)
    if start is None:
        return None
    match = _NUMBER.match(text, start.start())
    if match is None or (match["denominator"] and int(match["denominator"]) == 0):
        return None
    before = text[: match.start()]
    after = text[match.end() :]
    if not _stands_alone(match[0], before, after):
        return None

    magnitude = _read_magnitude(match)
    sign = -1 if match["sign"] == "-" else 1
    scale = math.prod(_SCALES[word] for word in re.findall(_SCALE, match["scales"]))
    return Number(
        value=sign * magnitude.value * scale,
        spelling=match[0],
        is_percent=bool(match["percent"]),
        is_reduced=magnitude.is_reduced,
        tolerance=magnitude.tolerance,
        words_before=before.strip(),
        unit=_read_unit(after),
    )


def are_equal_numbers(label: Number, answer: Number) -> bool:
    """Compare values and units. 25% equals both 25 and 0.25, as data sets differ in which they give."""
    if not answer.is_reduced or not units_agree(label.unit, answer.unit):
        return False
    factors = [Fraction(1)]
    if answer.is_percent and not label.is_percent:
        factors.append(Fraction(1, 100))
    elif label.is_percent and not answer.is_percent:
        factors.append(Fraction(100))
    for factor in factors:
        if abs(answer.value * factor - label.value) <= max(label.tolerance, answer.tolerance * factor):
            return True
    return False


def units_agree(label_unit: Unit, answer_unit: Unit) -> bool:
    """Compare units. An answer may add a unit, or leave out a unit of one word, such as "cm" or "square feet"."""
    if not label_unit or label_unit == answer_unit:
        return True
    main_words = [word for word in label_unit if word not in _DIMENSION_WORDS]
    return not answer_unit and len(main_words) == 1


def split_unit(text: str) -> tuple[str, Unit]:
    """Split an expression in LaTeX from the unit after it, if it has one."""
    match = _TRAILING_UNIT.search(text)
    if match is None:
        return text, ()
    expression = text[: match.start()]
    unit = match[0]
    if "\\" not in expression or _WORD_AFTER_CHANGES_NUMBER.search(unit) or re.search(_SCALE, unit):
        return text, ()
    return expression.strip(), _read_unit(unit)


def _stands_alone(spelling: str, before: str, after: str) -> bool:
    """Return whether the text around a number is only words that leave its meaning as it is."""
    # A unit may be set as text, and may be squared or cubed.
    words_after = re.sub(r"\\text\{(\w+)\}", r" \1 ", after)
    words_after = re.sub(r"\^\{?[23]\}?", " power ", words_after)
    # A word takes the number's place, so that the slash of "5/hour" stands between letters.
    if not _PROSE.fullmatch(f"{before} per{words_after}"):
        return False
    if WORD_BEFORE_CHANGES_NUMBER.search(" ".join(before.split()[-CONTEXT_WORDS:])):
        return False
    if _WORD_AFTER_CHANGES_NUMBER.search(" ".join(words_after.split()[:CONTEXT_WORDS])):
        return False
    is_last_term = bool(before) and spelling.startswith(("+ ", "- "))  # as in "abc + 1"
    if is_last_term or _ENDS_IN_VARIABLE.search(before):
        return False
    return not after or _START_OF_PROSE.match(after) is not None


def _read_magnitude(match: re.Match[str]) -> _Magnitude:
    if match["numerator"]:
        numerator = int(match["numerator"])
        denominator = int(match["denominator"])
        is_reduced = denominator > 1 and math.gcd(numerator, denominator) == 1
        if match["whole"] and not 0 < numerator < denominator:
            is_reduced = False
        return _Magnitude(int(match["whole"] or 0) + Fraction(numerator, denominator), is_reduced)
    if match["power"]:
        return _Magnitude(Fraction(10) ** int(match["power"]))

    digits = re.sub("[, ]", "", match["decimal"])
    value = Fraction(digits)
    if match["exponent"]:
        return _Magnitude(value * Fraction(10) ** int(match["exponent"]), is_reduced=value < 10)
    places = len(digits.partition(".")[2])
    significant_digits = len(str(int(digits.replace(".", ""))))
    if places < MIN_ROUNDED_PLACES or significant_digits < MIN_ROUNDED_DIGITS:
        return _Magnitude(value)
    half_of_last_place = Fraction(1, 2 * 10**places)
    float_error = value / 10**FLOAT_DIGITS  # A label such as 0.30000000000000004 was a float.
    return _Magnitude(value, tolerance=max(half_of_last_place, float_error))


def _read_unit(text: str) -> Unit:
    words = re.findall(r"\w+", text.replace("\\text", " ").casefold())
    return tuple(word.removesuffix("s") or word for word in words)
