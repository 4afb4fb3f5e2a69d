"""A resumed run equals an unbroken one, and no failure costs a checkpoint."""

import errno
import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from orarl.errors import InputError, RunError, Stopped
from orarl.jobs.evaluate import evaluate
from orarl.trainer import validation
from orarl.trainer.predictions import Prediction, summarise
from orarl.trainer.run.changes import PART_WORDING, Part
from orarl.trainer.run.settings import load_config
from orarl.types import Record
from orarl.workers.group import WorkerGroup
from tests.helpers import tiny
from tests.helpers.methods import METHODS
from tests.helpers.runs import USER_CODE, assert_same_weights, responses, series, untimed
from tests.helpers.stored_runs import folder_contents

# Everything that has a state: the schedule, each controller, and a user's stage inside a refill.
STATEFUL = [
    *METHODS["every term"],
    "trainer.val_every=1",
    "actor.lr_schedule=cosine",
    "actor.schedule_steps=6",
    "actor.warmup_steps=1",
    "maxent.target_entropy_start=0.9",
    "maxent.target_entropy_final=0.7",
    "maxent.target_entropy_horizon=5",
    "maxent.tau_lr=0.5",
    "maxent.kl_target=0.01",
    "maxent.kl_horizon=2",
    "maxent.kl_ctl_step_size=0.2",
    "reference.kl_target=0.01",
    "reference.kl_horizon=2",
    "reference.kl_ctl_step_size=0.2",
    f"algorithm.collect=[rollout,oracle,reward,'{USER_CODE}:Counting',variance_filter,refill,reward_shaping]",
]


def assert_same_run(first, second):
    assert untimed(first) == untimed(second)
    assert responses(first) == responses(second)
    assert_same_weights(first, second)


@pytest.mark.parametrize("variant", [[], ["model.lora_rank=2", "reference.ema=false"], ["model.dtype=bfloat16"]])
def test_resuming_within_and_at_the_end_of_an_epoch_equals_an_unbroken_run(train, variant):
    for steps in (2, 3, 6):
        resumed = train(*STATEFUL, *variant, f"trainer.steps={steps}", folder="resumed")
    unbroken = train(*STATEFUL, *variant, "trainer.steps=null", "trainer.epochs=2")

    assert_same_run(resumed, unbroken)
    assert series(resumed, "step") == list(range(7))
    assert series(resumed, "counted")[-1] == 6
    assert len(set(series(resumed, "maxent/tau"))) > 3
    assert len(set(series(resumed, "maxent/beta"))) > 3


@pytest.mark.parametrize(
    ("signal", "exit_code", "val_every"), [("SIGINT", 130, 0), ("SIGTERM", 143, 0), ("SIGUSR1", 138, 2)]
)
def test_a_signal_saves_and_stops_even_before_a_validation(train, monkeypatch, signal, exit_code, val_every):
    overrides = [
        f"algorithm.stages=[advantage,'{USER_CODE}:Signal',maxent]",
        f"+algorithm.stage_args.Signal={{step:2,name:{signal}}}",
        f"trainer.val_every={val_every}",
    ]
    with pytest.raises(Stopped) as stopped:
        train(*overrides, folder="run")
    assert stopped.value.exit_code == exit_code
    monkeypatch.setenv("RESUMED", "1")
    assert_same_run(train(*overrides, folder="run"), train(*overrides))


def test_a_full_disk_during_a_save_loses_no_checkpoint(train, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = train("trainer.steps=1", "trainer.keep_last=1", "data.val_files=null", folder="run")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full_disk)
        with pytest.raises(RunError, match="step_000003: .*No space left"):
            train("trainer.keep_last=1", "data.val_files=null", folder="run")
    assert [path.name for path in run.checkpoints.folder.iterdir()] == ["step_000001"]
    assert_same_run(train("data.val_files=null", folder="run"), train("data.val_files=null"))


