"""The maths reward is for the result, and not for a calculation that math-verify would finish."""

import random

import pytest

from orarl.tasks.math import Math
from orarl.tasks.math_values import are_equal, is_found

UNDONE = [
    ("276", "97 + 45 + 40 + 94"),
    ("276", "x = 94 + 40 + 45 + 97"),
    ("230", "23 + 67 + 51 + 89"),
    ("16", "2^{2^2}"),
    ("0", "17 - 17"),
    ("-28", "17 - 45"),
    ("221", "13 \\times 17"),
    ("221", "13(17)"),
    ("13", "221/17"),
    ("13", "\\frac{221}{17}"),
    ("3.75", "1.5 + 2.25"),
    ("1000001", "1000000 + 1"),
    ("1024", "2^{10}"),
    ("13", "\\sqrt{169}"),
    ("120", "5!"),
    ("35", "\\binom{7}{3}"),
    ("6", "\\gcd(42, 18)"),
    ("9", "\\int_0^3 x^2 dx"),
    ("\\frac{5}{6}", "\\frac{1}{2} + \\frac{1}{3}"),
    ("(3, 7)", "(3, 2 + 5)"),
    ("42 apples", "17 + 25 apples"),
    ("42%", "17 + 25%"),
]
DONE = [
    ("276", "97 + 45 + 40 + 94 = 276"),
    ("276", "x = 276"),
    ("0", "0.0"),
    ("0.5", "\\frac12"),
    ("0.5", ".5"),
    ("\\frac{1}{6}", "6/36"),
    ("\\frac{1}{3}", "0.3333333"),
    ("-0.75", "-\\dfrac{3}{4}"),
    ("2.5", "2\\frac{1}{2}"),
    ("1234567", "1,234,567"),
    ("1234567", "1{,}234{,}567"),
    ("1234.5", "\\$1,234.50"),
    ("2500000", "2.5 million"),
    ("36", "3 dozen"),
    ("0.001", "10^{-3}"),
    ("0.00045", "4.5 \\times 10^{-4}"),
    ("0.25", "25\\%"),
    ("90", "90^\\circ"),
    ("5", "5 \\text{ m}^2"),
    ("(3, 700)", "(3,700)"),
    ("[2, \\infty)", "[2, \\infty)"),
    ("2", "200%"),
    ("200000", "2 hundred thousand"),
    ("10^{10^{10}}", "10^{10^{10}}"),
    ("2^{10}", "1024"),
    ("2^{10}", "4^5"),
    ("2\\sqrt{2}", "\\sqrt{8}"),
    ("x^2 + 2x + 1", "1 + 2x + x^2"),
]


@pytest.fixture(autouse=True)
def _math_verify():
    Math().require()


@pytest.mark.parametrize(("label", "answer"), UNDONE)
def test_a_calculation_is_not_its_result(label, answer):
    assert not are_equal(label, answer)
    assert are_equal(answer, answer)


@pytest.mark.parametrize(("label", "answer"), DONE)
def test_a_result_counts_however_it_is_written(label, answer):
    assert are_equal(label, answer)


def test_a_percentage_is_found_where_no_answer_is_marked():
    assert is_found("20", "So the share is 20%.")


def test_repeating_the_question_earns_nothing_where_no_answer_is_marked():
    generator = random.Random(0)
    for _ in range(20):
        terms = [generator.randint(11, 99) for _ in range(4)]
        question, total = " + ".join(map(str, terms)), str(sum(terms))
        assert not is_found(total, question)
        assert not is_found(total, f"{question} = <answer>.")
        assert is_found(total, f"{question} = {total}")
