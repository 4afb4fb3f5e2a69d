"""Episodes of `env.agent`: the user's own loop, which talks to the policy through the OpenAI API."""

import base64
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import orarl
from orarl.algorithm.episode_rows import add_further_rows
from orarl.errors import InputError
from orarl.jobs.evaluate import evaluate
from orarl.trainer.run.settings import load_config
from tests.helpers import tiny, tiny_agent, tiny_vision
from tests.helpers.runs import assert_same_training, assert_same_weights, groups, series
from tests.helpers.tiny_agent import AGENTS, FRAMEWORK_AGENT, with_agent
from tests.user_agents import ECHO, user

PICTURES = ("a.png", "c.png")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_agent.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A model that calls no tools."""
    return tiny_agent.save_model(tmp_path_factory.mktemp("talker"), calls=[])


def evaluate_agent(model, folder, function, rows, *settings):
    """Play one episode on each row, and return the predictions."""
    records = tiny.write_jsonl(folder / "records.jsonl", [{"prompt": "Go."} | row for row in rows])
    common = f"model.path={model}", f"env.agent={AGENTS}:{function}", f"data.val_files={records}"
    evaluate(load_config([*common, f"trainer.output_dir={folder / 'out'}", *settings], train=False))
    return [json.loads(line) for line in (folder / "out" / "predictions.jsonl").read_text().splitlines()]


def send(model, folder, requests, *settings):
    """Return what the openai client got for each of these requests of one episode."""
    file = folder / "responses.json"
    evaluate_agent(model, folder, "sends", [{"requests": json.dumps(requests), "file": str(file)}], *settings)
    return json.loads(file.read_text())


def content(completion):
    return completion["choices"][0]["message"].get("content", "")


def assistant(text):
    return {"role": "assistant", "content": text}


def logged_row(prompt):
    """Return a record with a log of `two_contexts`: two calls that extend one another, and a third."""
    first = [user(prompt), assistant("hh")]
    second = [*first, user("Go on."), assistant("hoh")]
    return {"prompt": prompt, "demonstration": [first, second, [user("Sum up 3 letters."), assistant("h")]]}


def test_separate_contexts_train_as_on_the_padded_path_and_resume_to_the_same_weights(train, talker, tmp_path):
    settings = with_agent(tmp_path, talker)
    run = train(*settings)
    assert_same_training(run, train(*settings, "actor.share_prefix=false"))
    assert max(series(run, "rollout/logprob_gap")) < 1e-4

    train(*settings, "trainer.steps=1", folder="parts")
    assert_same_weights(train(*settings, "env.concurrency=3", folder="parts"), run)

    evaluation = orarl.score(run.path / "model", tmp_path / "agent.jsonl", output_dir=tmp_path / "evaluation")
    assert evaluation["score"] == series(run, "val/score")[-1]


def test_an_episode_is_one_row_until_the_update_where_its_contexts_share_the_advantage(talker, tmp_path):
    settings = {"env.agent": f"{AGENTS}:two_contexts", "rollout.n": 4, "trainer.steps": 1}
    records = [{"prompt": "Go."}, {"prompt": "Go!"}]
    with orarl.Trainer(talker, records * 2, algorithm="grpo", output_dir=tmp_path, settings=settings) as trainer:
        episodes = trainer.advantages(trainer.score(trainer.rollout(records)))
    rows = add_further_rows(episodes)

    assert len(episodes) == 2 * 4
    parents = [index for index, further in enumerate(episodes.non_tensor_batch["further_rows"]) for _ in further]
    assert len(rows) == len(episodes) + len(parents)
    assert set(parents) == set(range(len(episodes)))
    first_advantages = rows.batch["advantages"][:, 0]
    assert first_advantages[len(episodes) :].tolist() == pytest.approx(first_advantages[parents].tolist())
    assert first_advantages.abs().max() > 0


def test_supervised_steps_on_logs_have_the_loss_of_transformers_on_each_logged_turn(train, talker, tmp_path):
    records = tiny.write_jsonl(tmp_path / "logs.jsonl", [logged_row("Go.")])
    run = train(
        *with_agent(tmp_path, talker),
        f"data.train_files={records}",
        "data.val_files=null",
        "algorithm=sft",
        "data.prompts_per_step=1",
        "trainer.steps=1",
    )

    plain = AutoModelForCausalLM.from_pretrained(talker)
    tokenizer = AutoTokenizer.from_pretrained(talker)
    losses = []
    for *messages, turn in logged_row("Go.")["demonstration"]:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        response = tokenizer.encode(turn["content"] + "<eot>")
        logits = plain(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(response), reduction="none"))
    assert series(run, "actor/loss") == pytest.approx([torch.cat(losses).mean().item()], rel=1e-4)


def test_a_log_joins_its_group_as_the_oracle_and_one_that_the_agent_does_not_follow_is_reported(
    train, talker, tmp_path
):
    too_short = logged_row("Go!") | {"demonstration": logged_row("Go!")["demonstration"][:2]}
    records = tiny.write_jsonl(tmp_path / "logs.jsonl", [logged_row("Go."), too_short])
    settings = f"data.train_files={records}", "data.val_files=null", "data.prompts_per_step=2", "trainer.steps=1"

    run = train(*with_agent(tmp_path, talker), "algorithm=orarl", *settings)

    (oracle,) = [row for group in groups(run) for row in group["rows"] if row["oracle"]]
    assert [turn["text"] for turn in oracle["episode"]["turns"]] == ["hh", "hoh", "h"]
    assert [turn["request"] for turn in oracle["episode"]["turns"]][1:] == ["user: Go on.", "user: Sum up 3 letters."]
    assert oracle["reward"] == pytest.approx(5 / 7)
    (reported,) = map(json.loads, (run.path / "rows_without_oracle.jsonl").read_text().splitlines())
    assert "logs.jsonl line 2" in reported["row"]
    assert "more calls than the 2" in reported["row"]


def test_an_agent_of_a_framework_calls_its_tool_and_trains_as_on_the_padded_path(train, model, tmp_path):
    settings = [*with_agent(tmp_path, model, FRAMEWORK_AGENT), "trainer.steps=1", "data.val_files=null"]
    run = train(*settings)
    assert_same_training(run, train(*settings, "actor.share_prefix=false"))
    assert max(series(run, "rollout/logprob_gap")) < 1e-4
    assert max(row["reward"] for group in groups(run) for row in group["rows"]) > 1


def test_an_agent_that_fails_costs_only_its_episode(talker, tmp_path):
    ways = ["well", "hang", "raise", "exit", "no call", "return a dict", "well"]
    rows = [{"prompt": f"Go {index}.", "how": how} for index, how in enumerate(ways)]

    predictions = evaluate_agent(talker, tmp_path, "unruly", rows, "env.timeout_s=4")

    assert [prediction["reward"]["overall"] for prediction in predictions] == [1, 0, 0, 0, 0, 0, 1]
    failures = [prediction["episode"]["failure"] for prediction in predictions[1:-1]]
    for failure, cause in zip(failures, ["env.timeout_s=4", "KeyError", "ended", "no call", "'text'"], strict=True):
        assert cause in failure


def test_the_text_that_an_agent_returns_is_what_the_reward_and_predict_get(talker, tmp_path):
    (prediction,) = evaluate_agent(talker, tmp_path, "final_text", [{"answer": "I say"}], "data.task=extractive_qa")
    assert prediction["response"].startswith("I say ")
    assert prediction["reward"]["overall"] > 0
    texts = orarl.generate(talker, ["Go."], settings={"env.agent": f"{AGENTS}:final_text"})
    assert texts == [prediction["response"]]


def test_64_agents_wait_at_the_same_time(talker, tmp_path):
    (tmp_path / "waiting").mkdir()
    rows = [{"prompt": f"Go {index}.", "folder": str(tmp_path / "waiting"), "count": 64} for index in range(64)]
    predictions = evaluate_agent(talker, tmp_path, "gathers", rows)
    assert [prediction["reward"]["overall"] for prediction in predictions] == [1] * 64


def test_calls_that_an_agent_makes_at_once_are_all_answered(talker, tmp_path):
    (prediction,) = evaluate_agent(talker, tmp_path, "at_once", [{}])
    assert sorted(turn["request"] for turn in prediction["episode"]["turns"]) == [f"user: Part {n}." for n in range(3)]


def test_the_key_of_an_episode_that_has_ended_is_refused(talker, tmp_path):
    rows = [{"prompt": prompt, "file": str(tmp_path / "key")} for prompt in ("Go.", "Go!")]
    predictions = evaluate_agent(talker, tmp_path, "reuses_key", rows, "env.concurrency=1")
    assert sorted(prediction["reward"]["overall"] for prediction in predictions) == [200, 401]


def test_streams_limits_and_stop_strings_are_honoured(talker, tmp_path):
    limit = {"max_tokens": 5}
    plain, streamed, warm, shorter = send(
        talker, tmp_path, [limit, limit | {"stream": True}, limit | {"temperature": 2}, {"max_completion_tokens": 2}]
    )
    assert plain["choices"][0]["finish_reason"] == "length"
    assert plain["usage"]["completion_tokens"] == 5
    assert content(streamed) == content(plain)
    assert streamed["usage"] == plain["usage"]
    assert content(warm) == content(plain)  # The run's sampling settings apply, and evaluation is greedy.
    assert content(shorter) == content(plain)[:2]

    (stopped,) = send(talker, tmp_path, [limit | {"stop": [content(plain)[:2]]}])
    assert content(stopped) == ""
    assert stopped["choices"][0]["finish_reason"] == "stop"
    assert stopped["usage"]["completion_tokens"] == 2


def test_a_tool_call_arrives_in_openais_form_also_in_a_stream(tmp_path):
    caller = tiny_agent.save_model(tmp_path / "caller", calls=tiny_agent.CALLS[:1], likely=())
    request = {"tools": [ECHO], "max_tokens": 1}
    for completion in send(caller, tmp_path, [request, request | {"stream": True, "max_tokens": 1}]):
        (tool_call,) = completion["choices"][0]["message"]["tool_calls"]
        assert tool_call["function"]["name"] == "echo"
        assert json.loads(tool_call["function"]["arguments"]) == {"times": 1}


def test_a_request_that_cannot_be_honoured_gets_an_api_error_that_names_the_cause(talker, tmp_path):
    def with_image(url):
        return {"messages": [user([{"type": "image_url", "image_url": {"url": url}}])]}

    refused = {
        "n": {"n": 2},
        "tool_choice": {"tools": [ECHO], "tool_choice": "required"},
        "response_format": {"response_format": {"type": "json_object"}},
        "max_tokens": {"max_tokens": 0},
        "not fetched": with_image("file:///a.png"),
        "takes no images": with_image("data:image/png;base64,AAAA"),
        "rollout.max_new_tokens": {"messages": [user("Go. " * 100)]},
        "key is wrong": {"api_key": "guessed"},
    }
    settings = "rollout.max_new_tokens=100", "tools.max_turns=10"
    *errors, answered = send(talker, tmp_path, [*refused.values(), {"max_tokens": 1}], *settings)

    assert [error["status"] for error in errors] == [400] * 7 + [401]
    for cause, error in zip(refused, errors, strict=True):
        assert cause in error["message"]
    assert answered["usage"]["completion_tokens"] == 1


def test_images_reach_the_model_and_train_as_on_the_padded_path(train, tmp_path):
    tiny_vision.write_rows(tmp_path)
    seer = tiny_vision.save_model(tmp_path / "seer", "qwen3_vl")
    urls = [f"data:image/png;base64,{base64.b64encode((tmp_path / name).read_bytes()).decode()}" for name in PICTURES]
    records = tiny.write_jsonl(tmp_path / "pictures.jsonl", [{"prompt": f"Go {n}.", "urls": urls} for n in range(4)])
    settings = [
        *with_agent(tmp_path, seer, f"{AGENTS}:looks"),
        f"data.train_files={records}",
        "data.val_files=null",
        "trainer.steps=1",
    ]
    run = train(*settings)
    assert_same_training(run, train(*settings, "actor.share_prefix=false"))
    assert max(series(run, "rollout/logprob_gap")) < 1e-4


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        (f"env.agent={AGENTS}:no_arguments", "env.agent=.*no_arguments"),
        (f"tools.functions={tiny_agent.TOOLS}:echo", "tools.functions"),
        ("reference.kl_reward_coef=0.1", "reference.kl_reward_coef"),
    ],
)
def test_what_an_agent_cannot_run_with_is_named_before_step_one(train, talker, tmp_path, setting, named):
    with pytest.raises(InputError, match=named):
        train(*with_agent(tmp_path, talker), setting)
