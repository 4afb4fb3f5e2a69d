"""Answers as people and models write them. A wrong one that scores 1 is the worst fault, since training finds it."""

import pytest

from orarl.tasks import get_task
from orarl.types import Record


def score(task, reply, label):
    return get_task(task).score(reply, Record("row 1", "?", label, task))["overall"]


RIGHT = [
    *((reply, 18) for reply in ("Answer: **18**", "**Answer:** 18", "**Final answer: 18**", "Answer: `18`", "#### 18")),
    *(
        (reply, 18)
        for reply in ("答案：18", "\\boxed{18个}", "答案：１８。", "\\boxed{١٨}", "Answer: 18 apples.", "A: $18")
    ),
    ("#### Step 1\nSo the answer is 18.", 18),
    ("### Final Answer\n18", 18),
    ("#### 18\nI hope that helps.", 18),
    ("Answer: The probability is $\\frac{1}{2}$.", "\\frac{1}{2}"),
    ("\\boxed{2} and \\boxed{3}", "2, 3"),
    ("$x = \\boxed{3}$ or $x = \\boxed{2}$", "\\boxed{2} and \\boxed{3}"),
    ("\\boxed{2}. Wait, it is \\boxed{3}", 3),
    ("\\boxed{3} \\boxed{3}", 3),
    ("\\boxed{0.00005}", 0.00005),
    ("\\boxed{5 \\times 10^{-5}}", "5e-05"),
    *(("\\boxed{4.5 \\times 10^{33}}", label) for label in ("4.5e33", 4.5e33, 45 * 10**32)),
    ("\\boxed{4.5×10³³}", "4.5E+33"),
    ("\\boxed{0.012346}", "\\frac{1}{81}"),
    ("\\boxed{0.333333}", "1/3"),
    ("\\boxed{18}", ["18"]),
    ("\\boxed{19}", [18, 19]),
    ("\\boxed{7 and 3}", "3 and 7"),
    ("\\boxed{3 \\text{ hours } 10 \\text{ minutes}}", "3 hours 10 minutes"),
    ("\\boxed{5\\text{ cm}^2}", 5),
    ("\\boxed{1.5 million}", "1,500,000"),
    ("\\boxed{18万}", 180000),
    ("\\boxed{2e-1}", "2 \\cdot e - 1"),
    *(("\\boxed{25\\%}", label) for label in ("0.25", 25, "25%", "25 percent", "\\frac14")),
    ("\\boxed{\\text{Evelyn}}", "Evelyn"),
    ("\\boxed{(1, 2]}", "(1,2]"),
    ("\\boxed{6*x}", "6x"),
    ("\\boxed{1 + abc}", "abc + 1"),
    ("\\boxed{\\begin{pmatrix} 1 \\\\ 2 \\end{pmatrix}}", "\\begin{pmatrix}1\\\\2\\end{pmatrix}"),
    ("\\boxed{10,\\!000}", 10000),
    ("\\boxed{90^\\circ}", 90),
    ("\\boxed{90}", "90^\\circ"),
    ("\\boxed{5}", "5 \\text{ cm}^2"),
    ("\\boxed{30 \\text{ degrees North}}", "30 degrees north"),
    ("\\boxed{101_{2}}", "101_2"),
    ("\\boxed{\\text{(B)}}", "B"),
    ("\\boxed{5t}", "5 t"),
    ("\\boxed{12\\pi \\text{ cm}^2}", "12\\pi"),
    ("\\boxed{2\\sqrt3}", "2\\sqrt{3} \\text{ inches}"),
    ("\\boxed{\\log_{2}{3}}", "\\log_2 3"),
    ("\\boxed{(0.5, 2)}", "\\left( \\frac{1}{2}, 2 \\right)"),
    ("\\boxed{(3, \\infty) \\cup (-\\infty, 1)}", "(-\\infty,1)\\cup(3,\\infty)"),
    ("\\boxed{-5i + 6}", "6 - 5i"),
    ("\\boxed{\\frac{1}{\\sqrt{3}}}", "\\frac{\\sqrt{3}}{3}"),
    ("\\boxed{1 \\pm \\sqrt{19}}", "1\\pm\\sqrt{19}"),
    ("\\boxed{y^2 + x^2 = 4}", "x^2+y^2=4"),
    ("\\boxed{-\\$5}", -5),
    ("\\boxed{\\frac{-3}{4}}", "-0.75"),
    ("\\boxed{0.3}", 0.1 + 0.2),
    ("In 4 weeks, Tom and Ann earn $1,200.50 in all.", 1200.5),
    ("So she has 20 - 2 = 18 apples left.\nI hope that helps!", 18),
    ("The total is \\( 18 \\).", 18),
]
WRONG = [
    ("#### Step 1\nSo the answer is 18.", 1),
    ("#### Step 1\nI do not know.", 1),
    ("#### 1. Add them\nI do not know.", 1),
    ("#### 1\nSo the answer is 18.", 1),
    *(
        (reply, 3)
        for reply in ("\\boxed{2} or \\boxed{3}", "\\boxed{1}, \\boxed{2}, \\boxed{3}", "\\boxed{2}\n\\boxed{3}")
    ),
    *((reply, 3) for reply in ("Answer: 2 or 3", "Answer: 3 or maybe 2", "Answer: not 3", "Answer: less than 3")),
    ("\\boxed{3}", "\\boxed{2} and \\boxed{3}"),
    ("\\boxed{0.0000004}", "0.0000001"),
    ("\\boxed{0.0000004}", 0),
    ("\\boxed{(0.0000004, 1)}", "(0.0000001, 1)"),
    ("\\boxed{\\frac{1}{2^{99}}}", "\\frac{1}{2^{98}}"),
    ("\\boxed{6.6 \\times 10^{-35}}", "6.6e-34"),
    ("\\boxed{4.6 \\times 10^{33}}", 4.5e33),
    ("\\boxed{5 and 7}", "3 and 7"),
    ("\\boxed{10}", "3 hours 10 minutes"),
    ("It takes 10.", "3 hours 10 minutes"),
    ("\\boxed{10 \\text{ hours } 3 \\text{ minutes}}", "3 hours 10 minutes"),
    ("\\boxed{3 minutes}", "3 hours"),
    ("\\boxed{18万}", 18),
    ("\\boxed{2²}", 22),
    ("\\boxed{0.25\\%}", "25%"),
    ("\\boxed{abc + 1}", 1),
    ("\\boxed{0.2}", "2e-1"),
    *((f"\\boxed{{{reply}}}", "30 degrees north") for reply in ("30 degrees south", "30")),
    ("\\boxed{ABC}", "BCA"),
    ("\\boxed{2\\pi \\text{ feet}}", "2\\pi \\text{ inches}"),
    ("\\boxed{2\\pi \\text{ squared}}", "2\\pi"),
    ("\\boxed{1:10}", "3:30"),
    ("\\boxed{2016}", "2024-03-05"),
    ("\\boxed{-5}", "10-15"),
    *((f"\\boxed{{{reply}}}", "101_2") for reply in ("101_3", "101")),
    *(("\\boxed{5}", label) for label in ("5t", "5 t", "5 pm", "5\\mathrm{i}", "5\\pi", "5!", "March 5", "5 xy")),
    *(
        (f"\\boxed{{{reply}}}", 72)
        for reply in ("\\neq 72", "x != 72", "x >= 72", "72t", "\\pm 72", "72^2", "x=1, x=72")
    ),
    *((reply, 72) for reply in ("It is 70, 71 or 72", "It is 70 and 72.", "It is 70 to 72.", "It is not 72.", "-72")),
    ("\\boxed{y = 3}", "x = 3"),
    ("\\boxed{2, 1}", "x = 1, y = 2"),
    ("\\boxed{[1, 2]}", "(1, 2]"),
    ("\\boxed{\\sqrt{2^2 + 2^2}}", "2\\sqrt2"),
    ("\\boxed{x \\ge 3}", "x > 3"),
    ("\\boxed{x \\le 3}", "x \\ge 3"),
    ("\\boxed{2^{100} + 3}", "2^{100} + 2"),
    ("\\boxed{5 cm^3}", "5 cm^2"),
]


