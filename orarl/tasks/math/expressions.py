"""Compare two expressions with math-verify, and refuse an answer that only has the right value.

math-verify evaluates and simplifies, so by itself it takes `(x + 1)^2` as the answer to "Expand (x + 1)^2".
"""

import re
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

MAX_QUESTION_EXPRESSIONS = 16  # that are compared with the label, as each comparison may be slow
EVALUATED_DIGITS = 60
EQUAL_DIGITS = 50
FLOAT_PLACES = 15

_FUNCTION_NAME = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi"
# A word that is neither a command nor a function, or any text that is neither ASCII nor Greek.
_PROSE = (
    rf"(?<![\\a-zA-Z])(?!(?:{_FUNCTION_NAME})\b)(?:[a-zA-Z]{{3,}}|is|of|or|to|as|in|if|by)\b"
    r"|[^\x00-\x7f\u0370-\u03ff]+"
)
_END_OF_EXPRESSION = re.compile(rf"{_PROSE}|[=?:]|[.,] ")
# Three letters beside an operator are a product, as in "abc + 1", and not a word.
_PRODUCT_OF_LETTERS = re.compile(r"[-+*/^] ?[a-z]{3}\b|\b[a-z]{3} ?[-+*/^]")
_TIME_OR_BASE_OR_DIGIT_GROUPS = re.compile(r":|\d\}?_|(?<![_^])\d \d")  # 3:30, 101_2, 12 34
_DATE_OR_CODE = re.compile(r"\d[\d .-]*|\d+/\d+/\d+|[A-Z]+-?\d+")  # 2024-03-05, 5/3/2024, AB-12
# Commands that have a spelling without a command too, and so tell no two expressions apart.
_OPERATOR_COMMAND = re.compile(r"\\(?:frac|cdot|times|div|text|[lg]eq?)(?![a-z])")
_TOKEN = re.compile(rf"\d+(?:\.\d+)?|\.\d+|\\[a-zA-Z]+|{_FUNCTION_NAME}|[^\s(){{}}/*%]")
_FUNCTION_SIGNS = "!|"  # the factorial and the absolute value
_SUM_OR_DIFFERENCE = re.compile(r"[\w)}] ?[+-]|[+-] ?\(?-")
# The first numeral must not be an exponent, or under a root.
_PRODUCT_OF_NUMERALS = re.compile(r"(?<![\^t])(?<!t )\d ?(?:\\cdot|\\times|\\div|\*) ?\d")
# A long exponent, a tower of powers, or a factorial.
_HUGE_VALUE = re.compile(r"\^\{?(?:\d{3}|[^{}]*\^)|!")


def is_expression(label: str) -> bool:
    """Return whether a label is plainly mathematics, and not a word, a code, a time, a date or a number in a base."""
    if "\\text" in label or not re.search(r"[\d\\+*/^<>=-]", label):
        return False
    if _TIME_OR_BASE_OR_DIGIT_GROUPS.search(label) or _DATE_OR_CODE.fullmatch(label):
        return False
    rest = re.sub(r"\\(?:begin|end)\{\w+\}", "", label)
    rest = _PRODUCT_OF_LETTERS.sub("", rest)
    return not re.search(_PROSE, rest)


def are_equal_expressions(label: str, answer: str, question: str) -> bool:
    r"""Return whether the answer has the label's value, and is as finished as the label.

    Take the label `2\sqrt{2}`. The answer `\sqrt{2} \cdot 2` is right, since it has the same symbols. Another form must
    bring no new function or variable, and be no longer than the label or be its simplest form. So `\sqrt{8}` is right,
    and `\sqrt{2^2 + 2^2}` is not. But if the question holds the label's value, as "Simplify \sqrt{8}" does, then it
    asks for a form, and only the label's symbols will do.
    """
    label_symbols = _count_symbols(label)
    answer_symbols = _count_symbols(answer)
    label_names = _names(label_symbols)
    if not _names(answer_symbols) <= label_names or is_copied(answer, label, question):
        return False
    if not _have_same_value(label, answer):
        return False
    if answer_symbols == label_symbols:
        return True
    is_longer = answer_symbols.total() > label_symbols.total()
    if is_longer and answer_symbols != _count_symbols(_simplify(label)):
        return False

    pieces = {piece.strip(" ,.") for piece in _END_OF_EXPRESSION.split(question)}
    candidates = [piece for piece in pieces if re.search(r"\w", piece) and _names(_count_symbols(piece)) <= label_names]
    if len(candidates) > MAX_QUESTION_EXPRESSIONS:
        return False
    return not any(_have_same_value(label, candidate) for candidate in candidates)


