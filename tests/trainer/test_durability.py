import errno
import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from orarl.config.loading import load_config
from orarl.errors import InputError, RunError, Stopped
from orarl.jobs.inference import jobs
from orarl.trainer import validation
from orarl.types import Record
from orarl.workers.weights import storage
from tests.helpers import tiny
from tests.helpers.runs import USER_CODE, assert_same_weights, responses, series, untimed
from tests.trainer.test_methods import METHODS

STATEFUL = [
    *METHODS["every term"],
    *("actor.lr_schedule=cosine", "actor.schedule_steps=6", "actor.warmup_steps=1", "trainer.val_every=1"),
    *("maxent.target_entropy_start=0.9", "maxent.target_entropy_final=0.7", "maxent.target_entropy_horizon=5"),
    *("maxent.tau_lr=0.5", "maxent.kl_target=0.01", "maxent.kl_horizon=2", "maxent.kl_ctl_step_size=0.2"),
    *("reference.kl_target=0.01", "reference.kl_horizon=2", "reference.kl_ctl_step_size=0.2"),
    f"algorithm.collect=[rollout,oracle,reward,'{USER_CODE}:Counting',variance_filter,refill,reward_shaping]",
]


def assert_same_run(first, second):
    assert untimed(first) == untimed(second) and responses(first) == responses(second)
    assert_same_weights(first, second)


@pytest.mark.parametrize("variant", [[], ["model.lora_rank=2", "reference.ema=false"], ["model.dtype=bfloat16"]])
def test_resuming_within_and_at_the_end_of_an_epoch_equals_an_unbroken_run(train, variant):
    for steps in (2, 3, 6):
        resumed = train(*STATEFUL, *variant, f"trainer.steps={steps}", folder="resumed")
    assert_same_run(resumed, train(*STATEFUL, *variant, "trainer.steps=null", "trainer.epochs=2"))
    assert series(resumed, "step") == list(range(7)) and series(resumed, "counted")[-1] == 6
    assert len(set(series(resumed, "maxent/tau"))) > 3 and len(set(series(resumed, "maxent/beta"))) > 3


@pytest.mark.parametrize(("name", "code", "val_every"), [("SIGINT", 130, 0), ("SIGTERM", 143, 0), ("SIGUSR1", 138, 2)])
def test_a_signal_saves_and_stops_even_before_a_validation(train, monkeypatch, name, code, val_every):
    overrides = [f"algorithm.stages=[advantage,'{USER_CODE}:Signal',maxent]", f"trainer.val_every={val_every}"]
    overrides.append(f"+algorithm.stage_args.Signal={{step:2,name:{name}}}")
    with pytest.raises(Stopped) as stopped:
        train(*overrides, folder="run")
    assert stopped.value.exit_code == code
    monkeypatch.setenv("RESUMED", "1")
    assert_same_run(train(*overrides, folder="run"), train(*overrides))


def test_a_full_disk_during_a_save_loses_no_checkpoint(train, monkeypatch):
    run = train("trainer.steps=1", "trainer.keep_last=1", "data.val_files=null", folder="run")

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full)
        with pytest.raises(RunError, match="step_000003: .*No space left.*Earlier checkpoints are intact"):
            train("trainer.keep_last=1", "data.val_files=null", folder="run")
    assert [path.name for path in run.checkpoints.folder.iterdir()] == ["step_000001"]
    assert_same_run(train("data.val_files=null", folder="run"), train("data.val_files=null"))


