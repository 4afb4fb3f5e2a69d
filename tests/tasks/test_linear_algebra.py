import json
import random
from itertools import islice

import pytest
import sympy

from orarl.config.loading import load_config
from orarl.data.generated.linear_algebra import CHAINS, rows
from orarl.tasks.linear_algebra import TOOLS, LinearAlgebra
from orarl.tools.functions import tools_by_name
from orarl.trainer import build
from orarl.types import Episode, Record, Turn
from tests.helpers import tiny_agent

SYMPY = dict(
    zip(
        TOOLS,
        [lambda m: m.T, lambda m: m.cofactor_matrix(), sympy.det, sympy.trace, lambda m: m.norm(), lambda m: m.rank()],
        strict=True,
    )
)


def run(name, matrix):
    return tools_by_name(LinearAlgebra.tools)[name]({"matrix": matrix})


def assert_agrees_with_sympy(name, matrix, text):
    exact = SYMPY[name](sympy.Matrix([[sympy.Rational(str(x)) for x in row] for row in matrix]))
    ours = json.loads(text)
    pairs = zip(sympy.Matrix(ours), exact, strict=True) if isinstance(ours, list) else [(ours, exact)]
    assert all(abs(float(a) - float(b)) <= 0.005 + 1e-9 for a, b in pairs), (name, matrix)


def test_the_worked_values():
    expected = ["[[1, 3], [2, 4]]", "[[4, -3], [-2, 1]]", "-2.0", "5.0", "5.48", "2"]
    assert [run(name, [[1, 2], [3, 4]]).text for name in TOOLS] == expected


@pytest.mark.parametrize(
    "matrix", [[], [[]], [[1], [2, 3]], [[1] * 11], [[1, 2]], [["x"]], 5, [[1e300]], [[float("nan")]]]
)
def test_bad_matrices_are_errors(matrix):
    result = run("determinant", matrix)
    assert result.failed and result.text.startswith("Error: ")


def test_tools_agree_with_sympy_on_singular_and_fractional_matrices():
    generator = random.Random(0)
    for side in [1, 2, 3, 4] * 8:
        matrix = [[generator.choice([0, 0, 1, -2, 0.1, 0.3]) for _ in range(side)] for _ in range(side)]
        for name in TOOLS:
            assert_agrees_with_sympy(name, matrix, run(name, matrix).text)


def test_a_thousand_problems_agree_with_sympy_and_every_oracle_scores_one(tmp_path):
    model = tiny_agent.save_model(tmp_path)
    files = "data.train_files=generated:linear_algebra:1000", f"model.path={model}"
    config = load_config([*files, "data.min_oracle_reward=0.999999999"])
    with build.planned(config) as plan:
        examples = plan.training.examples
    assert len(examples) == 1000
    for example in examples:
        row, calls = example.record.fields, example.oracle.episode.calls
        assert [call.result for call in calls] == row["tool_results"] and calls[-1].result == row["answer"]
        inputs = [call["arguments"]["matrix"] for call in row["tool_calls"]]
        assert inputs[1:] == [json.loads(call.result) for call in calls[:-1]]
        for call, matrix in zip(calls, inputs, strict=True):
            assert_agrees_with_sympy(call.tool, matrix, call.result)


def test_splits_share_no_problem_and_have_every_chain():
    train, val = (list(islice(rows(split), 2600)) for split in ("train", "val"))
    assert not {row["question"] for row in train} & {row["question"] for row in val}
    assert {tuple(call["name"] for call in row["tool_calls"]) for row in val} == set(CHAINS) and len(CHAINS) == 13


GOOD, BAD = Turn("<think>a</think>", "determinant", "-2.0"), Turn("<think>a</think>", None, "Error: ", True)
RIGHT, WRONG = Turn("<think>a</think><answer>-2</answer>"), Turn("<think>a</think><answer>2</answer>")


@pytest.mark.parametrize(
    ("episode", "reward", "accuracy"),
    [
        (Episode((GOOD, GOOD, RIGHT)), 1, 1),
        (Episode((GOOD, GOOD, WRONG)), 0.1667, 0),
        (Episode((GOOD, BAD, GOOD, RIGHT)), 0.8889, 1),
        (Episode((GOOD, GOOD, RIGHT), stopped=True), -1, 0),
        (Episode((RIGHT,)), -0.3, 0),
        (Episode((BAD, RIGHT)), 1.1 / 1.2, 0),
        (Episode((GOOD,) * 9 + (Turn("-2"),)), (0.075 + 0.1 - 0.3) / 1.2, 0),
    ],
)
def test_rewards(episode, reward, accuracy):
    record = Record("", "", "-2.0", "linear_algebra", {"tool_calls": [{"name": "determinant"}] * 2})
    scores = LinearAlgebra().score_episode(episode, record)
    assert (scores["overall"], scores["accuracy"]) == (pytest.approx(reward, abs=1e-4), accuracy)


@pytest.mark.parametrize(
    ("answer", "right"),
    [("[[1.0000001, 2]]", 1), ("[[1], [2]]", 0), ("[1, 2]", 0), ("[[1, 1+1]]", 0), ("[" * 10**5, 0), ("[[1, NaN]]", 0)],
    ids=range(6),
)
def test_answers_are_read_and_never_executed(answer, right):
    episode = Episode((GOOD, Turn(f"<answer>{answer}</answer>")))
    assert LinearAlgebra().score_episode(episode, Record("", "", [[1, 2]], "linear_algebra"))["correct"] == right