def is_copied(answer: str, label: str, question: str) -> bool:
    """Return whether an answer that is spelled otherwise than the label stands in the question."""
    answer_tokens = _join_tokens(answer)
    return answer_tokens != _join_tokens(label) and answer_tokens in _join_tokens(question)


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> Any:
    """Return the SymPy value of an expression, or None. Letters at its end are variables, and never a unit."""
    from math_verify import LatexExtractionConfig, parse

    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    config = LatexExtractionConfig(normalization_config=normalization)
    values = parse(f"\\boxed{{{text}}}", [config], fallback_mode="no_fallback", extraction_mode="first_match")
    return values[0] if values else None


def _tokens(text: str) -> list[str]:
    r"""Split a text into numerals, letters, commands and signs, whichever way it writes fractions and products.

    Both `\frac{1}{2} \cdot x` and `1/2*x` give ["1", "2", "x"].
    """
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)  # 1,000
    text = re.sub(r"\\frac ?(\d) ?(\d)", r" \1 \2 ", text)  # \frac12
    text = _OPERATOR_COMMAND.sub(" ", text)
    tokens = []
    for token in _TOKEN.findall(text):
        if "." in token and token[-1] in "0123456789":
            token = format(Decimal(token), "f").rstrip("0").rstrip(".")  # .50 becomes 0.5
        tokens.append(token.removeprefix("\\") or token)
    return tokens


def _join_tokens(text: str) -> str:
    """Return a text's tokens between spaces, so that `in` finds only whole tokens."""
    return f" {' '.join(_tokens(text))} "


def _count_symbols(text: str) -> Counter[str]:
    """Count what makes an expression long: its numerals other than 1, its names, and the operations still to do."""
    symbols: Counter[str] = Counter()
    for token in _tokens(text):
        if token != "1" and (token[0].isalnum() or token in _FUNCTION_SIGNS):
            symbols[token] += 1
    symbols["+"] = len(_SUM_OR_DIFFERENCE.findall(text))
    symbols["*"] = len(_PRODUCT_OF_NUMERALS.findall(text))
    return symbols


def _names(symbols: Counter[str]) -> set[str]:
    """Return the functions, constants and variables among an expression's symbols."""
    return {symbol for symbol in symbols if symbol[0].isalpha() or symbol in _FUNCTION_SIGNS}


def _simplify(label: str) -> str:
    """Write the label with its arithmetic done, so that the root of 8 becomes twice that of 2."""
    from sympy import Expr, latex

    value = parse_expression(label)
    if not isinstance(value, Expr) or _HUGE_VALUE.search(label):
        return label
    return re.sub(r"\\left|\\right", "", latex(value.doit()))


def _have_same_value(label: str, answer: str) -> bool:
    from math_verify import verify
    from sympy import Expr

    expected = parse_expression(label)
    actual = parse_expression(answer)
    if expected is None or actual is None:
        return False
    # Numbers are compared here, because math-verify rounds to a fixed place, so that all tiny values would be equal.
    if all(isinstance(value, Expr) and value.is_number for value in (expected, actual)):
        if _has_tower_of_powers(expected) or _has_tower_of_powers(actual):
            return bool(expected == actual)  # It may take for ever to evaluate.
        expected_number = expected.evalf(EVALUATED_DIGITS)
        actual_number = actual.evalf(EVALUATED_DIGITS)
        if expected_number.is_finite and actual_number.is_finite:
            return bool(abs(expected_number - actual_number) <= abs(expected_number) / 10**EQUAL_DIGITS)
    return bool(verify(expected, actual, float_rounding=FLOAT_PLACES))


def _has_tower_of_powers(value: Any) -> bool:
    """Return whether an exponent holds another power. SymPy writes a division as the power -1, which is none."""
    from sympy import Pow

    inner_powers = set()
    for power in value.atoms(Pow):
        inner_powers |= power.exp.atoms(Pow)
    return any(power.exp != -1 for power in inner_powers)
