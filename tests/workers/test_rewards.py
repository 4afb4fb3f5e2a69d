"""Reward functions in every convention: their arguments, their results, and their failures."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, RobertaConfig, RobertaForSequenceClassification

from orarl.errors import InputError
from orarl.runtime import refusals
from orarl.types import Episode, Record, Turn
from orarl.workers.rewards.functions import Failure, Response
from tests.helpers.reward_calls import FIELDS, RECORD, kinds, open_rewards, score


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("native", {"overall": 1}),
        ("other_names", {"overall": 1}),
        ("prompt_first", {"overall": 1}),
        ("only_argument", {"overall": 1}),
        ("compute_score", {"overall": 1, "score": 1, "index": 7}),
        ("trl_style", {"overall": 3}),
        ("easyr1_style", {"overall": 1, "format": 0.1}),
        ("typed_list", {"overall": 1}),
        ("tests.user_rewards:native", {"overall": 1}),
    ],
)
def test_every_convention_works_unchanged(name, expected):
    right, wrong = score([name], ["yes", "no"])
    assert right == expected
    assert wrong["overall"] == 0


def test_trl_rewards_get_messages_for_chat_prompts():
    record = Record("row", [{"role": "user", "content": "Say yes."}], "yes", "custom", FIELDS)
    assert kinds(score(["trl_style"], ["yes", "no"], record)) == [3, 0]


def test_verls_batched_function_gets_one_call_with_four_lists():
    outcomes = score(["verl_batch"], ["yes", "no"])
    assert kinds(outcomes) == [1, 0]
    assert [outcome["rows"] for outcome in outcomes] == [2, 2]


def test_a_weighted_sum_with_arguments_in_processes():
    (outcome,) = score(["task", "native", "trl_style"], ["yes"], weights=[1, 2, 0.5], kwargs={"bonus": 1}, processes=1)
    assert outcome == {"overall": 6.5, "task/overall": 1, "native/overall": 2, "trl_style/overall": 3}


def test_an_argument_that_a_record_cannot_fill_is_refused():
    with pytest.raises(InputError, match="'level'.*row 2"):
        score(["trl_style"], [], Record("row 2", "?", "yes", "custom"))


def test_a_keyword_argument_that_no_function_takes_is_refused():
    with pytest.raises(InputError, match="reward.kwargs.bonsu"):
        score(["native"], [], kwargs={"bonsu": 1})


@pytest.mark.parametrize(
    "function",
    [
        lambda answer, response: response == answer,
        lambda ground_truth, prompt, completion, **fields: completion == ground_truth,
        lambda output, answer: output == answer,
        lambda *, response, answer: response == answer,
        lambda response, answer, bonus=0, /: response == answer,
        lambda **given: given["response"] == given["answer"],
    ],
)
def test_arguments_are_bound_by_name_in_any_order(function):
    assert kinds(score([function], ["yes", "no"])) == [1, 0]


@pytest.mark.parametrize(
    "function",
    [lambda completion, answer: completion == answer, lambda response, completion: response == completion],
)
def test_completion_is_the_response_unless_the_function_also_takes_response(function):
    record = Record("row", "Say yes.", "yes", "custom", {"completion": "yes"})
    assert kinds(score([function], ["yes", "no"], record)) == [1, 0]


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda prompt, answer: 1, "prompt, answer"),
        (lambda gold, predicted: 1, "gold, predicted"),
        (lambda query, reply, answer: 1, "query, reply, answer"),
        (lambda query, level, answer: 1, "query, level, answer"),
        (lambda level: 1, "level"),
        (lambda response, question: 1, "'question'"),
    ],
)
def test_a_name_that_would_have_to_be_guessed_is_refused(function, named):
    with pytest.raises(InputError, match=named):
        score([function], [])


def test_where_that_refusal_is_waived_the_response_and_the_label_go_by_position():
    with refusals.waiving(True) as waived:
        outcomes = score([lambda predicted, gold: predicted in gold], ["y", "yes?"])
    assert kinds(outcomes) == [1, 0]
    assert "predicted, gold" in waived[0]


def test_each_failure_has_its_kind():
    outcomes = score(["unruly"], ["raise", "none", "nan", "text", "fine"])
    assert kinds(outcomes) == ["error", "invalid", "invalid", "invalid", 1]
    assert "unruly raised KeyError: 'oops'" in outcomes[0].detail


def test_numpy_components_become_plain_numbers_and_other_values_are_dropped():
    (outcome,) = score(["unruly"], ["dict"])
    assert outcome["overall"] == 0.5
    assert set(json.loads(json.dumps(outcome))) == {"overall", "pid"}


@pytest.mark.slow
def test_a_stuck_or_dying_grader_is_replaced_and_queue_time_does_not_count():
    slow = ["slow"] * 7  # Together they take longer than the time limit.
    outcomes = score(["unruly"], ["loop", "exit", *slow, "dict"], processes=1, timeout_s=2)
    assert kinds(outcomes) == ["timeout", "error", 1, 1, 1, 1, 1, 1, 1, 0.5]
    assert not psutil.pid_exists(int(outcomes[-1]["pid"]))
    assert not [child for child in psutil.Process().children() if "spawn_main" in " ".join(child.cmdline())]


def test_maths_is_graded_when_the_caller_is_not_the_main_thread():
    record = Record("row", "Half?", "0.5", "math")
    with ThreadPoolExecutor(1) as thread:
        outcomes = thread.submit(score, ["task"], [r"\boxed{1/2}", "3"], record, processes=1).result()
    assert kinds(outcomes) == [1, 0]


def test_async_rewards_run_together_up_to_the_limit_and_time_out():
    *in_flight, stuck = kinds(score(["concurrent"], ["x"] * 9 + ["loop"], concurrency=4, timeout_s=1))
    assert max(in_flight) == 4
    assert stuck == "timeout"


@pytest.mark.slow
def alphabetical_ranks(texts):
    return [sorted(texts).index(text) + 1 for text in texts]


@pytest.mark.parametrize("error", [ConnectionError, ValueError])
def test_a_batch_that_failed_is_tried_again_whole(error):
    calls = []

    def rank(completions):
        calls.append(completions)
        if len(calls) == 1:
            raise error
        return alphabetical_ranks(completions)

    assert kinds(score([rank], ["c", "a", "b"])) == [3, 1, 2]
    assert calls == [["c", "a", "b"]] * 2


def test_a_response_that_breaks_its_batch_fails_and_the_others_are_ranked_together():
    def rank_by_first_letter(completions):
        return alphabetical_ranks([text[0] for text in completions])

    assert kinds(score([rank_by_first_letter], ["c", "", "a", "b"])) == [3, "error", 1, 2]


def test_a_reward_that_takes_only_single_responses_of_a_batch_is_down():
    with open_rewards(lambda completions: [1.0]) as rewards:
        outcomes = rewards.score([Response(text, [1], RECORD) for text in "ab"])
        assert kinds(outcomes) == ["invalid", "invalid"]
        assert rewards.is_down([RECORD])


@pytest.mark.parametrize("nothing", [None, float("nan"), torch.tensor(float("nan"))])
def test_a_trl_reward_that_does_not_apply_is_left_out_of_the_sum(nothing):
    assert kinds(score([lambda completions: [nothing, 2], "task"], ["yes", "yes"])) == [1, 3]


def test_a_response_that_no_reward_applies_to_has_no_score():
    assert kinds(score(["only_level", "native"], ["yes"])) == [1]
    assert kinds(score(["only_level"], ["yes"])) == ["invalid"]


def test_a_trl_reward_gets_every_turn_of_an_episode():
    received = []

    def reward(completions):
        received.extend(completions)
        return [1]

    second_call = Turn("", "add", "Error: no", failed=True, arguments={})
    first_turn = Turn("Let me add.\n<tool_call>...", "add", "3", more=(second_call,), arguments={"a": 1})
    with open_rewards(reward) as rewards:
        rewards.score([Response("It is 3.", [1], RECORD, Episode((first_turn, Turn("It is 3."))))])

    tool_calls = [
        {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}},
        {"type": "function", "function": {"name": "add", "arguments": {}}},
    ]
    assert received[0] == [
        {"role": "assistant", "content": "Let me add.", "tool_calls": tool_calls},
        {"role": "tool", "name": "add", "content": "3"},
        {"role": "tool", "name": "add", "content": "Error: no"},
        {"role": "assistant", "content": "It is 3."},
    ]


@pytest.fixture
def roberta(model_dir, tmp_path):
    """Save a reward model whose tokenizer, as many do, states no length limit."""
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = RobertaConfig(vocab_size=len(tokenizer), max_position_embeddings=514, num_labels=1, **shape)
    RobertaForSequenceClassification(config).save_pretrained(tmp_path)
    return tmp_path


def test_a_long_prompt_is_cut_to_the_positions_that_roberta_can_use(roberta):
    (outcome,) = score([f"model:{roberta}"], ["red"], Record("row", "cat " * 700, None, "custom"))
    assert not isinstance(outcome, Failure)


def test_a_reward_model_whose_head_is_stored_under_another_name_is_refused(roberta):
    weights = load_file(roberta / "model.safetensors")
    renamed = {name.replace("classifier.", "value_head."): tensor for name, tensor in weights.items()}
    save_file(renamed, roberta / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="classifier.dense.*value_head"):
        open_rewards(f"model:{roberta}")
