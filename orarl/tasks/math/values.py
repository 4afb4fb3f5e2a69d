"""Decide whether an answer is the label. The label says how: as a number, as a list, as an expression or as text."""

import re
import unicodedata
from decimal import Decimal

from orarl.tasks.math.expressions import are_equal_expressions, is_copied, is_expression
from orarl.tasks.math.numbers import WORD_BEFORE_CHANGES_NUMBER, are_equal_numbers, read_number, split_unit, units_agree

MAX_ANSWER_CHARACTERS = 2_000  # A longer answer is wrong, unless it is the label's very text.
MAX_PLAIN_EXPONENT = 15  # A float beyond this power of ten is written in scientific notation.

_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_FROM_SUPERSCRIPT = str.maketrans(_SUPERSCRIPTS, "0123456789-")
_FRACTION_CHARACTER = "[¼-¾⅐-⅞]"
_TEXT_COMMAND = r"\\(?:text|mbox|textbf|mathrm|mathbf) ?"
# Each pattern with its replacement. They are applied in this order.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # Thousands separators, as in 1{,}000 and 1\,000.
        (r"(?<=\d)(?:\{,\}|,?\\[,;! ]) ?(?=\d{3}(?!\d))", ","),
        # Currency signs, the delimiters of formulas, and spacing.
        (r"\\?[$€£¥]|(?<!\\)\\[][(),;! ]|\\(?:left|right|displaystyle|q?quad)(?![a-z])|~", " "),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\%", "%"),
        (r"\^\{? ?\\circ\}?|°", " degrees "),
        # Python's powers, as in x**2, and roots without a command, as in sqrt(2) and √2.
        (r"(?<=[\w)}]) ?\*\* ?(?:(-?\d+(?:\.\d+)?|[a-z]\b)|\(([^()]{1,99})\))", r"^{\1\2}"),
        (r"(?<![\\a-z])sqrt\(([^()]{1,99})\)|√(\d+|\([^()]{0,99}\))", r"\\sqrt{\1\2}"),
        # One or two letters of text stay marked as text, so that they are not taken for variables: \text{cm}. The word
        # "or", the constants i and e, and all longer text lose their command.
        (_TEXT_COMMAND + r"\{ ?(?!or|[ie] ?\})([a-zA-Z]{1,2}) ?\}", r"\\text{\1}"),
        (_TEXT_COMMAND + r"\{(?!(?![ie]\}|or)[a-zA-Z]{1,2}\})([^{}]{0,200})\}", r" \1 "),
        ("×", r" \\times "),
        ("π", r"\\pi "),
        ("、", ","),
        (r"\s+", " "),
    )
]
# "x = 3" or "f(x) = 2x"
_ASSIGNMENT = re.compile(r"(?P<name>(?:[a-zA-Z]|\\[a-z]+)(?:_\{?\w+\}?)?(?:\([a-z]\))?) ?= ?(?P<value>[^=]+)")
# "The probability is $\frac{1}{2}$."
_FORMULA_AFTER_WORDS = re.compile(
    r"(?P<words>(?:[^\W\d]|[\s',:])*)(?:\$\$?|\\[([])(?P<formula>[^$]+?)(?:\$\$?|\\[])])[.\s]*"
)
# A tuple, an interval or a set.
_BRACKETED = re.compile(r"(?P<opening>\(|\[|\\\{)(?P<inside>.*)(?P<closing>\)|\]|\\\})")
_BRACKET_OR_SEPARATOR = re.compile(r"(?P<opening>[([{])|(?P<closing>[])}])|,? (?:and|or) |[,;和或与]")
_SET_OPENING = "\\{"
_SET_CLOSING = "\\}"


def write_label(value: str | float) -> str:
    """Write a label as a response would have it, which for a number means without an `e`."""
    if isinstance(value, str | bool):
        return str(value).strip()
    number = Decimal(repr(value))
    exponent = number.adjusted()
    if isinstance(value, int) or not number.is_finite() or abs(exponent) <= MAX_PLAIN_EXPONENT:
        return format(number, "f")
    mantissa = number.scaleb(-exponent).normalize()
    return f"{mantissa:f} \\times 10^{{{exponent}}}"


def are_equal(label: str, answer: str, question: str = "") -> bool:
    """Return whether the answer states the label. One that only repeats `question`, or is unfinished, does not."""
    if answer == label:
        return True
    if len(answer) > MAX_ANSWER_CHARACTERS:
        return False
    label = _normalise(label)
    question = _normalise(question)
    if _matches(label, _normalise(answer), question):
        return True
    sentence = _FORMULA_AFTER_WORDS.fullmatch(answer)
    if sentence is None or WORD_BEFORE_CHANGES_NUMBER.search(sentence["words"]):
        return False
    return _matches(label, _normalise(sentence["formula"]), question)