@pytest.mark.parametrize(("reply", "label"), RIGHT)
def test_a_right_maths_answer(reply, label):
    task, record = get_task("math"), Record("row 1", "?", label, "math")
    assert score("math", reply, label) == score("math", task.oracle(record), label) == 1


@pytest.mark.parametrize(("reply", "label"), WRONG)
def test_a_wrong_maths_answer(reply, label):
    assert score("math", reply, label) == 0


def test_a_number_is_written_without_an_e():
    oracles = [get_task("math").oracle(Record("row 1", "?", label, "math")) for label in (0.00005, 4.5e33)]
    assert oracles == ["\\boxed{0.00005}", "\\boxed{4.5 \\times 10^{33}}"]


@pytest.mark.parametrize(
    ("reply", "label", "value"),
    [
        ("北京大学。", "北京大学", 1),
        ("在北京大学", "北京大学", 8 / 9),
        ("O’Neill", "O'Neill", 1),
        ("«Cafe\u0301»", "café", 1),
        ("दिल्ली।", "दिल्ली", 1),
        ("$1,000.", "1000", 1),
        ("1990–95", "1990-95", 1),
        ("the Rhine", "Rhine", 1),
        ("a", "A", 1),
        *((reply, label, 0) for reply, label in (("-5", "5"), ("15", "1.5"), ("5", ".5"), ("12", "1/2"), ("", "A"))),
        *((reply, label, 0) for reply, label in (("C", "C++"), ("C#", "C"), ("the", "A"), ("", "?"), ("A", "A+"))),
    ],
)
def test_an_extracted_answer(reply, label, value):
    assert score("extractive_qa", reply, label) == pytest.approx(value)


def test_the_benchmarks_f1_is_squads_own():
    records = [Record("row 1", "?", "1.5", "extractive_qa")]
    assert get_task("extractive_qa").benchmark(["15"], records) == {"f1": 1, "exact_match": 1}
