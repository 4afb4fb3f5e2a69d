"""Running a command again in its folder: what is noticed, what is refused, and what is never lost."""

import json
import os
import pickle
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from orarl.errors import InputError
from orarl.trainer.logs.summary import run_summary
from orarl.trainer.run import checkpoints
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights, series


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def reward(tmp_path):
    """A reward in two files; it is edited by calling this again."""

    def write(factor=1):
        (tmp_path / "reward_parts.py").write_text(f"FACTOR = {factor}\n")
        source = (
            "import reward_parts\ndef score(response, answer):\n    return (response == answer) + len(response) / 99\n"
        )
        (tmp_path / "reward.py").write_text(source)
        return f"reward.function={tmp_path}/reward.py:score"

    return write


def test_a_finished_run_refuses_new_code_new_validation_and_fewer_steps(train, reward, tmp_path):
    run = train(reward(), folder="run")
    train(reward(), folder="run")
    before, other = contents(run.path), tiny.write_jsonl(tmp_path / "other.jsonl", tiny.rows(5))
    for factor, change, message in [
        (2, "trainer.steps=3", "finished run, and since then the reward's code changed"),
        (1, f"data.val_files={other}", "validation rows or limits changed"),
        (1, "validation.max_new_tokens=9", "validation rows or limits changed"),
        (1, "trainer.steps=2", "already taken 3 steps, and this command asks for 2"),
        (1, "trainer.export=1", "no such sound checkpoint"),
    ]:
        with pytest.raises(InputError, match=message):
            train(reward(factor), change, folder="run")
    assert contents(run.path) == before


def test_an_unfinished_run_goes_on_records_the_change_and_compares_no_scores_across_it(train, reward, caplog):
    settings = "trainer.val_every=1", "trainer.keep_last=1"
    old_best = train(reward(), *settings, folder="run").checkpoints.best()[0]
    run = train(reward(2), *settings, "trainer.steps=6", "trainer.export=best", folder="run")
    assert run.changes() == [{"step": 3, "change": "the reward's code changed"}] and "code changed" in caplog.text
    assert json.loads((run.path / "model" / "orarl.json").read_text())["step"] > 3
    assert old_best in run.checkpoints.steps() and "before training" not in run_summary(run)


def test_a_changed_config_of_the_starting_model_is_another_run(train, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    train(f"model.path={model}", folder="run")
    (model / "config.json").write_text((model / "config.json").read_text().replace("1e-06", "0.1"))
    with pytest.raises(InputError, match="config.json changed"):
        train(f"model.path={model}", "trainer.steps=4", folder="run")


def test_a_run_whose_checkpoints_were_deleted_is_not_overwritten(train):
    run = train(folder="run")
    shutil.rmtree(run.checkpoints.folder)
    before = contents(run.path)
    for change in ("actor.lr=0.5", "actor.lr=0.01"):
        with pytest.raises(InputError, match="holds a run's model/ but no checkpoint"):
            train(change, folder="run")
    assert contents(run.path) == before
    shutil.rmtree(run.path / "model")
    with pytest.raises(InputError, match="actor.lr was 0.01 and is now 0.5"):
        train("actor.lr=0.5", folder="run")
    assert series(train(folder="run"), "step") == [0, 1, 2, 3]  # as after a kill before the first checkpoint


def test_nothing_is_deleted_that_we_did_not_write(train):
    settings = "model.lora_rank=2", "trainer.keep_last=1", "trainer.keep_best=false"
    run = train(*settings, folder="run")
    names = "model/README.md", "model/.git/HEAD", "model/model-q4.gguf", "model/model-int8.safetensors", "adapter/a.txt"
    own = [run.path / name for name in (*names, "samples/val_step_000009.notes", "checkpoints/step_000003/notes.txt")]
    for path in (*own, stale := run.path / "model" / "model-00001-of-00002.safetensors"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for steps in (3, 4):
        train(*settings, f"trainer.steps={steps}", folder="run")
    assert [path.read_text() for path in own] == ["mine"] * 7 and not stale.exists()
    assert_same_weights(run, train(*settings, "trainer.steps=4"))


@pytest.mark.parametrize("links", [True, False])
def test_a_run_on_an_export_keeps_its_base_when_the_first_run_goes_on(train, monkeypatch, links):
    if not links:
        monkeypatch.setattr(os, "link", lambda *_: os.close(-1))
    first, twin = train(folder="first"), train()
    second = train(f"model.path={first.path / 'model'}", "model.lora_rank=2", folder="second")

    def logits():
        return AutoPeftModelForCausalLM.from_pretrained(second.path / "adapter")(torch.arange(9)[None]).logits

    before = logits()
    train("trainer.steps=6", folder="first")
    assert torch.equal(logits(), before)
    longer = "model.lora_rank=2", "trainer.steps=5"
    resumed = train(f"model.path={first.path / 'model'}", *longer, folder="second")
    assert_same_weights(resumed, train(f"model.path={twin.path / 'model'}", *longer))


def test_the_step_to_export_is_saved_and_kept(train):
    run = train("trainer.export=2", "trainer.steps=5", "trainer.keep_last=1", "trainer.keep_best=false")
    assert run.checkpoints.steps() == [2, 5]
    assert_same_weights(run, train("trainer.steps=2"))


def test_a_checkpoints_index_runs_no_code(train, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    store = train(folder="run").checkpoints
    (store.path(3) / "tensors" / ".metadata").write_bytes(pickle.dumps(Trap()))
    store.write_state(store.path(3), store.state(3), checkpoints._checksums(store.path(3) / "tensors"))
    with pytest.raises(InputError, match="names posix.mkdir.*not loaded"):
        train("trainer.steps=4", folder="run")
    assert not (tmp_path / "ran").exists()
