"""Rewards that fail, and the figures that validation and evaluation publish."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from orarl import plugins
from orarl.config.loading import load_config
from orarl.errors import InputError, RunError
from orarl.jobs.inference import jobs
from orarl.serving import model_inputs
from orarl.trainer.logs.summary import evaluation_summary, run_summary
from orarl.types import Record
from orarl.workers.rewards.functions import task_reward
from orarl.workers.rewards.pool import RewardPool
from tests.helpers import tiny, tiny_agent
from tests.helpers.runs import assert_same_weights, groups, rewards, series
from tests.helpers.scoring import kinds, score


@pytest.fixture
def faults(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_FAULTS", str(tmp_path / "faults"))
    return tmp_path / "faults"


@pytest.fixture
def evaluate(tmp_path):
    def run(model, rows, *overrides):
        path = rows if not isinstance(rows, list) else tiny.write_jsonl(tmp_path / "eval.jsonl", rows)
        own = [f"model.path={model}", f"data.val_files={path}", f"trainer.output_dir={tmp_path / 'eval'}"]
        return jobs.evaluate(load_config([*own, "reward.processes=0", *overrides], train=False))

    return run


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("reward", ["needs_three_words", "needs_three_words_each"])
@pytest.mark.parametrize("method", ["orarl", "grpo"])
def test_a_reply_that_breaks_the_reward_ranks_last_and_counts_in_the_mean(train, reward, method):
    run = train(rewards(reward), f"algorithm={method}", "trainer.steps=1")
    rows = [row for group in groups(run) for row in group["rows"] if not row["oracle"]]
    sound = [row for row in rows if len(row["response"].split()) == 3]
    assert 0 < len(sound) < 16 and series(run, "reward/failures") == [32 - len(sound)]
    assert [row["reward"] for row in rows] == [0.5 * (row in sound) for row in rows]
    assert series(run, "reward/mean") == [len(sound) / 64] and series(run, "actor/grad_norm")[0] > 0
    replies = lines(run.samples("val", 1))
    assert series(run, "val/score")[-1] == pytest.approx(sum(len(r["response"].split()) == 3 for r in replies) / 14)


def test_it_ranks_below_negative_rewards_too_and_oracles_teach_when_every_sample_breaks(train):
    run = train(rewards("needs_three_words", "brevity"), "reward.weights=[1,20]", "trainer.steps=1")
    rows = [row for group in groups(run) for row in group["rows"]]
    sound, broken = ([r["reward"] for r in rows if (len(r["response"].split()) == 3) == fine] for fine in (True, False))
    assert max(broken) < min(sound) < 0
    run = train(rewards("broken"), "trainer.steps=1")
    assert series(run, "reward/mean") == [0] and series(run, "actor/grad_norm")[0] > 0


def test_time_outs_and_a_busy_judge_are_tried_again(faults):
    expected = score(["judge"], ["a", "b"])
    faults.write_text("hang\nbusy\nbusy")
    assert score(["judge"], ["a", "b"], processes=1, timeout_s=2) == expected and not faults.read_text()


def test_trls_none_leaves_that_function_out():
    assert kinds(score(["only_level", "native"], ["yes"])) == [1] and kinds(score(["only_level"], ["yes"])) == [
        "invalid"
    ]


@pytest.mark.parametrize("garbles", ["", "yes"])
def test_a_validation_that_the_judge_fails_on_has_no_score_and_picks_no_best(
    train, evaluate, faults, tmp_path, monkeypatch, garbles
):
    monkeypatch.setenv("JUDGE_GARBLES", garbles)
    rows = [row | {"prompt": "user " * (n < 6) + row["prompt"]} for n, row in enumerate(tiny.rows(8))]
    settings = rewards("judge"), f"data.val_files={tiny.write_jsonl(tmp_path / 'v.jsonl', rows)}", "trainer.val_every=1"
    faults.write_text("*user")
    run = train(*settings, folder="run")
    assert series(run, "val/failures") == [6] * 4 and not series(run, "val/score") and run.checkpoints.best() is None
    assert "val/score: none" in run_summary(run)
    with pytest.raises(RunError, match="failed on 6 answers, so there is no score"):
        evaluate(run.path / "model", rows)
    assert not (tmp_path / "eval" / "evaluation.json").exists()
    faults.unlink()
    assert series(train(*settings, folder="run"), "val/score") == series(train(*settings), "val/score")[-1:]
    assert not series(run, "val/failures/error")[3:]


def test_an_oracle_whose_call_fails_at_the_start_does_not_keep_the_run_from_resuming(train, faults, caplog):
    faults.write_text(f"*{tiny.rows()[3]['prompt']}")
    settings = rewards("judge"), "data.shuffle=false", "sampler.task_ids=[0,1,2,4,5,6,7,8,3]"
    train(*settings, "trainer.steps=2", folder="run")
    assert "1 without: oracle cannot be scored" in caplog.text
    faults.unlink()
    assert_same_weights(train(*settings, folder="run"), train(*settings))


@pytest.mark.parametrize(
    ("settings", "right"),
    [
        ([rewards("half", "half", "half", "native")], None),
        ([rewards("constant")], None),
        ([rewards("task", "constant")], 0),
        ([rewards("half", "half", "half", "native"), "reward.verdict=native"], 0),
        ([rewards("native", "constant"), "reward.verdict=constant"], 1),
        ([rewards("constant"), "reward.verdict=constant"], 1),
    ],
)
def test_right_is_the_tasks_verdict_or_the_named_one_and_a_score_is_no_percentage(evaluate, model_dir, settings, right):
    result = evaluate(model_dir, tiny.rows(4), "rollout.max_new_tokens=6", *settings)
    assert result["score"] >= 1 and result.get("greedy_pass@1") == right
    assert f" {result['score']:.3f} " in evaluation_summary(result).splitlines()[-1]


@pytest.mark.parametrize(
    ("reply", "points"),
    [("3 * 6 = 18. But we still have to subtract the", 0), ("Answer: 18", 0), (r"So 18, that is \boxed{18", 0)]
    + [(r"\boxed{18}. Let us che", 1), ("#### 18\nNext, we", 1)],
)
def test_a_cut_off_reply_scores_only_an_answer_that_it_finished(reply, points):
    assert task_reward(reply, Record("row", "?", "18", "math"), None, truncated=True)["overall"] == points


def test_cut_off_replies_reach_the_reward_as_such_and_are_counted(train, tmp_path):
    (tmp_path / "own.py").write_text("def score(response, truncated):\n    return truncated\n")
    run = train(f"reward.function={tmp_path}/own.py:score", "algorithm=grpo", "trainer.steps=1")
    assert series(run, "reward/mean") == series(run, "rollout/truncated_share") != [0]
    assert series(run, "val/score") == series(run, "val/truncated_share") and max(series(run, "val/score")) > 0


def test_every_source_has_a_key_of_its_own_but_a_url_per_record_makes_none(train, tmp_path):
    def counts(sources):
        rows = [row | {"source": source} for row, source in zip(tiny.rows(len(sources)), sources, strict=True)]
        run = train(f"data.val_files={tiny.write_jsonl(tmp_path / 'v.jsonl', rows)}", "trainer.steps=1")
        return {key[9:]: value for key, value in run.history()[0].items() if key.startswith("val/rows/")}

    found = counts(["数学", *["语文"] * 2, *["C++"] * 3, *["C#"] * 4])
    assert sorted(found.values()) == [1, 2, 3, 4] and (found["数学"], found["语文"]) == (1, 2)
    assert counts(["quiz", "quiz", *(f"https://example.org/{n}" for n in range(70))]) == {"QUIZ": 2}


def test_an_export_is_prompted_stopped_and_scored_as_in_validation(train, evaluate, tmp_path):
    rows = [{"prompt": row["prompt"], "answer": row["answer"], "question_type": "Temporal"} for row in tiny.rows(7)]
    path = tiny.write_jsonl(tmp_path / "v.jsonl", rows)
    own = (
        "rollout.stop=[red,one,two,cat]",
        "data.task=extractive_qa",
        rewards("task", "brevity"),
        "reward.weights=[1,3]",
    )
    run = train(f"data.val_files={path}", *own)
    replies, model = [line["response"] for line in lines(run.samples("val", 3))], run.path / "model"
    assert evaluate(model, path)["score"] == series(run, "val/score")[-1]
    assert evaluate(model, path, "rollout.stop=[]")["score"] != series(run, "val/score")[-1]
    assert evaluate(model, path, "reward.function=task")["settings"]["reward.weights"] == []
    plain, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    for row, reply in zip(rows, replies, strict=True):
        inputs = model_inputs(model, row)
        ids = plain.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(ids, skip_special_tokens=True) == reply


def test_an_exports_limit_is_for_the_tasks_that_it_had(train, evaluate):
    model = train("trainer.steps=1").path / "model"
    box = {"prompt": "say", "answer": [1, 2, 30, 40], "task": "spatial_grounding"}
    limits = evaluate(model, [*tiny.rows(1), box])["max_new_tokens_by_task"]
    assert limits == {"extractive_qa": 6, "spatial_grounding": 64}
    assert [model_inputs(model, row)["max_new_tokens"] for row in (*tiny.rows(1), box)] == [6, 64]


def test_an_export_keeps_its_tools_and_anothers_export_runs_no_code_unasked(train, evaluate, tmp_path, monkeypatch):
    settings = tiny_agent.settings(tmp_path, tiny_agent.save_model(tmp_path / "agent"))
    run = train(*settings, "trainer.steps=1")
    model, path = run.path / "model", tmp_path / "calls.jsonl"
    evaluate(model, path)
    assert lines(tmp_path / "eval" / "predictions.jsonl") == lines(run.samples("val", 1))
    monkeypatch.setenv("ORARL_CACHE", str(tmp_path / "a colleague's cache"))
    with pytest.raises(InputError, match="validated with tools.functions=.*not run unasked"):
        evaluate(model, path)
    assert evaluate(model, path, "model.trust_remote_code=true")["score"] == series(run, "val/score")[-1]
    served = AutoTokenizer.from_pretrained(model).decode(model_inputs(model, {"prompt": "?"})["input_ids"][0])
    assert "Say a word several times." in served


def test_an_exports_template_does_not_think_if_training_did_not(train, tmp_path):
    thinking = tiny.TEMPLATE.replace("if enable_thinking", "if enable_thinking is not defined or enable_thinking")
    first = train(f"model.path={tiny.save_model(tmp_path / 'thinks', template=thinking)}", "trainer.steps=1")
    second = train(
        f"model.path={first.path / 'model'}", "+data.chat_template_kwargs.enable_thinking=true", "trainer.steps=1"
    )

    def ending(run, **options):
        tokenizer, chat = AutoTokenizer.from_pretrained(run.path / "model"), [{"role": "user", "content": "say"}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **options)
        return text.removeprefix("<s>user say <eot> ")

    assert [ending(first), ending(first, enable_thinking=True), ending(second)] == [
        "assistant ",
        *["assistant now "] * 2,
    ]


def test_merging_keeps_a_small_adapter_that_was_trained_in_bfloat16(train, evaluate, tmp_path):
    start = tiny.save_model(tmp_path / "start", dtype=torch.bfloat16)
    run = train(f"model.path={start}", "model.dtype=bfloat16", "model.lora_rank=2", "actor.lr=2e-6")
    base, merged = AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32), run.path / "model"
    name = "model.layers.0.mlp.up_proj.weight"
    before = base.state_dict()[name].clone()
    learned = PeftModel.from_pretrained(base, run.path / "adapter").merge_and_unload().state_dict()[name] - before
    exported = AutoModelForCausalLM.from_pretrained(merged).state_dict()[name] - before
    assert (exported - learned).norm() < 0.01 * learned.norm()
    assert evaluate(merged, tiny.rows(1))["settings"]["model.dtype"] == "float32"


def test_two_evaluations_leave_two_results_each_with_its_settings(evaluate, model_dir, tmp_path):
    for limit in (2, 5, 5):
        evaluate(model_dir, tiny.rows(3), f"validation.max_new_tokens={limit}")
    results = sorted((tmp_path / "eval").iterdir())
    names = ["evaluation.1.json", "evaluation.json", "predictions.1.jsonl", "predictions.jsonl"]
    assert [path.name for path in results] == names
    assert [json.loads(path.read_text())["settings"]["validation.max_new_tokens"] for path in results[:2]] == [2, 5]
    assert len({load_config([f"validation.max_new_tokens={n}"], train=False).trainer.output_dir for n in (2, 5)}) == 2


def test_replies_are_scored_as_they_end_and_each_only_once(train, monkeypatch):
    waiting, score = [], RewardPool.score
    monkeypatch.setattr(
        RewardPool,
        "score",
        lambda self, *a: waiting.append(sum(map(len, self.early_calls.values()))) or score(self, *a),
    )
    settings = rewards("noted"), "algorithm=grpo", "trainer.steps=1", "validation.before_training=false"
    run = train(*settings)
    assert waiting == [32, 7] and len(plugins.load_module(settings[0][17:-1], "").CALLS) == 39
    assert all(row["reward"] == len(row["response"]) for group in groups(run) for row in group["rows"])


def test_with_dynamic_sampling_the_highest_reward_is_that_of_all_draws_and_no_maxent_is_logged(train):
    settings = "algorithm=grpo", "algorithm.dynamic_sampling=true", "algorithm.allow_short_batch=true"
    run = train(rewards("rare"), *settings, "trainer.steps=1", "rollout.n=2", "data.val_files=null")
    assert series(run, "refill/draws")[0] > 2
    assert series(run, "reward/max") == [1]
    assert not [name for name in run.history()[-1] if name.startswith("maxent/")]