def _normalise(text: str) -> str:
    """Rewrite Unicode's and Python's notation as LaTeX, and remove what only sets type or closes a sentence."""
    if not text.isascii():
        text = re.sub(f"[{_SUPERSCRIPTS}]+", _superscript_to_power, text)
        text = re.sub(_FRACTION_CHARACTER, _spell_out_fraction, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip().rstrip(". ")


def _superscript_to_power(match: re.Match[str]) -> str:
    return "^{" + match[0].translate(_FROM_SUPERSCRIPT) + "}"


def _spell_out_fraction(match: re.Match[str]) -> str:
    return " " + unicodedata.normalize("NFKC", match[0]).replace("\N{FRACTION SLASH}", "/")


def _matches(label: str, answer: str, question: str) -> bool:
    """Compare normalised texts, by the first of these kinds that the label is of."""
    if answer == label:
        return True

    # A number, perhaps with a unit: "3 hours".
    label_number = read_number(label)
    if label_number and not label_number.words_before:
        answer_number = read_number(_final_result(answer, question))
        if answer_number is None or not are_equal_numbers(label_number, answer_number):
            return False
        return not is_copied(answer_number.spelling, label_number.spelling, question)

    # A list: "2, 3".
    label_items = _split_items(label)
    if len(label_items) > 1:
        if answer.startswith(_SET_OPENING) and answer.endswith(_SET_CLOSING):
            answer = answer.removeprefix(_SET_OPENING).removesuffix(_SET_CLOSING)
        ordered = _order_matters(label_items, question)
        return _items_match(label_items, _split_items(answer), question, ordered)

    # An assignment: "x = 3".
    assignment = _ASSIGNMENT.fullmatch(label)
    if assignment:
        return _matches_assignment(assignment, answer, question)

    if "=" not in label:
        answer = _final_result(answer, question)

    # A tuple, an interval or a set: "(1, 2]".
    bracketed = _BRACKETED.fullmatch(label)
    if bracketed and len(_split_items(bracketed["inside"])) > 1:
        return _matches_bracketed(bracketed, answer, question)

    # An expression, perhaps with a unit: "2\pi cm".
    label_expression, label_unit = split_unit(label)
    if is_expression(label_expression):
        answer_expression, answer_unit = split_unit(answer)
        if not units_agree(label_unit, answer_unit):
            return False
        if answer_expression == label_expression:
            return True
        return are_equal_expressions(label_expression, answer_expression, question)

    # Anything else: "BCA", "3:30".
    return _fold_text(answer) == _fold_text(label)


def _matches_assignment(label: re.Match[str], answer: str, question: str) -> bool:
    """Return whether the answer assigns the label's value to the same name, or is that value alone."""
    assignment = _ASSIGNMENT.fullmatch(answer)
    if assignment:
        return assignment["name"] == label["name"] and _matches(label["value"], assignment["value"], question)
    return "=" not in answer and _matches(label["value"], answer, question)


def _matches_bracketed(label: re.Match[str], answer: str, question: str) -> bool:
    """Return whether the answer has the label's brackets and items. A set needs neither its brackets nor its order."""
    label_items = _split_items(label["inside"])
    is_set = label["opening"] == _SET_OPENING
    bracketed = _BRACKETED.fullmatch(answer)
    if bracketed is None:
        return is_set and _items_match(label_items, _split_items(answer), question, ordered=False)
    if bracketed["opening"] != label["opening"] or bracketed["closing"] != label["closing"]:
        return False
    return _items_match(label_items, _split_items(bracketed["inside"]), question, ordered=not is_set)


def _final_result(answer: str, question: str) -> str:
    """Return what a chain of equations comes to, so "20 - 2 = 18" gives "18". Any other answer stays whole."""
    working, _, result = answer.rpartition("=")
    if not working:
        return answer
    is_inequality = re.search(r"[<>!]$|\\not ?$", working)
    if is_inequality or is_copied(answer, result, question):
        return answer
    num_equations = sum("=" in item for item in _split_items(answer))
    return answer if num_equations > 1 else result.strip()


def _split_items(text: str) -> list[str]:
    """Split a list at the separators outside all brackets. A text that closes a bracket too many is one item."""
    items = []
    depth = 0
    start = 0
    for mark in _BRACKET_OR_SEPARATOR.finditer(text):
        if mark["opening"]:
            depth += 1
        elif mark["closing"]:
            depth -= 1
            if depth < 0:
                return [text]
        elif depth == 0:
            items.append(text[start : mark.start()].strip())
            start = mark.end()
    items.append(text[start:].strip())
    return items


def _order_matters(label_items: list[str], question: str) -> bool:
    """Return whether a list gives several variables, or the question holds all its items, as when it asks to sort."""
    assignments = [_ASSIGNMENT.fullmatch(item) for item in label_items]
    names = {assignment["name"] for assignment in assignments if assignment}
    return len(names) > 1 or all(is_copied(item, "", question) for item in label_items)


def _items_match(label_items: list[str], answer_items: list[str], question: str, ordered: bool) -> bool:
    if len(label_items) != len(answer_items):
        return False
    if ordered:
        return all(_matches(label, answer, question) for label, answer in zip(label_items, answer_items, strict=True))
    unused = list(answer_items)
    for label in label_items:
        partner = next((answer for answer in unused if _matches(label, answer, question)), None)
        if partner is None:
            return False
        unused.remove(partner)
    return True


def _fold_text(text: str) -> str:
    """Remove what does not count when a label is compared as text."""
    text = re.sub(r"\\text\{(\w+)\}", r"\1", text).casefold()
    # Spaces that separate no digits, and the braces around a base, as in 101_{2}.
    text = re.sub(r"(?<!\d) | (?!\d)|(?<=_)\{(?=\d+\})|(?<=\d)\}$", "", text)
    # The brackets around a choice's letter.
    return re.sub(r"^\((\w)\)$", r"\1", text)
