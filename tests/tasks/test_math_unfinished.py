"""The maths reward is for the result, and not for a calculation that math-verify would finish."""

import random

import pytest

from orarl.tasks import get_task
from orarl.tasks.math.values import are_equal
from tests.helpers.scoring import reward_of

# Each is a label and an answer.
UNFINISHED = [
    ("\\frac{1}{6}", "6/36"),
    ("y = 2x + 1", "y - 1 = 2x"),
    ("6x", "2*3*x"),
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
    ("84", "7 \\times 12"),
    ("700", "7 \\times 100"),
    ("7", "700 / 100"),
    ("x = 3", "2x + 1 = 7"),
    ("x > 3", "2x + 1 > 7"),
    ("1", "\\sin^2 x + \\cos^2 x"),
    ("2", "\\frac{2d^2}{d \\cdot d}"),
]
FINISHED = [
    ("276", "97 + 45 + 40 + 94 = 276"),
    ("276", "x = 276"),
    ("0", "0.0"),
    ("0.5", "\\frac12"),
    ("0.5", ".5"),
    ("\\frac{1}{3}", "0.3333333"),
    ("-0.75", "-\\dfrac{3}{4}"),
    ("2.5", "2\\frac{1}{2}"),
    ("1234567", "1,234,567"),
    ("1234567", "1{,}234{,}567"),
    ("1234.5", "\\$1,234.50"),
    ("2500000", "2.5 million"),
    ("36", "3 dozen"),
    ("2.5", "2 1/2"),
    ("-2.5", "-2\\frac{1}{2}"),
    ("2.5", "2½"),
    ("6", "1/2 dozen"),
    ("500000", "\\frac{1}{2} million"),
    ("x = 0.5", "x = \\frac12"),
    ("x > 3", "3 < x"),
    ("9", "x^2 = 9"),
    ("y = 2x + 1", "1 + 2x"),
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

# A question, its label, answers that repeat it or stop halfway, and other ways to write the label.
REWRITES = [
    ("Expand $(x+1)^2$.", "x^2+2x+1", ["(x+1)^2", "(1 + x)^{2}", "(x+1)(x+1)"], ["1 + 2x + x^2", "(x+1)^2 = x^2+2x+1"]),
    ("Factor x^2 + 2x + 1.", "(x+1)^2", ["x^2 + 2x + 1"], ["\\left(1+x\\right)^2"]),
    ("Expand (a+b)(a-b)", "a^2-b^2", ["(a-b)(a+b)"], ["-b^2 + a^2"]),
    ("Simplify \\(\\sqrt{8}\\).", "2\\sqrt{2}", ["\\sqrt8", "√8"], ["2 \\cdot \\sqrt 2", "2√2"]),
    ("化简 $\\sqrt{18}$。", "3\\sqrt{2}", ["\\sqrt{18}"], ["\\sqrt{2} \\times 3"]),
    ("For $x > 1$, simplify $\\frac{x^2-1}{2x-2}$.", "\\frac{x+1}{2}", ["\\dfrac{x^2-1}{2x-2}"], ["(1 + x)/2"]),
    ("Let $f(x) = 3(x - 4)$. Expand it.", "3x - 12", ["f(x) = 3(x-4)"], ["f(x) = -12 + 3x"]),
    ("Write 1024 as a power of 2.", "2^{10}", ["1024"], ["2^{10}"]),
    ("Reduce 6/36. Put it in \\boxed{}.", "\\frac{1}{6}", ["\\frac{6}{36}"], ["1/6", "\\frac16"]),
    ("What is 3/8 as a decimal?", "0.375", ["3/8"], ["0.375", "0.3750"]),
    ("Write 0.25 as a percentage.", "25\\%", ["0.25"], ["25", "25 percent"]),
    ("Of 12 apples, 6 are eaten. What share is left?", "0.5", [], ["1/2"]),
    ("Find the largest x in $[0, \\pi/2]$ below $\\pi/2$.", "\\frac{\\pi}{2}", [], ["\\pi/2"]),
    ("How long is the diagonal of a square of side 2?", "2\\sqrt{2}", [], ["\\sqrt{8}"]),
    ("What is $1 - \\frac{1}{4}$?", "0.75", ["1 - 1/4"], ["\\frac{3}{4}"]),
    ("Sort 3, 1, 2.", "1, 2, 3", ["3, 1, 2", "2, 1, 3"], ["1,2,3"]),
    ("Solve x^2 = 1 for x > 0.", "1", ["x^2 = 1"], ["x = 1"]),
    ("Simplify -(x - 1).", "1 - x", ["-(x-1)"], ["-x + 1"]),
    ("Rationalise $\\frac{1}{\\sqrt{2}}$.", "\\frac{\\sqrt2}{2}", ["1/\\sqrt2"], ["\\sqrt{2}/2"]),
    ("Simplify the square root of 8.", "2\\sqrt{2}", ["\\sqrt{4 \\cdot 2}"], ["2\\sqrt2"]),
    ("A coat costs $1,005.50, with no tax. What do you pay?", "1005.5", [], ["1,005.50"]),
    ("Compute $\\sin(\\pi/4)$.", "\\frac{\\sqrt2}{2}", ["\\sin(\\pi/4)"], ["\\frac{1}{\\sqrt2}"]),
    ("Solve 2x = 1.", "x = 0.5", ["2x = 1"], ["x = 1/2"]),
    ("Expand $(x+1)^2$.", "x^2+2x+1", ["x^2 + x + x + 1", "x(x+2) + 1", "x \\cdot x + 2x + 1"], ["x**2 + 2*x + 1"]),
    ("Factor $x^8-1$.", "(x-1)(x+1)(x^2+1)(x^4+1)", ["(x^2-1)(x^2+1)(x^4+1)"], ["(x^4+1)(1+x^2)(x+1)(x-1)"]),
    ("Factor $4x^2+8x$.", "4x(x+2)", ["2x(2x+4)", "4(x^2+2x)"], ["4(x+2)x"]),
    ("Simplify $\\sqrt{72}$.", "6\\sqrt{2}", ["2\\sqrt{18}", "3\\sqrt{8}", "2 \\cdot 3\\sqrt2"], ["6√2"]),
    ("Reduce 12/36.", "1/3", ["1/3 \\cdot 2/2", "3/9", "2/6"], ["\\frac13"]),
    ("Simplify $\\frac{x^3}{x^5}$.", "x^{-2}", ["\\frac{x}{x^3}"], ["\\frac{1}{x^2}"]),
    ("Simplify $3(2a+b) - 2(a-b)$.", "4a+5b", ["4a + 3b + 2b"], ["5b + 4a"]),
    ("Simplify $\\frac{x^2-9}{2x-6}$.", "\\frac{x+3}{2}", [], ["(x+3)/2", "\\frac{1}{2}(x+3)"]),
    ("Collect the terms in 9*b**2 - 50*b**2.", "-41*b**2", ["-42*b**2 + b**2"], ["-41b^2"]),
    ("Simplify $-1 - -12\\sqrt{5}$.", "-1 + 12\\sqrt{5}", ["-1 - -12\\sqrt{5}"], ["12\\sqrt5 - 1"]),
    ("Evaluate $\\int_1^4 \\frac{1}{x} dx$.", "2\\ln 2", ["\\int_1^4 \\frac{1}{x} dx"], ["\\ln 4"]),
]


@pytest.fixture(autouse=True)
def _math_verify():
    get_task("math").require()


def boxed_reward(answer, label, question="Which?"):
    return reward_of("math", f"\\boxed{{{answer}}}", label, question=question)


@pytest.mark.parametrize(("label", "answer"), UNFINISHED)
def test_a_calculation_is_not_its_result(label, answer):
    assert not are_equal(label, answer)
    assert are_equal(answer, answer)


@pytest.mark.parametrize(("label", "answer"), FINISHED)
def test_a_result_counts_however_it_is_written(label, answer):
    assert are_equal(label, answer)


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        ("x**2 + 2*x + 1", "1 + 2x + x^2", "1"),
        ("w**(-21/116)", "w^{-\\frac{21}{116}}", "-21/116"),
        ("4*(r - 3)**2", "4(r-3)^2", "2"),
        ("x**-2", "1/x^2", "x - 2"),
        ("y*-2", "-2y", "y - 2"),
        ("\\sqrt{2}*x", "x\\sqrt2", "2"),
        ("sqrt(7) - 63", "-63 + sqrt(7)", "-63"),
        ("2 + 6s", "6 s + 2", "8"),
        ("3 @ 4 + 1", "3 @ 4 + 1", "1"),
    ],
)
def test_an_expression_is_read_whole_in_latex_and_in_python(label, right, wrong):
    assert boxed_reward(right, label) == 1
    assert boxed_reward(label, right) == 1
    assert boxed_reward(wrong, label) == 0
    assert boxed_reward(label, wrong) == 0


