"""The matrix tools, the generated problems, and the reward of the task `linear_algebra`."""

import json
import random
from itertools import islice

import pytest
import sympy

from orarl.data.generated.linear_algebra import CHAINS, rows
from orarl.tasks.linear_algebra import TOOLS, LinearAlgebra
from orarl.tools.functions import tools_by_name
from orarl.trainer.build import prepare_run
from orarl.trainer.run.settings import load_config
from orarl.types import Episode, Turn
from tests.helpers import tiny_agent
from tests.helpers.scoring import task_record

SYMPY_OPERATIONS = {
    "matrix_transpose": sympy.Matrix.transpose,
    "matrix_cofactor": sympy.Matrix.cofactor_matrix,
    "determinant": sympy.det,
    "matrix_trace": sympy.trace,
    "frobenius_norm": sympy.Matrix.norm,
    "matrix_rank": sympy.Matrix.rank,
}
ROUNDING_ERROR = 0.005 + 1e-9  # The tools give two decimal places.

GOOD_CALL = Turn("<think>a</think>", tool="determinant", result="-2.0")
FAILED_CALL = Turn("<think>a</think>", result="Error: ", failed=True)
RIGHT_ANSWER = Turn("<think>a</think><answer>-2</answer>")
WRONG_ANSWER = Turn("<think>a</think><answer>2</answer>")


def call_tool(name, matrix):
    return tools_by_name(LinearAlgebra.tools)[name]({"matrix": matrix})


def assert_agrees_with_sympy(name, matrix, result_text):
    exact_matrix = sympy.Matrix([[sympy.Rational(str(entry)) for entry in row] for row in matrix])
    expected = SYMPY_OPERATIONS[name](exact_matrix)
    result = json.loads(result_text)
    pairs = zip(sympy.Matrix(result), expected, strict=True) if isinstance(result, list) else [(result, expected)]
    for entry, expected_entry in pairs:
        assert abs(float(entry) - float(expected_entry)) <= ROUNDING_ERROR, (name, matrix)


def test_the_tools_give_values_worked_out_by_hand():
    expected = ["[[1, 3], [2, 4]]", "[[4, -3], [-2, 1]]", "-2.0", "5.0", "5.48", "2"]
    assert [call_tool(name, [[1, 2], [3, 4]]).text for name in TOOLS] == expected


@pytest.mark.parametrize(
    "matrix", [[], [[]], [[1], [2, 3]], [[1] * 11], [[1, 2]], [["x"]], 5, [[1e300]], [[float("nan")]]]
)
def test_a_bad_matrix_fails_the_call(matrix):
    result = call_tool("determinant", matrix)
    assert result.failed
    assert result.text.startswith("Error: ")


def test_tools_agree_with_sympy_on_singular_and_fractional_matrices():
    generator = random.Random(0)
    for size in [1, 2, 3, 4] * 8:
        matrix = [[generator.choice([0, 0, 1, -2, 0.1, 0.3]) for _ in range(size)] for _ in range(size)]
        for name in TOOLS:
            assert_agrees_with_sympy(name, matrix, call_tool(name, matrix).text)


def test_a_thousand_problems_agree_with_sympy_and_every_oracle_scores_one(tmp_path):
    overrides = [
        "data.train_files=generated:linear_algebra:1000",
        f"model.path={tiny_agent.save_model(tmp_path)}",
        "data.min_oracle_reward=0.999999999",
        "data.val_share=0",
    ]
    with prepare_run(load_config(overrides)) as prepared:
        examples = prepared.training.examples
    assert len(examples) == 1000
    for example in examples:
        row = example.record.fields
        calls = example.oracle.episode.calls
        inputs = [call["arguments"]["matrix"] for call in row["tool_calls"]]
        assert [call.result for call in calls] == row["tool_results"]
        assert calls[-1].result == row["answer"]
        assert inputs[1:] == [json.loads(call.result) for call in calls[:-1]]
        for call, matrix in zip(calls, inputs, strict=True):
            assert_agrees_with_sympy(call.tool, matrix, call.result)


def test_splits_share_no_problem_and_have_every_chain():
    train_rows = list(islice(rows("train"), 2600))
    val_rows = list(islice(rows("val"), 2600))
    assert {row["question"] for row in train_rows}.isdisjoint(row["question"] for row in val_rows)
    assert {tuple(call["name"] for call in row["tool_calls"]) for row in val_rows} == set(CHAINS)
    assert len(CHAINS) == 13


@pytest.mark.parametrize(
    ("episode", "reward", "accuracy"),
    [
        (Episode((GOOD_CALL, GOOD_CALL, RIGHT_ANSWER)), 1, 1),
        (Episode((GOOD_CALL, GOOD_CALL, WRONG_ANSWER)), 0.1667, 0),
        (Episode((GOOD_CALL, FAILED_CALL, GOOD_CALL, RIGHT_ANSWER)), 0.8889, 1),
        (Episode((GOOD_CALL, GOOD_CALL, RIGHT_ANSWER), stopped=True), -1, 0),
        (Episode((RIGHT_ANSWER,)), -0.3, 0),
        (Episode((FAILED_CALL, RIGHT_ANSWER)), 1.1 / 1.2, 0),
        (Episode((GOOD_CALL,) * 9 + (Turn("-2"),)), (0.075 + 0.1 - 0.3) / 1.2, 0),
    ],
)
def test_an_episode_is_rewarded_for_its_answer_and_its_calls(episode, reward, accuracy):
    record = task_record("linear_algebra", "-2.0", tool_calls=[{"name": "determinant"}] * 2)
    scores = LinearAlgebra().score_episode(episode, record)
    assert scores["overall"] == pytest.approx(reward, abs=1e-4)
    assert scores["accuracy"] == accuracy


@pytest.mark.parametrize(
    ("answer", "correct"),
    [
        ("[[1.0000001, 2]]", 1),
        ("[[1], [2]]", 0),
        ("[1, 2]", 0),
        ("[[1, 1+1]]", 0),
        pytest.param("[" * 10**5, 0, id="deeply nested"),
        ("[[1, NaN]]", 0),
    ],
)
def test_answers_are_read_and_never_executed(answer, correct):
    episode = Episode((GOOD_CALL, Turn(f"<answer>{answer}</answer>")))
    assert LinearAlgebra().score_episode(episode, task_record("linear_algebra", [[1, 2]]))["correct"] == correct
