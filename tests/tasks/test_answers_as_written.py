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
    ("\\boxed{2*3*x}", "6x"),
    ("\\boxed{1 + abc}", "abc + 1"),
    ("\\boxed{\\begin{pmatrix} 1 \\\\ 2 \\end{pmatrix}}", "\\begin{pmatrix}1\\\\2\\end{pmatrix}"),
    ("\\boxed{10,\\!000}", 10000),
    ("\\boxed{90^\\circ}", 90),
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
