import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, RobertaConfig, RobertaForSequenceClassification

from orarl.errors import InputError
from orarl.plugins import Inline
from orarl.runtime import refusals
from orarl.types import Episode, Record, Turn
from orarl.workers.rewards.functions import Failure, Response
from orarl.workers.rewards.routing import Rewards
from orarl.workers.rewards.settings import RewardConfig
from tests.helpers.runs import ROOT

FIELDS = {"level": 3, "data_source": "quiz", "extra_info": {"index": 7}}
RECORD = Record("quiz.jsonl line 1", "Say yes.", "yes", "extractive_qa", FIELDS)


def score(names, texts, record=RECORD, **settings):
    references = [name if ":" in name or name == "task" else f"{ROOT}/tests/user_rewards.py:{name}" for name in names]
    with closing(Rewards(RewardConfig(function=references, **{"processes": 0} | settings))) as pool:
        pool.check([record])
        return pool.score([Response(text, [1], record) for text in texts])


def rewards_of(*functions, **settings):
    references = [Inline(function) if callable(function) else function for function in functions]
    return closing(Rewards(RewardConfig(function=references, **{"processes": 0} | settings)))


def score_with(function, texts, record=RECORD):
    with rewards_of(function) as rewards:
        rewards.check([record])
        return kinds(rewards.score([Response(text, [1], record) for text in texts]))


def kinds(outcomes):
    return [outcome.kind if isinstance(outcome, Failure) else outcome["overall"] for outcome in outcomes]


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
    assert (right, wrong["overall"]) == (expected, 0)


def test_trl_rewards_get_messages_for_chat_prompts():
    record = Record("row", [{"role": "user", "content": "Say yes."}], "yes", "custom", FIELDS)
    assert kinds(score(["trl_style"], ["yes", "no"], record)) == [3, 0]


def test_a_weighted_sum_with_arguments_in_processes():
    (outcome,) = score(["task", "native", "trl_style"], ["yes"], weights=[1, 2, 0.5], kwargs={"bonus": 1}, processes=1)
    assert outcome == {"overall": 6.5, "task/overall": 1, "native/overall": 2, "trl_style/overall": 3}


def test_arguments_that_cannot_be_filled_or_used_fail_early():
    with pytest.raises(InputError, match="takes 'level', which row 2 does not have"):
        score(["trl_style"], [], Record("row 2", "?", "yes", "custom"))
    with pytest.raises(InputError, match="reward.kwargs.bonsu"):
        score(["native"], [], kwargs={"bonsu": 1})


def test_failures_are_named_and_numpy_extras_are_plain():
    outcomes = score(["unruly"], ["raise", "none", "nan", "text", "fine", "dict"])
    assert kinds(outcomes) == ["error", "invalid", "invalid", "invalid", 1, 0.5]
    assert outcomes[0].detail == "reward unruly raised KeyError: 'oops'"
    assert set(json.loads(json.dumps(outcomes[-1]))) == {"overall", "pid"}


@pytest.mark.slow
def test_a_stuck_or_dying_grader_is_replaced_and_queue_time_does_not_count():
    outcomes = score(["unruly"], ["loop", "exit", *["slow"] * 7, "dict"], processes=1, timeout_s=2)
    assert kinds(outcomes) == ["timeout", "error", *[1] * 7, 0.5]
    assert not psutil.pid_exists(int(outcomes[-1]["pid"]))
    assert not [child for child in psutil.Process().children() if "spawn_main" in " ".join(child.cmdline())]


def test_maths_is_graded_when_the_caller_is_not_the_main_thread():
    record, results = Record("row", "Half?", "0.5", "math"), []
    thread = threading.Thread(
        target=lambda: results.extend(score(["task"], [r"\boxed{1/2}", "3"], record, processes=1))
    )
    thread.start()
    thread.join()
    assert kinds(results) == [1, 0]


def test_async_rewards_run_together_up_to_the_limit_and_time_out():
    *finished, stuck = kinds(score(["concurrent"], ["x"] * 9 + ["loop"], concurrency=4, timeout_s=1))
    assert (max(finished), stuck) == (4, "timeout")


