"""Answers as people and models write them. A wrong one that scores 1 is the worst fault, since training finds it."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orarl.tasks import get_task
from tests.helpers.reading import read_with_overrides
from tests.helpers.runs import script
from tests.helpers.scoring import reward_of, task_record

MATH = get_task("math")
WORKED = "He has 2*3=<<2*3=6>>6 bags.\nThat is 6*200=<<6*200=1200>>1,200 nuts.\n#### 1,200"
STEPS = "He has 2*3=6 bags.\nThat is 6*200=1,200 nuts.\n"

# Each is a response and a label.
RIGHT = [
    ("Answer: **18**", 18),
    ("**Answer:** 18", 18),
    ("**Final answer: 18**", 18),
    ("Answer: `18`", 18),
    ("#### 18", 18),
    ("答案：18", 18),
    ("\\boxed{18个}", 18),
    ("答案：１８。", 18),
    ("\\boxed{١٨}", 18),
    ("Answer: 18 apples.", 18),
    ("A: $18", 18),
    ("#### Step 1\nSo the answer is 18.", 18),
    ("### Final Answer\n18", 18),
    ("#### 18\nI hope that helps.", 18),
    ("Answer: The probability is $\\frac{1}{2}$.", "\\frac{1}{2}"),
    ("\\boxed{2} and \\boxed{3}", "2, 3"),
    ("$x = \\boxed{3}$ or $x = \\boxed{2}$", "\\boxed{2} and \\boxed{3}"),
    ("\\boxed{2}. Wait, it is \\boxed{3}", 3),
    ("\\boxed{3} \\boxed{3}", 3),
    ("\\boxed{0.00005}", 5e-05),
    ("\\boxed{5 \\times 10^{-5}}", "5e-05"),
    ("\\boxed{4.5 \\times 10^{33}}", "4.5e33"),
    ("\\boxed{4.5 \\times 10^{33}}", 4.5e33),
    ("\\boxed{4.5 \\times 10^{33}}", 45 * 10**32),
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
    ("\\boxed{25\\%}", "0.25"),
    ("\\boxed{25\\%}", 25),
    ("\\boxed{25\\%}", "25%"),
    ("\\boxed{25\\%}", "25 percent"),
    ("\\boxed{25\\%}", "\\frac14"),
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
    ("\\boxed{2} or \\boxed{3}", 3),
    ("\\boxed{1}, \\boxed{2}, \\boxed{3}", 3),
    ("\\boxed{2}\n\\boxed{3}", 3),
    ("Answer: 2 or 3", 3),
    ("Answer: 3 or maybe 2", 3),
    ("Answer: not 3", 3),
    ("Answer: less than 3", 3),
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
    ("\\boxed{30 degrees south}", "30 degrees north"),
    ("\\boxed{30}", "30 degrees north"),
    ("\\boxed{ABC}", "BCA"),
    ("\\boxed{2\\pi \\text{ feet}}", "2\\pi \\text{ inches}"),
    ("\\boxed{2\\pi \\text{ squared}}", "2\\pi"),
    ("\\boxed{1:10}", "3:30"),
    ("\\boxed{2016}", "2024-03-05"),
    ("\\boxed{-5}", "10-15"),
    ("\\boxed{101_3}", "101_2"),
    ("\\boxed{101}", "101_2"),
    ("\\boxed{5}", "5t"),
    ("\\boxed{5}", "5 t"),
    ("\\boxed{5}", "5 pm"),
    ("\\boxed{5}", "5\\mathrm{i}"),
    ("\\boxed{5}", "5\\pi"),
    ("\\boxed{5}", "5!"),
    ("\\boxed{5}", "March 5"),
    ("\\boxed{5}", "5 xy"),
    ("\\boxed{\\neq 72}", 72),
    ("\\boxed{x != 72}", 72),
    ("\\boxed{x >= 72}", 72),
    ("\\boxed{72t}", 72),
    ("\\boxed{\\pm 72}", 72),
    ("\\boxed{72^2}", 72),
    ("\\boxed{x=1, x=72}", 72),
    ("It is 70, 71 or 72", 72),
    ("It is 70 and 72.", 72),
    ("It is 70 to 72.", 72),
    ("It is not 72.", 72),
    ("-72", 72),
    ("\\boxed{y = 3}", "x = 3"),
    ("\\boxed{2, 1}", "x = 1, y = 2"),
    ("\\boxed{[1, 2]}", "(1, 2]"),
    ("\\boxed{\\sqrt{2^2 + 2^2}}", "2\\sqrt2"),
    ("\\boxed{x \\ge 3}", "x > 3"),
    ("\\boxed{x \\le 3}", "x \\ge 3"),
    ("\\boxed{2^{100} + 3}", "2^{100} + 2"),
    ("\\boxed{5 cm^3}", "5 cm^2"),
]


@pytest.mark.parametrize(("response", "label"), RIGHT)
def test_a_right_answer_scores_one_and_so_does_its_oracle(response, label):
    oracle = MATH.oracle(task_record("math", label))
    assert reward_of("math", response, label) == 1
    assert reward_of("math", oracle, label) == 1


@pytest.mark.parametrize(("response", "label"), WRONG)
def test_a_wrong_answer_scores_zero(response, label):
    assert reward_of("math", response, label) == 0


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        (r"\boxed{\frac{1}{2}}", "0.5", 1),
        (r"So \boxed{3}, no: \boxed{x^{2}+1}", "1+x^2", 1),
        ("#### $1200.", WORKED, 1),
        ("Answer: 1200 nuts", WORKED, 1),
        ("<answer>1201</answer>", WORKED, 0),
        ("It comes to 1,200 in all.", 1200, 1),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
        (r"\boxed{2xy}", "2", 0),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        (r"\boxed{", "2", 0),
    ],
)
def test_the_final_answers_of_the_response_and_the_label_are_compared(response, label, expected):
    assert reward_of("math", response, label) == expected


@pytest.mark.parametrize(
    ("response", "expected"),
    [("\\boxed{18}. To check, 9 +", 1), ("#### 18\nTo check, 9 +", 1), ("#### 18", 0), ("So far she has 18", 0)],
)
def test_a_response_that_was_cut_off_needs_a_finished_answer(response, expected):
    assert MATH.score_cut_off(response, task_record("math", 18))["overall"] == expected


@pytest.mark.parametrize(("label", "oracle"), [(0.00005, "\\boxed{0.00005}"), (4.5e33, "\\boxed{4.5 \\times 10^{33}}")])
def test_an_oracle_writes_a_number_without_an_e(label, oracle):
    assert MATH.oracle(task_record("math", label)) == oracle


@pytest.mark.parametrize(
    ("prompt", "label", "expected"),
    [
        ("How many?", WORKED, STEPS + r"\boxed{1,200}"),
        ('How many? Answer after "####".', WORKED, STEPS + "#### 1,200"),
        ("How many? Use <answer> tags.", WORKED, STEPS + "<answer>1,200</answer>"),
        ("How many?", 5, r"\boxed{5}"),
        ("How many?", r"It is $\boxed{5}$.", r"It is $\boxed{5}$."),
        ("How many? End with ####.", r"It is $\boxed{5}$.", "It is $5$.\n#### 5"),
    ],
)
def test_the_oracle_is_the_worked_solution_in_the_asked_format(prompt, label, expected):
    record = task_record("math", label, question=prompt)
    asks_for_a_format = prompt != "How many?"
    assert MATH.oracle(record) == expected
    assert MATH.score(expected, record)["overall"] == 1
    assert MATH.is_instructed(prompt, record) == asks_for_a_format


def test_verls_parquet_layout_loads_as_it_is(tmp_path):
    row = {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": 'How many? Output the final answer after "####".'}],
        "reward_model": {"style": "rule", "ground_truth": "1200"},
        "extra_info": {"split": "train", "index": 0, "answer": WORKED},
    }
    path = tmp_path / "train.parquet"
    pq.write_table(pa.Table.from_pylist([row]), path)
    (record,) = read_with_overrides(path)
    assert record.task == "math"
    assert record.source == "openai/gsm8k"
    assert record.problem == row["prompt"]
    assert MATH.oracle(record) == STEPS + "#### 1200"
    assert read_with_overrides(path, "reward.function=mine.py:compute_score") == [record]


def test_gsm8k_loads_as_it_is_and_every_oracle_scores_one(real_data):
    for record in read_with_overrides(real_data / "gsm8k" / "test.jsonl"):
        oracle = MATH.oracle(record)
        assert record.task == "math"
        assert "<<" not in oracle
        assert MATH.score(oracle, record)["overall"] == 1


def test_the_reward_agrees_with_published_verdicts(real_data):
    verdicts = list(script("benchmarks/math_verdicts.py").verdicts(real_data / "gsm8k" / "graded_solutions.jsonl"))
    disagreements = [where for where, ours, others in verdicts if set(others.values()) != {ours}]
    assert len(verdicts) == 600
    assert disagreements == []
