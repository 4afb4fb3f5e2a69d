"""A branch goes on from another run's checkpoint, with other settings if it likes."""

import hashlib
import json
import shlex
import shutil

import pytest

from orarl.errors import InputError
from orarl.trainer import build, trainer
from orarl.trainer.run.changes import ChangeKind
from orarl.trainer.run.layout import Parent
from orarl.trainer.run.settings import load_config
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights, groups, rewards, series, untimed
from tests.helpers.stored_runs import files_holding, folder_contents, recorded, recorded_text

SAVE_EVERY_STEP = ["trainer.steps=4", "trainer.save_every=1", "trainer.keep_last=9"]
MOVING_REFERENCE = [
    "reference.kl_loss_coef=0.1",
    "reference.kl_target=0.01",
    "reference.ema=true",
    "reference.ema_warmup_steps=0",
    "reference.ema_interval=1",
]
LORA_AFTER_SFT = ["algorithm=grpo", "trainer.sft_steps=1", "model.lora_rank=2", "reference.kl_loss_coef=0.1"]


@pytest.fixture
def branch(tmp_path):
    """Return a function that trains a branch, with nothing on the command line but the given settings."""

    def train_branch(start_from, *overrides):
        command = [f"trainer.start_from={start_from}", f"trainer.output_dir={tmp_path / 'branch'}", *overrides]
        return trainer.train(load_config(command))

    return train_branch


@pytest.mark.parametrize("settings", [MOVING_REFERENCE, LORA_AFTER_SFT], ids=["moving reference", "LoRA after SFT"])
def test_a_branch_without_changes_equals_the_unbroken_run_and_only_reads_its_parent(train, branch, settings):
    parent = train(*SAVE_EVERY_STEP, *settings)
    before = folder_contents(parent.path)
    child = branch(f"{parent.path}:2")

    assert_same_weights(child, parent)
    for of_child, of_parent in zip(untimed(child), untimed(parent), strict=True):
        without_margin = {"val/tie_margin": None}  # which is to each run's own best checkpoint
        assert of_child | without_margin == of_parent | without_margin
    assert groups(child) == groups(parent)
    assert folder_contents(parent.path) == before
    assert child.metadata.parent == Parent(run=str(parent.path), step=2, changes=[], rescored=False)

    shutil.rmtree(parent.path)
    extended = branch(f"{parent.path}:2", "trainer.steps=5")
    assert series(extended, "step")[-1] == 5


def test_a_refused_resume_gives_the_command_for_a_branch_which_records_its_changes(train, tmp_path):
    parent = train("reference.kl_loss_coef=0.1", "rollout.n=4", folder="run")
    changed = ["actor.lr=1e-3", "reference.kl_loss_coef=0.5"]
    with pytest.raises(InputError, match="trainer.start_from=") as refusal:
        train(*changed, folder="run")
    advice = shlex.split(str(refusal.value).rpartition(": ")[2])
    child = train(*changed, *advice)

    assert child.path == tmp_path / "run-branch1"
    assert untimed(child)[:4] == untimed(parent)
    assert series(child, "actor/lr") == [1e-2] * 3 + [1e-3] * 3
    assert series(child, "actor/kl_coef")[3:] == [0.5] * 3
    assert len(groups(child)[-1]["rows"]) == 9  # the command no longer sets rollout.n
    assert (3, ChangeKind.CHANGED_IN_BRANCH, "actor.lr") in recorded(child)
    assert "0.001" in recorded_text(child)


def test_with_added_data_the_epoch_goes_on_with_what_was_not_drawn(train, branch, tmp_path):
    parent = train("trainer.steps=2")
    (old_file,) = parent.settings(["data.train_files"])["data.train_files"]
    added_file = tiny.write_jsonl(tmp_path / "added.jsonl", tiny.rows(8))
    child = branch(parent.path, f"data.train_files=[{added_file},{old_file}]", "trainer.steps=5")
    drawn = [group["row"] for group in groups(child)]
    assert len(drawn) == 20
    assert len(set(drawn)) == 20


