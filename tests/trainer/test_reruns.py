"""Running a command again in its folder: what is noticed, what is refused, and what is never lost."""

import errno
import json
import os
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from torch.distributed.checkpoint.metadata import TensorProperties

from orarl.errors import InputError
from orarl.trainer.logs.summary import run_summary
from orarl.trainer.run.changes import PART_WORDING, ChangeKind, Part
from orarl.trainer.run.checkpoints import checksums, write_state
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights, series
from tests.helpers.stored_runs import folder_contents, recorded

REWARD = """import reward_parts
def score(response, answer):
    return (response == answer) + len(response) / 99
"""


@pytest.fixture
def reward(tmp_path):
    """Return a function that writes a reward in two files, and gives its override. Another factor is an edit."""

    def write(factor=1):
        (tmp_path / "reward_parts.py").write_text(f"FACTOR = {factor}\n")
        (tmp_path / "reward.py").write_text(REWARD)
        return f"reward.function={tmp_path}/reward.py:score"

    return write


def test_a_finished_run_refuses_new_code_new_validation_and_fewer_steps(train, reward, tmp_path):
    run = train(reward(), folder="run")
    train(reward(), folder="run")
    before = folder_contents(run.path)
    other_rows = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.rows(5))
    cases = [
        (2, "trainer.steps=3", PART_WORDING[Part.REWARD_CODE]),
        (1, f"data.val_files={other_rows}", PART_WORDING[Part.VALIDATION]),
        (1, "validation.max_new_tokens=9", PART_WORDING[Part.VALIDATION]),
        (1, "trainer.steps=2", "3 steps.* 2"),
        (1, "trainer.export=1", "trainer.export=1"),
    ]
    for factor, override, named in cases:
        with pytest.raises(InputError, match=named):
            train(reward(factor), override, folder="run")
    assert folder_contents(run.path) == before


def test_an_unfinished_run_goes_on_records_the_change_and_compares_no_scores_across_it(train, reward, caplog):
    settings = ["trainer.val_every=1", "trainer.keep_last=1"]
    old_best = train(reward(), *settings, folder="run").checkpoints.best()
    run = train(reward(2), *settings, "trainer.steps=6", "trainer.export=best", folder="run")

    assert recorded(run) == [(3, ChangeKind.PART_CHANGED, Part.REWARD_CODE)]
    assert run.changes()[0].text in caplog.text
    assert json.loads((run.path / "model" / "orarl.json").read_text())["step"] > 3
    assert old_best.step in run.checkpoints.steps()
    assert "before training" not in run_summary(run)


def test_a_changed_config_of_the_starting_model_is_another_run(train, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    train(f"model.path={model}", folder="run")
    model_config = model / "config.json"
    model_config.write_text(model_config.read_text().replace("1e-06", "0.1"))
    with pytest.raises(InputError, match=PART_WORDING[Part.MODEL_CONFIG]):
        train(f"model.path={model}", "trainer.steps=4", folder="run")


def test_a_run_whose_checkpoints_were_deleted_is_not_overwritten(train):
    run = train(folder="run")
    shutil.rmtree(run.checkpoints.folder)
    before = folder_contents(run.path)
    for override in ("actor.lr=0.5", "actor.lr=0.01"):
        with pytest.raises(InputError, match=f"model.path={run.path / 'model'}"):
            train(override, folder="run")
    assert folder_contents(run.path) == before

    shutil.rmtree(run.path / "model")  # now it is as after a kill before the first checkpoint
    with pytest.raises(InputError, match=r"actor\.lr .*0\.01.*0\.5"):
        train("actor.lr=0.5", folder="run")
    assert series(train(folder="run"), "step") == [0, 1, 2, 3]


def test_nothing_is_deleted_that_we_did_not_write(train):
    settings = ["model.lora_rank=2", "trainer.keep_last=1", "trainer.keep_best=false"]
    run = train(*settings, folder="run")
    users_files = [
        run.path / "model/README.md",
        run.path / "model/.git/HEAD",
        run.path / "model/model-q4.gguf",
        run.path / "model/model-int8.safetensors",
        run.path / "adapter/a.txt",
        run.path / "samples/val_step_000009.notes",
        run.path / "checkpoints/step_000003/notes.txt",
    ]
    stale_shard = run.path / "model/model-00001-of-00002.safetensors"
    for path in (*users_files, stale_shard):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")

    for steps in (3, 4):
        train(*settings, f"trainer.steps={steps}", folder="run")
    assert [path.read_text() for path in users_files] == ["mine"] * len(users_files)
    assert not stale_shard.exists()
    assert_same_weights(run, train(*settings, "trainer.steps=4"))


@pytest.mark.parametrize("can_link", [True, False])
def test_a_run_on_an_export_keeps_its_base_when_the_first_run_goes_on(train, monkeypatch, can_link):
    def refuse_link(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if not can_link:
        monkeypatch.setattr(os, "link", refuse_link)
    first = train(folder="first")
    copy_of_first = train()
    second = train(f"model.path={first.path / 'model'}", "model.lora_rank=2", folder="second")

    def logits_of_second():
        return AutoPeftModelForCausalLM.from_pretrained(second.path / "adapter")(torch.arange(9)[None]).logits

    before = logits_of_second()
    train("trainer.steps=6", folder="first")
    assert torch.equal(logits_of_second(), before)

    longer = ["model.lora_rank=2", "trainer.steps=5"]
    resumed = train(f"model.path={first.path / 'model'}", *longer, folder="second")
    assert_same_weights(resumed, train(f"model.path={copy_of_first.path / 'model'}", *longer))


def test_the_step_to_export_is_saved_and_kept(train):
    run = train("trainer.export=2", "trainer.steps=5", "trainer.keep_last=1", "trainer.keep_best=false")
    assert run.checkpoints.steps() == [2, 5]
    assert_same_weights(run, train("trainer.steps=2"))


def test_a_checkpoint_of_a_later_torch_with_more_properties_for_each_tensor_resumes(train, monkeypatch):
    with monkeypatch.context() as later_torch:
        pickled_fields = TensorProperties.__getstate__
        later_torch.setattr(TensorProperties, "__getstate__", lambda self: (*pickled_fields(self), None))
        train("trainer.steps=1", folder="run")
    assert_same_weights(train(folder="run"), train())


def test_a_checkpoints_index_runs_no_code(train, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    checkpoints = train(folder="run").checkpoints
    tensors = checkpoints.path(3) / "tensors"
    (tensors / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    write_state(checkpoints.path(3), replace(checkpoints.state(3), checksums=checksums(tensors)))
    with pytest.raises(InputError, match=r"posix\.mkdir"):
        train("trainer.steps=4", folder="run")
    assert not (tmp_path / "ran").exists()
