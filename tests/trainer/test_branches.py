import hashlib
import json
import shlex
import shutil

import pytest

from orarl.config.loading import load_config
from orarl.errors import InputError
from orarl.trainer import build
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights, groups, rewards, series, untimed

SAVING = "trainer.steps=4", "trainer.save_every=1", "trainer.keep_last=9"


@pytest.fixture
def branch(tmp_path):
    """With nothing on the command line but these settings."""

    def run(point, *overrides, folder="branch"):
        return build.train(
            load_config([f"trainer.start_from={point}", f"trainer.output_dir={tmp_path / folder}", *overrides])
        )

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "settings",
    [
        (
            "reference.kl_loss_coef=0.1",
            "reference.kl_target=0.01",
            "reference.ema=true",
            "reference.ema_warmup_steps=0",
            "reference.ema_interval=1",
        ),
        ("algorithm=grpo", "trainer.sft_steps=1", "model.lora_rank=2", "reference.kl_loss_coef=0.1"),
    ],
)
def test_unchanged_it_is_the_unbroken_run_and_the_parent_is_untouched(train, branch, settings):
    parent = train(*SAVING, *settings)
    before = contents(parent.path)
    child = branch(f"{parent.path}:2")
    assert_same_weights(child, parent)
    assert untimed(child) == untimed(parent) and groups(child) == groups(parent) and contents(parent.path) == before
    assert child.marker()["parent"] == {"run": str(parent.path), "step": 2, "changes": [], "rescored": False}
    shutil.rmtree(parent.path)
    assert series(branch(f"{parent.path}:2", "trainer.steps=5"), "step")[-1] == 5


def test_the_refusal_gives_the_command_and_the_branch_records_its_changes(train, base, tmp_path):
    parent = train("reference.kl_loss_coef=0.1", "rollout.n=4", folder="run")
    changed = "actor.lr=1e-3", "reference.kl_loss_coef=0.5"
    with pytest.raises(InputError, match="add to this command: ") as refusal:
        train(*changed, folder="run")
    child = train(*changed, *shlex.split(str(refusal.value).rpartition(": ")[2]))
    assert child.path == tmp_path / "run-branch1" and untimed(child)[:4] == untimed(parent)
    assert series(child, "actor/lr") == [1e-2] * 3 + [1e-3] * 3 and series(child, "actor/kl_coef")[3:] == [0.5] * 3
    assert len(groups(child)[-1]["rows"]) == 9  # the command no longer sets rollout.n
    assert {"step": 3, "change": "in this branch, actor.lr was 0.01 and is now 0.001"} in child.changes()


def test_with_added_data_the_epoch_goes_on_with_what_was_not_drawn(train, branch, base, tmp_path):
    parent, old = train("trainer.steps=2"), base[2].partition("=")[2]
    added = tiny.write_jsonl(tmp_path / "added.jsonl", tiny.rows(8))
    child = branch(parent.path, f"data.train_files=[{added},{old}]", "trainer.steps=5")
    assert len(drawn := [group["row"] for group in groups(child)]) == len(set(drawn)) == 20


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
    assert [row["step"] for row in child.scores()] == [2, 3] and not child.answers(0)
    assert child.settings(["algorithm.estimator"]) == {"algorithm.estimator": "rloo"}
    assert series(child, "actor/kl") == [pytest.approx(0, abs=1e-6)]  # the parent kept no reference


def test_what_cannot_be_a_branch_is_refused_before_a_folder_is_made(train, branch, tmp_path):
    parent = train()
    for point, settings, message in [
        (f"{parent.path}:7", [], "no such checkpoint. Use one of 3, last, best"),
        (tmp_path / "none", [], "is not a run folder"),
        (parent.path, [], "set trainer.steps above 3"),
        (parent.path, ["trainer.steps=4", "model.lora_rank=2"], "model.lora_rank was 0 and is now 2"),
        (parent.path, [f"trainer.output_dir={parent.path}"], "A branch is a new run"),
    ]:
        with pytest.raises(InputError, match=message):
            branch(point, *settings)
    assert not (tmp_path / "branch").exists()


def test_the_folder_records_packages_and_code_without_its_keys(train, tmp_path):
    code = tmp_path / "mine.py"
    code.write_text('API_KEY = "sk-0123456789abcdefgh"\ndef score(response):\n    return len(response)\n')
    run = train(f"reward.function={code}:score", "algorithm=grpo", folder="run")
    assert not [path for path, content in contents(run.path).items() if b"sk-0123456789" in content]
    digests = json.loads((run.path / "setup/code.json").read_text())
    assert digests == {str(code): hashlib.sha256(code.read_bytes()).hexdigest()}
    versions = json.loads((path := run.path / "setup/packages.json").read_text())
    path.write_text(json.dumps(versions | {"torch": "1.0"}))
    code.write_text("def score(response):\n    return -len(response)\n")
    train(f"reward.function={code}:score", "algorithm=grpo", "trainer.steps=4", folder="run")
    assert {"step": 3, "change": f"torch was 1.0 and is now {versions['torch']}"} in run.changes()
    assert json.loads((run.path / "setup/code.json.until_step_3").read_text()) == digests


def test_a_branch_refuses_another_parent_of_the_same_name(train, branch):
    first, other = (train("trainer.steps=1", folder=folder) for folder in ("a", "x/a"))
    branch(first.path, "trainer.steps=2")
    with pytest.raises(InputError, match="did not start from"):
        branch(other.path, "trainer.steps=3")


def test_a_branch_takes_its_classes_from_its_own_records(train, tmp_path):
    def labelled(name, classes):
        rows = [{"prompt": row["prompt"], "answer": classes[n % len(classes)]} for n, row in enumerate(tiny.rows())]
        return f"data.train_files={tiny.write_jsonl(tmp_path / name, rows)}"

    parent = train(
        labelled("a.jsonl", ["cat", "dog"]), "data.task=classification", "data.val_files=null", "trainer.steps=1"
    )
    more = labelled("b.jsonl", ["bird", "cat", "dog"]), "trainer.steps=2"
    with build.planned(load_config([f"trainer.start_from={parent.path}", *more])) as plan:
        assert sorted(plan.config.data.fields["classes"]) == ["bird", "cat", "dog"]
        assert len(plan.training.examples) == 12