def test_a_validation_that_fails_does_not_cost_the_training(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(validation.Validator, "__call__", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train("validation.before_training=false", folder="run")
    monkeypatch.setattr(WorkerGroup, "save_checkpoint", lambda *_: pytest.fail("The weights were written again."))
    assert len(series(train(folder="run"), "val/score")) == 1


@pytest.mark.parametrize("file", ["state.json", "tensors/__0_0.distcp", "tensors/.metadata"])
def test_a_damaged_newest_checkpoint_is_set_aside(train, file, caplog):
    run = train("trainer.save_every=1", folder="run")
    path = run.checkpoints.path(3) / file
    path.write_bytes(path.read_bytes()[:-9] + b"\7" * 9)
    assert_same_run(train(folder="run"), train())
    assert (run.checkpoints.folder / "damaged_000003_1").is_dir()
    assert "damaged_000003_1" in caplog.text


def test_a_corrupt_controller_state_is_refused_and_a_deleted_one_gives_the_configs_values(train):
    steered = ["maxent.target_entropy=0.5", "maxent.tau_lr=1"]
    run = train(*steered, folder="run")
    path = run.checkpoints.path(3) / "controller_state.json"
    assert json.loads(path.read_text())["tau"] < 1

    path.write_text("{")
    with pytest.raises(InputError, match=str(path)):
        train(*steered, "trainer.steps=4", folder="run")
    path.unlink()
    assert series(train(*steered, "trainer.steps=4", folder="run"), "maxent/tau")[-1] == 1


def test_a_folder_is_never_taken_over(train, tmp_path, model_dir):
    run = train(folder="run")
    before = folder_contents(run.path)
    other_rows = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.rows(13))
    cases = [
        ("actor.lr=0.5", r"actor\.lr .*0\.01.*0\.5"),
        (f"data.train_files={other_rows}", PART_WORDING[Part.TRAINING_TOKENS]),
        (f"model.path={run.path / 'model'}", PART_WORDING[Part.MODEL_WEIGHTS]),
    ]
    for override, named in cases:
        with pytest.raises(InputError, match=named):
            train(override, folder="run")
    with run.claimed(), pytest.raises(InputError, match=f"trainer.output_dir={run.path}"):
        train(folder="run")
    assert folder_contents(run.path) == before

    users_model = shutil.copytree(model_dir, tmp_path / "mine" / "model")
    with pytest.raises(InputError, match=f"trainer.output_dir={tmp_path / 'mine'}"):
        train(folder="mine")
    with_moved_model = train(f"model.path={users_model}", "trainer.steps=4", folder="run")
    assert series(with_moved_model, "step")[-1] == 4


def test_the_last_and_the_best_are_kept_and_any_can_be_exported(train):
    settings = ["trainer.steps=8", "trainer.save_every=1", "trainer.val_every=1", "actor.lr=0.05"]
    run = train(*settings, folder="run")
    scores = series(run, "val/score")[1:]
    best_step = max(step for step, score in enumerate(scores, start=1) if score == max(scores))
    assert best_step < 7
    assert run.checkpoints.steps() == [best_step, 7, 8]

    train(*settings, "trainer.export=best", folder="run")
    assert_same_weights(run, train(*settings, f"trainer.steps={best_step}"))


@pytest.mark.parametrize("row_count", [1, 7])
def test_every_validation_row_counts_once(train, tmp_path, row_count):
    rows = [row | {"source": "my set-2" if index else "!"} for index, row in enumerate(tiny.rows(row_count))]
    path = tiny.write_jsonl(tmp_path / "val.jsonl", rows)
    run = train(f"data.val_files={path}", "validation.batch_size=4", "validation.greedy_only=false", "validation.k=3")
    samples = run.answers(3)
    metrics = run.history()[-1]

    assert [sample["row"] for sample in samples] == [f"{path} line {index + 1}" for index in range(row_count)]
    assert metrics["val/score"] == pytest.approx(sum(sample["reward"]["overall"] for sample in samples) / row_count)
    assert metrics["val/rows/UNKNOWN"] + metrics.get("val/rows/MY_SET_2", 0) == row_count
    assert "val/pass@3/UNKNOWN" in metrics


def test_pass_at_k_counts_records_and_mean_at_k_counts_samples():
    record = Record("row", "?", "a", "extractive_qa")
    solved_once = Prediction(record, "a", {"overall": 0.9}, True, [True, False])
    unsolved = Prediction(record, "a", {"overall": 0.9}, False, [False, False])
    metrics = summarise([solved_once, unsolved])
    assert metrics["greedy_pass@1"] == 0.5
    assert metrics["pass@2"] == 0.5
    assert metrics["mean@2"] == 0.25


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_export_responds_in_plain_transformers_as_validation_did(train, base, tmp_path, kind, lora_rank):
    start = tiny.save_model(tmp_path / "start", kind)
    run = train(f"model.path={start}", f"model.lora_rank={lora_rank}", "trainer.steps=6")
    model = AutoModelForCausalLM.from_pretrained(run.path / "model")
    if lora_rank:
        with_adapter = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(start), run.path / "adapter")
        ids = torch.arange(9)[None]
        torch.testing.assert_close(model(ids).logits, with_adapter(ids).logits, atol=1e-4, rtol=0)

    tokenizer = AutoTokenizer.from_pretrained(run.path / "model")
    for sample in run.answers(6):
        chat = [{"role": "user", "content": sample["prompt"]}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        response = model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :]
        assert tokenizer.decode(response, skip_special_tokens=True) == sample["response"]

    overrides = [f"model.path={run.path / 'model'}", "rollout.max_new_tokens=null", f"trainer.output_dir={tmp_path}"]
    evaluate(load_config([*base, *overrides], train=False))
    result = json.loads((tmp_path / "evaluation.json").read_text())
    assert result["rows"] == 7
    assert result["score"] == series(run, "val/score")[-1]
