"""Compare two expressions with math-verify, and refuse an answer that only has the right value.

math-verify evaluates and simplifies, so by itself it takes `(x + 1)^2` as the answer to "Expand (x + 1)^2".
"""

import re
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

MAX_CANDIDATES = 16  # of a question's expressions, as each comparison may be slow
_FUNCTIONS = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi"
_PROSE = (
    rf"(?<![\\a-zA-Z])(?!(?:{_FUNCTIONS})\b)(?:[a-zA-Z]{{3,}}|is|of|or|to|as|in|if|by)\b|[^\x00-\x7f\u0370-\u03ff]+"
)
_LAYOUT = re.compile(r"\\(?:frac|cdot|times|div|text|[lg]eq?)(?![a-z])")
_TOKEN = re.compile(rf"\d+(?:\.\d+)?|\.\d+|\\[a-zA-Z]+|{_FUNCTIONS}|[^\s(){{}}/*%]")


def is_expression(label: str) -> bool:
    """Return whether a label is plainly mathematics, and not a word, a code, a time, a date or a number in a base."""
    if not re.search(r"[\d\\+*/^<>=-]", label.replace("\\text", "")):
        return False
    if re.search(r":|\d\}?_|(?<![_^])\d \d", label) or re.fullmatch(r"\d[\d .-]*|\d+/\d+/\d+|[A-Z]+-?\d+", label):
        return False
    bare = re.sub(r"\\(?:begin|end)\{\w+\}", "", label)
    in_formula = r"[-+*/^] ?[a-z]{3}\b|\b[a-z]{3} ?[-+*/^]"  # as in abc + 1
    return "\\text" not in bare and not re.search(_PROSE, re.sub(in_formula, "", bare))


def are_equal_expressions(label: str, answer: str, question: str) -> bool:
    """Return whether the answer has the label's value, and is as finished as the label.

    It is if it has the label's symbols, in any order. Another form must bring no new function, and be no longer than
    the label or be its simplest form. Nor may the question hold the same value, as it then asks for a form.
    """
    true, given = _symbols(label), _symbols(answer)
    if not _commands(given) <= _commands(true) or is_copied(answer, label, question):
        return False
    if not _have_one_value(label, answer):
        return False
    if given == true:
        return True
    if given.total() > true.total() and given != _symbols(_simplified(label)):
        return False
    parts = {part.strip(" ,.") for part in re.split(rf"{_PROSE}|[=?:]|[.,] ", question)}
    candidates = [part for part in parts if re.search(r"\w", part) and _commands(_symbols(part)) <= _commands(true)]
    return len(candidates) <= MAX_CANDIDATES and not any(_have_one_value(label, part) for part in candidates)


def is_copied(answer: str, label: str, question: str) -> bool:
    """Return whether an answer that is spelled otherwise than the label stands in the question."""
    given, true, asked = (f" {' '.join(_tokens(text))} " for text in (answer, label, question))
    return given != true and given in asked


def _tokens(text: str) -> list[str]:
    """Split a text into numerals, letters, commands and signs, whichever way it writes fractions and products."""
    text = re.sub(r"\\frac ?(\d) ?(\d)", r" \1 \2 ", re.sub(r"(?<=\d),(?=\d{3}\b)", "", text))
    tokens = []
    for token in _TOKEN.findall(_LAYOUT.sub(" ", text)):
        if token[-1] in "0123456789":
            token = format(Decimal(token), "f").rstrip("0").rstrip(".") if "." in token else token
        tokens.append(token.removeprefix("\\") or token)
    return tokens


def _symbols(text: str) -> Counter[str]:
    """Count what makes an expression long: its numerals but 1, its letters and commands, and its operations."""
    symbols = Counter(token for token in _tokens(text) if token != "1" and (token[0].isalnum() or token in "!|"))
    symbols["+"] = len(re.findall(r"[\w)}] ?[+-]|[+-] ?\(?-", text))
    symbols["*"] = len(re.findall(r"(?<![\^t])(?<!t )\d ?(?:\\cdot|\\times|\\div|\*) ?\d", text))
    return +symbols


def _commands(symbols: Counter[str]) -> set[str]:
    """Return its functions, constants and variables."""
    return {symbol for symbol in symbols if symbol[0].isalpha() or symbol in "!|"}


@lru_cache(maxsize=4096)
def parsed(text: str) -> Any:
    """Return the SymPy value of an expression, or None. Letters at its end are variables, and never a unit."""
    from math_verify import LatexExtractionConfig, parse

    config = LatexExtractionConfig(
        normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
    )
    found = parse(f"\\boxed{{{text}}}", [config], fallback_mode="no_fallback", extraction_mode="first_match")
    return found[0] if found else None


def _simplified(label: str) -> str:
    """Write the label with its arithmetic done, so that the root of 8 becomes twice that of 2."""
    from sympy import Expr, latex

    value = parsed(label)
    is_small = isinstance(value, Expr) and not re.search(r"\^\{?(?:\d{3}|[^{}]*\^)|!", label)
    return re.sub(r"\\left|\\right", "", latex(value.doit())) if is_small else label


def _have_one_value(label: str, answer: str) -> bool:
    """Numbers are compared here, as math-verify rounds to six places, so that all small values would be equal."""
    from math_verify import verify
    from sympy import Expr, Pow

    true, given = parsed(label), parsed(answer)
    if true is None or given is None:
        return False
    if all(isinstance(value, Expr) and value.is_number for value in (true, given)):
        exponents = [power.exp for value in (true, given) for power in value.atoms(Pow)]
        if any(exponent.has(Pow) and not all(p.exp == -1 for p in exponent.atoms(Pow)) for exponent in exponents):
            return bool(true == given)  # a tower of powers may take for ever to evaluate
        sizes = [value.evalf(60) for value in (true, given)]
        if all(size.is_finite for size in sizes):
            return bool(abs(sizes[0] - sizes[1]) <= abs(sizes[0]) / 10**50)
    return bool(verify(true, given, float_rounding=15))
