"""Rewards that fail, and the figures that validation and evaluation publish."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from orarl import plugins
from orarl.errors import InputError, RunError
from orarl.jobs import evaluate as evaluate_job
from orarl.serving import model_inputs
from orarl.trainer.logs.summary import evaluation_summary, run_summary
from orarl.trainer.run.settings import load_config
from orarl.types import Record
from orarl.workers.rewards.functions import task_reward
from orarl.workers.rewards.pool import RewardPool
from tests.helpers import tiny, tiny_agent
from tests.helpers.reward_calls import score
from tests.helpers.runs import ROOT, assert_same_weights, groups, rewards, series

SAMPLES_PER_STEP = 32
VALIDATION_RECORDS = 7


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """Return the file that tells the reward `judge` which calls to fail."""
    monkeypatch.setenv("JUDGE_FAULTS", str(tmp_path / "faults"))
    return tmp_path / "faults"


@pytest.fixture
def evaluate(tmp_path):
    """Evaluate a model on a file or a list of rows. The results go to `tmp_path / "eval"`."""

    def run(model, rows, *overrides):
        path = tiny.write_jsonl(tmp_path / "eval.jsonl", rows) if isinstance(rows, list) else rows
        settings = [f"model.path={model}", f"data.val_files={path}", f"trainer.output_dir={tmp_path / 'eval'}"]
        return evaluate_job.evaluate(load_config([*settings, "reward.processes=0", *overrides], train=False))

    return run


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def training_rows(run):
    return [row for group in groups(run) for row in group["rows"]]


def has_three_words(row):
    return len(row["response"].split()) == 3


@pytest.mark.parametrize("reward", ["needs_three_words", "needs_three_words_each"])
@pytest.mark.parametrize("method", ["orarl", "grpo"])
def test_a_response_that_breaks_the_reward_ranks_last_and_counts_in_the_mean(train, reward, method):
    run = train(rewards(reward), f"algorithm={method}", "trainer.steps=1")
    samples = [row for row in training_rows(run) if not row["oracle"]]
    scorable = sum(map(has_three_words, samples))
    assert 0 < scorable < SAMPLES_PER_STEP / 2
    assert series(run, "reward/failures") == [SAMPLES_PER_STEP - scorable]
    assert [row["reward"] for row in samples] == [0.5 if has_three_words(row) else 0 for row in samples]
    assert series(run, "reward/mean") == [0.5 * scorable / SAMPLES_PER_STEP]
    assert series(run, "actor/grad_norm")[0] > 0

    scorable_in_validation = sum(map(has_three_words, read_jsonl(run.samples("val", 1))))
    assert series(run, "val/score")[-1] == pytest.approx(0.5 * scorable_in_validation / VALIDATION_RECORDS)


def test_a_response_that_breaks_the_reward_ranks_below_negative_rewards_too(train):
    run = train(rewards("needs_three_words", "brevity"), "reward.weights=[1,20]", "trainer.steps=1")
    lowest_scored = min(row["reward"] for row in training_rows(run) if has_three_words(row))
    highest_failed = max(row["reward"] for row in training_rows(run) if not has_three_words(row))
    assert lowest_scored < 0
    assert highest_failed < lowest_scored


def test_oracles_teach_when_every_sample_breaks_the_reward(train):
    run = train(rewards("broken"), "trainer.steps=1")
    assert series(run, "reward/mean") == [0]
    assert series(run, "actor/grad_norm")[0] > 0


def test_time_outs_and_a_busy_judge_are_tried_again(faults):
    expected = score(["judge"], ["a", "b"])
    faults.write_text("hang\nbusy\nbusy")
    assert score(["judge"], ["a", "b"], processes=1, timeout_s=2) == expected
    assert faults.read_text() == ""


@pytest.mark.parametrize("garbles", ["", "yes"])
def test_a_validation_that_the_judge_fails_on_has_no_score_and_picks_no_best(
    train, evaluate, faults, tmp_path, monkeypatch, garbles
):
    monkeypatch.setenv("JUDGE_GARBLES", garbles)
    rows = tiny.rows(8)
    rows[:6] = [row | {"prompt": "user " + row["prompt"]} for row in rows[:6]]
    path = tiny.write_jsonl(tmp_path / "v.jsonl", rows)
    settings = rewards("judge"), f"data.val_files={path}", "trainer.val_every=1"
    faults.write_text("*user")

    run = train(*settings, folder="run")
    assert series(run, "val/failures") == [6] * 4
    assert not series(run, "val/score")
    assert run.checkpoints.best() is None
    assert "val/score: none" in run_summary(run)
    with pytest.raises(RunError, match=" 6 "):
        evaluate(run.path / "model", rows)
    assert not (tmp_path / "eval" / "evaluation.json").exists()

    faults.unlink()  # The same command now makes up for the last validation.
    healthy_scores = series(train(*settings), "val/score")
    assert series(train(*settings, folder="run"), "val/score") == healthy_scores[-1:]
    assert not series(run, "val/failures/error")[3:]


def test_an_oracle_whose_call_fails_at_the_start_does_not_keep_the_run_from_resuming(train, faults, caplog):
    faults.write_text(f"*{tiny.rows()[3]['prompt']}")
    settings = rewards("judge"), "data.shuffle=false", "sampler.task_ids=[0,1,2,4,5,6,7,8,3]"
    train(*settings, "trainer.steps=2", folder="run")
    assert "1 without: oracle cannot be scored" in caplog.text
    faults.unlink()
    assert_same_weights(train(*settings, folder="run"), train(*settings))


@pytest.mark.parametrize(
    ("settings", "share_right"),
    [
        ([rewards("half", "half", "half", "native")], None),
        ([rewards("constant")], None),
        ([rewards("task", "constant")], 0),
        ([rewards("half", "half", "half", "native"), "reward.verdict=native"], 0),
        ([rewards("native", "constant"), "reward.verdict=constant"], 1),
        ([rewards("constant"), "reward.verdict=constant"], 1),
    ],
)
def test_right_is_the_tasks_verdict_or_the_named_one_and_a_score_is_no_percentage(
    evaluate, model_dir, settings, share_right
):
    result = evaluate(model_dir, tiny.rows(4), "rollout.max_new_tokens=6", *settings)
    assert result["score"] >= 1
    assert result.get("greedy_pass@1") == share_right
    assert f" {result['score']:.3f} " in evaluation_summary(result).splitlines()[-1]


def test_the_table_has_a_line_for_a_task_or_source_only_if_there_are_others(evaluate, model_dir):
    rows = [row | {"data_source": "ab"[index % 2]} for index, row in enumerate(tiny.rows(4))]
    _, *lines = evaluation_summary(evaluate(model_dir, rows, "rollout.max_new_tokens=2")).splitlines()
    assert [line.split("  ")[0] for line in lines] == ["source a", "source b", "all"]


def test_confused_classes_are_listed_below_the_table(evaluate, model_dir):
    rows = [{"prompt": f"say {word}", "answer": word, "task": "classification"} for word in ("red", "blue")]
    result = evaluate(model_dir, rows, "rollout.max_new_tokens=2")
    heading, _, *below = evaluation_summary(result).splitlines()
    assert "taken for" not in heading
    assert below
    assert [line.split("%  ")[1] for line in below] == [name for name in result["benchmark"] if "taken for" in name]


def test_of_steps_that_tie_the_latest_is_the_best(train):
    run = train(rewards("constant"), "trainer.val_every=1", "trainer.keep_last=1", "trainer.export=best")
    assert run.exported_step() == 3
    assert run.checkpoints.steps() == [3]


def test_the_summary_shows_a_repeated_prompt_once(train, tmp_path):
    first, second = tiny.rows(2)
    path = tiny.write_jsonl(tmp_path / "val.jsonl", [first, first | {"answer": "red"}, second])
    summary = run_summary(train(f"data.val_files={path}", "trainer.steps=1"))
    prompts = [line for line in summary.splitlines() if line.startswith("  prompt:")]
    assert prompts == [f"  prompt: {row['prompt']!r}" for row in (first, second)]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("3 * 6 = 18. But we still have to subtract the", 0),
        ("Answer: 18", 0),
        (r"So 18, that is \boxed{18", 0),
        (r"\boxed{18}. Let us che", 1),
        ("#### 18\nNext, we", 1),
    ],
)
def test_a_truncated_response_scores_only_an_answer_that_it_finished(response, expected):
    assert task_reward(response, Record("row", "?", "18", "math"), None, truncated=True)["overall"] == expected


def test_truncated_responses_reach_the_reward_as_such_and_are_counted(train, tmp_path):
    (tmp_path / "cut.py").write_text("def score(response, truncated):\n    return truncated\n")
    run = train(f"reward.function={tmp_path}/cut.py:score", "algorithm=grpo", "trainer.steps=1")
    assert series(run, "reward/mean") == series(run, "rollout/truncated_share")
    assert series(run, "reward/mean")[0] > 0
    assert series(run, "val/score") == series(run, "val/truncated_share")
    assert max(series(run, "val/score")) > 0


@pytest.fixture
def rows_by_source_key(train, tmp_path):
    """Validate on one record for each of these sources, and return the logged row counts by the end of their keys."""

    def count(sources):
        rows = [row | {"source": source} for row, source in zip(tiny.rows(len(sources)), sources, strict=True)]
        run = train(f"data.val_files={tiny.write_jsonl(tmp_path / 'v.jsonl', rows)}", "trainer.steps=1")
        metrics = run.history()[0]
        return {key.removeprefix("val/rows/"): metrics[key] for key in metrics if key.startswith("val/rows/")}

    return count


def test_every_source_has_a_distinct_metric_key(rows_by_source_key):
    counts = rows_by_source_key(["数学"] + ["语文"] * 2 + ["C++"] * 3 + ["C#"] * 4)
    assert sorted(counts.values()) == [1, 2, 3, 4]
    assert counts["数学"] == 1
    assert counts["语文"] == 2


def test_a_url_per_record_makes_no_metric_keys(rows_by_source_key):
    urls = [f"https://example.org/{n}" for n in range(70)]
    assert rows_by_source_key(["quiz", "quiz", *urls]) == {"QUIZ": 2}


def test_an_export_is_prompted_stopped_and_scored_as_in_validation(train, evaluate, tmp_path):
    rows = [{"prompt": row["prompt"], "answer": row["answer"], "question_type": "Temporal"} for row in tiny.rows(7)]
    path = tiny.write_jsonl(tmp_path / "v.jsonl", rows)
    run = train(
        f"data.val_files={path}",
        "rollout.stop=[red,one,two,cat]",
        "data.task=extractive_qa",
        rewards("task", "brevity"),
        "reward.weights=[1,3]",
    )
    model = run.path / "model"
    final_score = series(run, "val/score")[-1]
    assert evaluate(model, path)["score"] == final_score
    assert evaluate(model, path, "rollout.stop=[]")["score"] != final_score
    assert evaluate(model, path, "reward.function=task")["settings"]["reward.weights"] == []

    plain_model = AutoModelForCausalLM.from_pretrained(model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    for row, validated in zip(rows, read_jsonl(run.samples("val", 3)), strict=True):
        inputs = model_inputs(model, row)
        response_ids = plain_model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(response_ids, skip_special_tokens=True) == validated["response"]


def test_an_exports_limit_is_for_the_tasks_that_it_had(train, evaluate):
    model = train("trainer.steps=1").path / "model"
    (known_task,) = tiny.rows(1)
    new_task = {"prompt": "say", "answer": [1, 2, 30, 40], "task": "spatial_grounding"}
    limits = evaluate(model, [known_task, new_task])["max_new_tokens_by_task"]
    assert limits == {"extractive_qa": 6, "spatial_grounding": 64}
    assert model_inputs(model, known_task)["max_new_tokens"] == 6
    assert model_inputs(model, new_task)["max_new_tokens"] == 64


def test_an_export_keeps_its_tools_and_anothers_export_runs_no_code_unasked(train, evaluate, tmp_path, monkeypatch):
    settings = tiny_agent.settings(tmp_path, tiny_agent.save_model(tmp_path / "agent"))
    run = train(*settings, "trainer.steps=1")
    model = run.path / "model"
    path = tmp_path / "calls.jsonl"
    evaluate(model, path)
    assert read_jsonl(tmp_path / "eval" / "predictions.jsonl") == read_jsonl(run.samples("val", 1))

    monkeypatch.setenv("ORARL_CACHE", str(tmp_path / "a colleague's cache"))
    with pytest.raises(InputError, match="tools.functions=.*model.trust_remote_code"):
        evaluate(model, path)
    assert evaluate(model, path, "model.trust_remote_code=true")["score"] == series(run, "val/score")[-1]
    served_ids = model_inputs(model, {"prompt": "?"})["input_ids"][0]
    assert "Say a word several times." in AutoTokenizer.from_pretrained(model).decode(served_ids)


def generation_prompt(run, **options):
    tokenizer = AutoTokenizer.from_pretrained(run.path / "model")
    chat = [{"role": "user", "content": "say"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **options)
    return text.removeprefix("<s>user say <eot> ")


def test_an_exports_template_does_not_think_if_training_did_not(train, tmp_path):
    template = tiny.TEMPLATE.replace("if enable_thinking", "if enable_thinking is not defined or enable_thinking")
    thinks_by_default = tiny.save_model(tmp_path / "thinks", template=template)
    without_thinking = train(f"model.path={thinks_by_default}", "trainer.steps=1")
    with_thinking = train(
        f"model.path={without_thinking.path / 'model'}",
        "+data.chat_template_kwargs.enable_thinking=true",
        "trainer.steps=1",
    )
    assert generation_prompt(without_thinking) == "assistant "
    assert generation_prompt(without_thinking, enable_thinking=True) == "assistant now "
    assert generation_prompt(with_thinking) == "assistant now "


def test_merging_keeps_a_small_adapter_that_was_trained_in_bfloat16(train, evaluate, tmp_path):
    start = tiny.save_model(tmp_path / "start", dtype=torch.bfloat16)
    run = train(f"model.path={start}", "model.dtype=bfloat16", "model.lora_rank=2", "actor.lr=2e-6")
    name = "model.layers.0.mlp.up_proj.weight"
    base_model = AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32)
    before = base_model.state_dict()[name].clone()
    merged_by_peft = PeftModel.from_pretrained(base_model, run.path / "adapter").merge_and_unload()
    learned = merged_by_peft.state_dict()[name] - before
    exported = AutoModelForCausalLM.from_pretrained(run.path / "model").state_dict()[name] - before
    assert (exported - learned).norm() < 0.01 * learned.norm()
    assert evaluate(run.path / "model", tiny.rows(1))["settings"]["model.dtype"] == "float32"


def test_two_evaluations_leave_two_results_each_with_its_settings(evaluate, model_dir, tmp_path):
    for limit in (2, 5, 5):
        evaluate(model_dir, tiny.rows(3), f"validation.max_new_tokens={limit}")
    paths = sorted((tmp_path / "eval").iterdir())
    names = ["evaluation.1.json", "evaluation.json", "predictions.1.jsonl", "predictions.jsonl"]
    assert [path.name for path in paths] == names
    assert [json.loads(path.read_text())["settings"]["validation.max_new_tokens"] for path in paths[:2]] == [2, 5]


def test_evaluations_with_other_settings_get_other_default_folders():
    short = load_config(["validation.max_new_tokens=2"], train=False)
    long = load_config(["validation.max_new_tokens=5"], train=False)
    assert short.trainer.output_dir != long.trainer.output_dir


def test_responses_are_scored_as_they_end_and_each_only_once(train, monkeypatch):
    started_early = []
    plain_score = RewardPool.score

    def counting_score(pool, *arguments):
        started_early.append(sum(len(calls) for calls in pool.early_calls.values()))
        return plain_score(pool, *arguments)

    monkeypatch.setattr(RewardPool, "score", counting_score)
    run = train(rewards("noted"), "algorithm=grpo", "trainer.steps=1", "validation.before_training=false")

    assert started_early == [SAMPLES_PER_STEP, VALIDATION_RECORDS]
    user_rewards = plugins.load_module(f"{ROOT}/tests/user_rewards.py:noted", "")
    assert len(user_rewards.CALLS) == SAMPLES_PER_STEP + VALIDATION_RECORDS
    assert all(row["reward"] == len(row["response"]) for row in training_rows(run))


def test_with_dynamic_sampling_the_highest_reward_is_that_of_all_draws_and_no_maxent_is_logged(train):
    settings = "algorithm=grpo", "algorithm.dynamic_sampling=true", "algorithm.allow_short_batch=true"
    run = train(rewards("rare"), *settings, "trainer.steps=1", "rollout.n=2", "data.val_files=null")
    assert series(run, "refill/draws")[0] > 2
    assert series(run, "reward/max") == [1]
    assert not [name for name in run.history()[-1] if name.startswith("maxent/")]