def test_a_percentage_is_found_where_no_answer_is_marked():
    assert reward_of("math", "So the share is 20%.", "20") == 1


def test_a_sum_without_its_result_earns_nothing_where_no_answer_is_marked():
    generator = random.Random(0)
    for _ in range(20):
        terms = [generator.randint(11, 99) for _ in range(4)]
        calculation = " + ".join(map(str, terms))
        total = str(sum(terms))
        assert reward_of("math", calculation, total) == 0
        assert reward_of("math", f"{calculation} = <answer>.", total) == 0
        assert reward_of("math", f"{calculation} = {total}", total) == 1


@pytest.mark.parametrize(("question", "label", "repeats", "answers"), REWRITES)
def test_a_question_that_asks_for_another_form_is_not_its_own_answer(question, label, repeats, answers):
    for answer in repeats:
        assert boxed_reward(answer, label, question) == 0, answer
    for answer in answers:
        assert boxed_reward(answer, label, question) == 1, answer


def test_repeating_the_question_earns_nothing_where_no_answer_is_marked():
    question = "Expand $(x+1)^2$."
    assert reward_of("math", question, "x^2+2x+1", question=question) == 0
    assert reward_of("math", "That is $1 + 2x + x^2$.", "x^2+2x+1", question=question) == 1
