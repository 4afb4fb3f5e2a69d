import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orarl.tasks import TASKS, get_task
from orarl.types import Record
from tests.data.test_reading import read
from tests.helpers.runs import script

WORKED = "He has 2*3=<<2*3=6>>6 bags.\nThat is 6*200=<<6*200=1200>>1,200 nuts.\n#### 1,200"
STEPS = "He has 2*3=6 bags.\nThat is 6*200=1,200 nuts.\n"


def score(task, response, answer):
    return get_task(task).score(response, Record("row", "?", answer, task))["overall"]


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("The Lunar Module pilot.", "Lunar Module Pilot", 1),
        ("module pilot of it", "Lunar Module Pilot", 4 / 7),
        ("", "pilot", 0),
        ("7", 7, 1),
        ("b", ["x", "b"], 1),
        ("b", {"text": ["b c"]}, 2 / 3),
    ],
)
def test_extractive_qa(response, answer, expected):
    assert score("extractive_qa", response, answer) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("<answer>15 to 25</answer>", 1 / 3),
        ("<answer>25 to 15</answer>", 0),
        (" hm <answer>1 to 2</answer></THINK>\n<Answer> 10.0 and 20 </ANSWER>\n", 1),
        ("10 to 20", 0),
        ("So: <answer>10 to 20</answer>", 0),
        ("<answer>10 to 20</answer>.", 0),
        ("<answer>10 to 20</answer><answer>10 to 20</answer>", 0),
        ("<answer>[10, 20]</answer>", 0),
        ("<answer>15 to 15</answer>", 0),
    ],
)
def test_temporal_rewards_are_strict(response, expected):
    assert score("temporal_grounding", response, [10, 20]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "answer",
    [[12, 18.5], [18.5, 12], {"time": [12, 18.5]}, {"start": "12", "end": 18.5}, "12-18.5", "12 and 18.5", "[12, 18.5]"]
    + ["<answer>1 to 2</answer> <answer>12.0 to 18.5</answer>", 'It is\n```json\n{"time": [12, 18.5]}\n```'],
)
def test_temporal_labels_are_lenient(answer):
    assert get_task("temporal_grounding").oracle(Record("row", "?", answer, "")) == "<answer>12 to 18.5</answer>"


def test_temporal_oracles_score_one_and_the_benchmark_rounds():
    task, generator = get_task("temporal_grounding"), random.Random(0)
    for _ in range(200):
        start = round(generator.random() * 10 ** generator.randint(0, 7), 2)
        record = Record("row", "?", [start, start + 0.25], task.name)
        assert task.score(task.oracle(record), record)["overall"] == pytest.approx(1)
    metrics = task.benchmark(["from 9.8s - 20.2s", "15 to 25", "no"], [Record("row", "?", [10, 20], task.name)] * 3)
    assert metrics == pytest.approx({"miou": 4 / 9, "recall@0.3": 2 / 3, "recall@0.5": 1 / 3, "recall@0.7": 1 / 3})


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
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
def test_maths(response, answer, expected):
    assert score("math", response, answer) == expected


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("How many?", WORKED, STEPS + r"\boxed{1,200}"),
        ('How many? Answer after "####".', WORKED, STEPS + "#### 1,200"),
        ("How many? Use <answer> tags.", WORKED, STEPS + "<answer>1,200</answer>"),
        ("How many?", 5, r"\boxed{5}"),
        ("How many?", r"It is $\boxed{5}$.", r"It is $\boxed{5}$."),
        ("How many? End with ####.", r"It is $\boxed{5}$.", "It is $5$.\n#### 5"),
    ],
)
def test_the_maths_oracle_is_the_worked_solution_in_the_asked_format(prompt, answer, expected):
    task, record = get_task("math"), Record("row", prompt, answer, "math")
    assert task.oracle(record) == expected
    assert task.score(expected, record)["overall"] == 1
    assert task.is_instructed(prompt, record) == (prompt != "How many?")


def test_verls_parquet_layout_loads_as_it_is(tmp_path):
    row = {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": 'How many? Output the final answer after "####".'}],
        "reward_model": {"style": "rule", "ground_truth": "1200"},
        "extra_info": {"split": "train", "index": 0, "answer": WORKED},
    }
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "train.parquet")
    (record,) = read(tmp_path / "train.parquet")
    assert (record.task, record.source, record.problem) == ("math", "openai/gsm8k", row["prompt"])
    assert get_task("math").oracle(record) == STEPS + "#### 1200"
    assert read(tmp_path / "train.parquet", "reward.function=mine.py:compute_score") == [record]


def test_gsm8k_loads_as_it_is_and_every_oracle_scores_one(real_data):
    task = get_task("math")
    for record in read(real_data / "gsm8k" / "test.jsonl"):
        oracle = task.oracle(record)
        assert record.task == "math" and "<<" not in oracle and task.score(oracle, record)["overall"] == 1


def test_the_maths_reward_agrees_with_published_verdicts(real_data):
    found = list(script("benchmarks/math_verdicts.py").verdicts(real_data / "gsm8k" / "graded_solutions.jsonl"))
    assert len(found) == 600 and not [place for place, ours, others in found if {*others.values()} != {ours}]


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
@pytest.mark.timeout(60)
def test_no_response_makes_a_reward_raise_or_take_long(task, tmp_path):
    pieces = [
        "<answer>",
        "</answer>",
        "</think>",
        "1",
        "9" * 400,
        ".",
        " to ",
        "{",
        "}",
        "[",
        "\\boxed{",
        "٣",
        "\n",
        "İ",
    ]
    pieces += ["null", "NaN", "1e999", '"boxes":', '"time":', "[" * 2000, "-", "true", '"1"', ","]
    points, boxes = [[1, 2]] * 3, {"time": [1, 2], "boxes": {"1": [0, 0, 9, 9]}}
    hints = {"time": 1, "boxes": [0, 0, 9, 9], "positive_points": points, "negative_points": points}
    answers = {"spatial_grounding": [0, 0, 9, 9], "tracking": boxes, "segmentation": hints, "video_qa": "A"}
    answers |= {"multiple_choice": "A", "json": boxes, "sql": "SELECT 1, 2"}
    (tmp_path / "empty.db").touch()
    fields = {"task": "object_counting", "classes": ["1 to 2", "3"], "database": str(tmp_path / "empty.db")}
    answer = (answers | {"spatial_temporal_grounding": boxes, "linear_algebra": 2}).get(task.name, "1 to 2")
    generator, record = random.Random(0), Record("row", "?", answer, task.name, fields)
    oracle = task.oracle(record)
    for _ in range(60 if task.may_hang else 600):
        start = generator.randrange(len(oracle))  # some noise in place of part of a good answer
        noise = "".join(generator.choices(pieces, k=generator.randint(0, 3)))
        response = oracle[:start] + noise + oracle[start + generator.choice([1, 3, 99]) :]
        assert -0.3 * bool(task.tools) <= task.score(response, record)["overall"] <= 1
        hash(task.parse(response))
    # At this length anything quadratic would pass the test's time limit. Maths has a process and a limit of its own.
    for piece in [] if task.may_hang else [*pieces, " ", "(1,", "```json", "<think>"]:
        for response in (piece * (200_000 // len(piece)), f"<answer>{piece * (200_000 // len(piece))}</answer>"):
            assert task.score(response, record)["overall"] <= 1
            task.parse(response)