@pytest.mark.slow
def test_the_judge_example_against_a_local_server():
    everyone = threading.Barrier(4, timeout=20)  # only concurrent calls get past it

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            case = json.loads(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][1]["content"]
            )
            everyone.wait()
            self.send_response(500 if case["response"] == "crash" else 200)
            self.end_headers()
            verdict = {case["reference"]: "Yes.", "no": "NO"}.get(case["response"], "perhaps")
            self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        arguments = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "judge"}
        outcomes = score([f"{ROOT}/examples/llm_judge.py:judge"], ["yes", "no", "crash", "?"], kwargs=arguments)
        server.shutdown()
    assert kinds(outcomes) == [1, 0, "error", "error"]


def test_verls_batched_function_gets_one_call_with_four_lists():
    assert [(found["overall"], found["rows"]) for found in score(["verl_batch"], ["yes", "no"])] == [(1, 2), (0, 2)]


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
    assert score_with(function, ["yes", "no"]) == [1, 0]


def test_completion_is_the_response_unless_the_function_also_takes_response():
    record = Record("row", "Say yes.", "yes", "custom", {"completion": "yes"})
    assert score_with(lambda completion, answer: completion == answer, ["yes", "no"], record) == [1, 0]
    assert score_with(lambda response, completion: response == completion, ["yes", "no"], record) == [1, 0]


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
        score_with(function, [])


def test_a_run_of_an_earlier_release_still_gets_such_arguments_by_position():
    with refusals.waiving(True) as refused:
        assert score_with(lambda predicted, gold: predicted in gold, ["y", "yes?"]) == [1, 0]
    assert "predicted, gold" in refused[0]


def ranks(completions):
    return [sorted(completions).index(text) + 1 for text in completions]


@pytest.mark.parametrize("error", [ConnectionError, ValueError])
def test_a_batch_that_failed_is_tried_again_whole(error):
    calls = []

    def rank(completions):
        calls.append(completions)
        if len(calls) == 1:
            raise error
        return ranks(completions)

    assert score_with(rank, ["c", "a", "b"]) == [3, 1, 2]
    assert calls == [["c", "a", "b"]] * 2


def test_a_response_that_breaks_its_batch_fails_and_the_others_are_ranked_together():
    def rank(completions):
        return ranks([text[0] for text in completions])

    assert score_with(rank, ["c", "", "a", "b"]) == [3, "error", 1, 2]


def test_a_reward_that_takes_only_single_responses_of_a_batch_is_down():
    with rewards_of(lambda completions: [1.0]) as rewards:
        assert kinds(rewards.score([Response(text, [1], RECORD) for text in "ab"])) == ["invalid"] * 2
        assert rewards.is_down([RECORD])


@pytest.mark.parametrize("nothing", [None, float("nan"), torch.tensor(float("nan"))])
def test_a_trl_reward_that_does_not_apply_is_left_out_of_the_sum(nothing):
    with rewards_of(lambda completions: [nothing, 2], "task") as rewards:
        assert kinds(rewards.score([Response("yes", [1], RECORD)] * 2)) == [1, 3]


def test_a_trl_reward_gets_every_turn_of_an_episode():
    seen = []
    second = Turn("", "add", "Error: no", failed=True, arguments={})
    first = Turn("Let me add.\n<tool_call>...", "add", "3", more=(second,), arguments={"a": 1})
    with rewards_of(lambda completions: seen.extend(completions) or [1]) as rewards:
        rewards.score([Response("It is 3.", [1], RECORD, Episode((first, Turn("It is 3."))))])
    calls = [{"type": "function", "function": {"name": "add", "arguments": given}} for given in ({"a": 1}, {})]
    assert seen[0] == [
        {"role": "assistant", "content": "Let me add.", "tool_calls": calls},
        {"role": "tool", "name": "add", "content": "3"},
        {"role": "tool", "name": "add", "content": "Error: no"},
        {"role": "assistant", "content": "It is 3."},
    ]


@pytest.fixture
def roberta(model_dir, tmp_path):
    """Its tokenizer, as many do, states no limit."""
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
        rewards_of(f"model:{roberta}")