def test_a_validation_that_fails_does_not_cost_the_training(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(validation.Validator, "__call__", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train("validation.before_training=false", folder="run")
    monkeypatch.setattr(storage, "save_tensors", None)  # nothing is trained or written again
    assert len(series(train(folder="run"), "val/score")) == 1


@pytest.mark.parametrize("file", ["state.json", "tensors/__0_0.distcp", "tensors/.metadata"])
def test_a_damaged_newest_checkpoint_is_set_aside(train, file, caplog):
    run = train("trainer.save_every=1", folder="run")
    path = run.checkpoints.path(3) / file
    path.write_bytes(path.read_bytes()[:-9] + bytes(9 * [7]))
    assert_same_run(train(folder="run"), train())
    assert "goes on from step 2" in caplog.text and (run.checkpoints.folder / "damaged_000003_1").is_dir()


def test_controller_state_missing_or_corrupt(train):
    steered = "maxent.target_entropy=0.5", "maxent.tau_lr=1"
    run = train(*steered, folder="run")
    path = run.checkpoints.path(3) / "controller_state.json"
    assert json.loads(path.read_text())["tau"] < 1
    path.write_text("{")
    with pytest.raises(InputError, match="controller_state.json is corrupt"):
        train(*steered, "trainer.steps=4", folder="run")
    path.unlink()
    assert series(train(*steered, "trainer.steps=4", folder="run"), "maxent/tau")[-1] == 1


def test_a_folder_is_never_taken_over(train, tmp_path, model_dir):
    run = train(folder="run")
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file() and path.name != ".lock"}
    for change, message in [
        ("actor.lr=0.5", "actor.lr was 0.01 and is now 0.5"),
        (f"data.train_files={tiny.write_jsonl(tmp_path / 'other.jsonl', tiny.rows(13))}", "the training rows changed"),
        (f"model.path={run.path / 'model'}", "the starting weights changed"),
    ]:
        with pytest.raises(InputError, match=message):
            train(change, folder="run")
    with run.claimed(), pytest.raises(InputError, match="in use by another run"):
        train(folder="run")
    assert all(path.read_bytes() == content for path, content in before.items())
    shutil.copytree(model_dir, tmp_path / "mine" / "model")
    with pytest.raises(InputError, match="not a run folder"):
        train(folder="mine")
    assert series(train(f"model.path={tmp_path / 'mine' / 'model'}", "trainer.steps=4", folder="run"), "step")[-1] == 4


def test_the_last_and_the_best_are_kept_and_any_can_be_exported(train):
    settings = "trainer.steps=8", "trainer.save_every=1", "trainer.val_every=1", "actor.lr=0.05"
    run = train(*settings, folder="run")
    scores = series(run, "val/score")[1:]
    best = scores.index(max(scores)) + 1
    assert best < 7 and run.checkpoints.steps() == [best, 7, 8]
    assert_same_weights(
        train(*settings, "trainer.export=best", folder="run"), train(*settings, f"trainer.steps={best}")
    )


@pytest.mark.parametrize(("rows", "size"), [(1, 4), (7, 4)])
def test_every_validation_row_counts_once(train, tmp_path, rows, size):
    records = [row | {"source": "my set-2" if n else "!"} for n, row in enumerate(tiny.rows(rows))]
    path = tiny.write_jsonl(tmp_path / "val.jsonl", records)
    run = train(
        f"data.val_files={path}", f"validation.batch_size={size}", "validation.greedy_only=false", "validation.k=3"
    )
    lines, last = [json.loads(line) for line in run.samples("val", 3).read_text().splitlines()], run.history()[-1]
    assert [line["row"] for line in lines] == [f"{path} line {n + 1}" for n in range(rows)]
    assert last["val/score"] == pytest.approx(sum(line["reward"]["overall"] for line in lines) / rows)
    assert last["val/rows/UNKNOWN"] + last.get("val/rows/MY_SET_2", 0) == rows and "val/pass@3/UNKNOWN" in last


def test_pass_and_mean_at_k():
    record = Record("row", "?", "a", "extractive_qa")
    cases = [({"overall": 0.9}, True, [True, False]), ({"overall": 0.9}, False, [False, False])]
    metrics = validation.summarise([validation.Prediction(record, "a", *case) for case in cases])
    assert (metrics["greedy_pass@1"], metrics["pass@2"], metrics["mean@2"]) == (0.5, 0.5, 0.25)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("rank", [0, 2])
def test_the_export_answers_in_plain_transformers_as_validation_did(train, base, tmp_path, kind, rank):
    folder = tiny.save_model(tmp_path / "start", kind)
    run = train(f"model.path={folder}", f"model.lora_rank={rank}", "trainer.steps=6")
    models = [AutoModelForCausalLM.from_pretrained(run.path / "model")]
    if rank:
        models.append(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), run.path / "adapter"))
        torch.testing.assert_close(*(model(torch.arange(9)[None]).logits for model in models), atol=1e-4, rtol=0)
    tokenizer = AutoTokenizer.from_pretrained(run.path / "model")
    for line in map(json.loads, run.samples("val", 6).read_text().splitlines()):
        chat = [{"role": "user", "content": line["prompt"]}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        reply = models[0].generate(ids, max_new_tokens=6)[0, ids.shape[1] :]
        assert tokenizer.decode(reply, skip_special_tokens=True) == line["response"]

    overrides = [f"model.path={run.path / 'model'}", "rollout.max_new_tokens=null", f"trainer.output_dir={tmp_path}"]
    jobs.evaluate(load_config([*base, *overrides], train=False))
    result = json.loads((tmp_path / "evaluation.json").read_text())
    assert (result["rows"], result["score"]) == (7, series(run, "val/score")[-1])