def test_another_method_and_reward_start_from_a_fresh_validation(train, branch):
    parent = train("algorithm=grpo", "trainer.sft_steps=1", "trainer.steps=2")
    child = branch(
        parent.path / "checkpoints/step_000002",
        "algorithm=rloo",
        rewards("task", "cats"),
        "reference.kl_loss_coef=1",
        "trainer.steps=3",
        "trainer.sft_steps=1",
    )
    assert [row["step"] for row in child.scores()] == [2, 3]
    assert child.answers(0) == []
    assert child.settings(["algorithm.estimator"]) == {"algorithm.estimator": "rloo"}
    assert series(child, "actor/kl") == [pytest.approx(0, abs=1e-6)]  # the parent kept no reference


def test_what_cannot_be_a_branch_is_refused_before_a_folder_is_made(train, branch, tmp_path):
    parent = train()
    cases = [
        (f"{parent.path}:7", [], r"trainer\.start_from=.*:7.* 3, last, best"),
        (tmp_path / "none", [], r"trainer\.start_from=.*none"),
        (parent.path, [], r"trainer\.steps .*3"),
        (parent.path, ["trainer.steps=4", "model.lora_rank=2"], r"model\.lora_rank .*0.*2"),
        (parent.path, [f"trainer.output_dir={parent.path}"], f"trainer.output_dir={parent.path}"),
    ]
    for start_from, overrides, named in cases:
        with pytest.raises(InputError, match=named):
            branch(start_from, *overrides)
    assert not (tmp_path / "branch").exists()


def test_a_branch_refuses_another_parent_of_the_same_name(train, branch, tmp_path):
    parent = train("trainer.steps=1", folder="a")
    namesake = train("trainer.steps=1", folder="x/a")
    branch(parent.path, "trainer.steps=2")
    with pytest.raises(InputError, match=f"trainer.output_dir={tmp_path / 'branch'} .*{namesake.path}"):
        branch(namesake.path, "trainer.steps=3")


def test_a_branch_takes_its_classes_from_its_own_records(train, tmp_path):
    def train_files(name, classes):
        rows = [{"prompt": row["prompt"], "answer": classes[n % len(classes)]} for n, row in enumerate(tiny.rows())]
        return f"data.train_files={tiny.write_jsonl(tmp_path / name, rows)}"

    two_classes = train_files("a.jsonl", ["cat", "dog"])
    three_classes = train_files("b.jsonl", ["bird", "cat", "dog"])
    parent = train(two_classes, "data.task=classification", "data.val_files=null", "trainer.steps=1")
    config = load_config([f"trainer.start_from={parent.path}", three_classes, "trainer.steps=2"])
    with build.prepare_run(config) as prepared:
        assert prepared.config.data.fields["classes"] == ["bird", "cat", "dog"]
        assert len(prepared.training.examples) == 12


def test_the_folder_records_packages_and_digests_of_code_but_not_its_keys(train, tmp_path):
    code = tmp_path / "mine.py"
    code.write_text('API_KEY = "sk-0123456789abcdefgh"\ndef score(response):\n    return len(response)\n')
    command = [f"reward.function={code}:score", "algorithm=grpo"]
    run = train(*command, folder="run")
    digests = json.loads((run.path / "setup/code.json").read_text())
    assert digests == {str(code): hashlib.sha256(code.read_bytes()).hexdigest()}
    assert files_holding(run.path, "sk-0123456789") == []

    packages_file = run.path / "setup/packages.json"
    packages_file.write_text(json.dumps(json.loads(packages_file.read_text()) | {"torch": "1.0"}))
    code.write_text("def score(response):\n    return -len(response)\n")
    train(*command, "trainer.steps=4", folder="run")
    assert (3, ChangeKind.PACKAGE_CHANGED, "torch") in recorded(run)
    assert json.loads((run.path / "setup/code.json.until_step_3").read_text()) == digests
