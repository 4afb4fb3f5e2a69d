"""`trainer.sft_steps`: supervised steps and then a method, in one run."""

import pytest

from orarl.errors import InputError
from orarl.trainer.dry_run import describe_run
from orarl.trainer.prompt_loader import PromptLoader
from orarl.trainer.run.settings import load_config
from orarl.trainer.schedule import automatic_sft_steps
from orarl.trainer.trainer import Trainer
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights, groups, rewards, series, untimed

TWO_PHASES = "algorithm=grpo", "trainer.sft_steps=3", "trainer.sft_lr=3e-3", "reference.kl_loss_coef=0.1"


def test_the_supervised_steps_are_those_of_sft_whatever_the_method_adds(train):
    schedule = "actor.lr_schedule=linear", "actor.warmup_steps=1"
    both = train(*TWO_PHASES, *schedule, "entropy.loss_coef=0.1", "trainer.steps=6", "trainer.export=3")
    sft = train("algorithm=sft", "actor.lr=3e-3", *schedule)
    assert_same_weights(both, sft)
    assert series(both, "actor/lr") == pytest.approx([3e-3, 3e-3, 1.5e-3, 1e-2, 1e-2, 5e-3])
    assert [row["step"] for row in both.history() if "reward/mean" in row] == [4, 5, 6]
    assert series(both, "val/score")[:2] == series(sft, "val/score")


def test_the_method_starts_with_a_fresh_optimiser_and_reference(train, monkeypatch):
    ordered = "data.shuffle=false", "data.val_files=null", "actor.warmup_steps=1"
    both = train(*TWO_PHASES, *ordered, "trainer.steps=5")
    sft = train("algorithm=sft", "actor.lr=3e-3", *ordered)
    requests = PromptLoader.requests  # a sample's seed holds its step
    monkeypatch.setattr(PromptLoader, "requests", lambda self, step, *rest: requests(self, step + 3, *rest))
    second = train("algorithm=grpo", TWO_PHASES[-1], *ordered, "trainer.steps=2", f"model.path={sft.path / 'model'}")
    assert_same_weights(both, second)
    assert series(both, "actor/kl") == series(second, "actor/kl")
    assert series(both, "actor/kl")[1] > 1e-4


def test_after_supervised_steps_the_rate_eases_in(train):
    run = train(*TWO_PHASES, "trainer.steps=25", "data.val_files=null", "data.prompts_per_step=1")
    assert series(run, "actor/lr") == pytest.approx([3e-3] * 3 + [5e-4 * step for step in range(1, 21)] + [1e-2] * 2)


def test_under_lora_the_reference_is_the_supervised_model_too(train):
    run = train(*TWO_PHASES, "trainer.steps=5", "model.lora_rank=2", "trainer.sft_lr=3e-2")
    assert series(run, "actor/kl")[0] < 1e-10 < 1e-5 < series(run, "actor/kl")[1]


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_run_resumes_before_at_and_after_the_change(train, stop, monkeypatch):
    settings = *TWO_PHASES, "trainer.steps=5"
    whole = train(*settings)
    step = Trainer.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda self: step(self) if self.global_step < stop else 1 / 0)
        train(*settings, folder="broken")
    assert (whole.path.parent / "broken" / "checkpoints" / f"step_{stop:06d}").exists()
    resumed = train(*settings, folder="broken")
    assert_same_weights(resumed, whole)
    assert untimed(resumed) == untimed(whole)


def test_only_records_with_an_oracle_are_supervised_and_the_method_draws_from_all(train, tmp_path):
    rows = [{"prompt": f"say {word}"} | ({"answer": word} if n < 2 else {}) for n, word in enumerate(tiny.WORDS[:8])]
    data = f"data.train_files={tiny.write_jsonl(tmp_path / 'few.jsonl', rows)}", "data.val_files=null"
    run = train(*TWO_PHASES, *data, rewards("constant"), "data.min_oracle_reward=null", "trainer.steps=null")
    prompts = [group["prompt"] for group in groups(run)]
    assert set(prompts[:12]) == {"say red", "say green"}
    assert sorted(prompts[12:]) == sorted(r["prompt"] for r in rows)


def test_the_method_does_not_repeat_the_supervised_steps_order(train):
    drawn = [group["row"] for group in groups(train(*TWO_PHASES, "trainer.steps=6"))]
    assert sorted(drawn[:12]) == sorted(drawn[12:])
    assert drawn[:12] != drawn[12:]


def test_the_dry_run_shows_both_phases(base):
    text = describe_run(load_config([*base, "trainer.sft_steps=2", "trainer.steps=5", "trainer.dry_run=true"]))
    assert "Plan: 2 steps of 4 prompts, which is 0.67 epochs\nStages: oracle, update\nLearning rate: 3e-05" in text
    assert "Then: 3 steps of 4 prompts x 8 samples" in text


def test_without_any_oracle_it_is_refused(train, tmp_path):
    data = f"data.train_files={tiny.write_jsonl(tmp_path / 'bare.jsonl', [{'prompt': 'say red'}])}"
    with pytest.raises(InputError, match="trainer.sft_steps=1 needs records with an oracle"):
        train("trainer.sft_steps=1", data, rewards("constant"))


def test_auto_is_sft_until_the_labels_are_used_and_then_grpo(train):
    linear, short = "actor.lr_schedule=linear", ("data.prompts_per_step=12", "trainer.steps=10", "trainer.sft_lr=3e-3")
    short += ("data.val_files=null",)  # with validation, its scores would end the supervised steps
    assert_same_weights(train("algorithm=auto", "trainer.sft_lr=1e-2"), train("algorithm=sft", linear))
    assert_same_weights(train("algorithm=auto", *short), train("algorithm=grpo", "trainer.sft_steps=8", linear, *short))


def test_an_auto_run_that_ended_early_can_be_extended(train):
    settings = "algorithm=auto", "actor.lr_schedule=constant", "data.prompts_per_step=12", "data.val_files=null"
    train(*settings, folder="short")
    assert_same_weights(train(*settings, "trainer.steps=9", folder="short"), train(*settings, "trainer.steps=9"))


def test_auto_without_labels_is_grpo(train, tmp_path):
    bare = f"data.train_files={tiny.write_jsonl(tmp_path / 'bare.jsonl', [{'prompt': 'say red'}])}", rewards("rare")
    assert_same_weights(train("algorithm=auto", *bare), train("algorithm=grpo", "actor.lr_schedule=linear", *bare))


@pytest.mark.parametrize(("labelled", "steps"), [(0, 0), (3, 8), (32, 60), (240, 60), (1001, 251)])
def test_the_supervised_steps_that_auto_takes(labelled, steps):
    assert automatic_sft_steps(labelled, 4) == steps


def test_a_warm_up_can_be_a_share_of_the_run(train):
    assert series(train("actor.warmup_ratio=0.3", "trainer.steps=4"), "actor/lr") == pytest.approx(
        [5e-3, 1e-2, 1e-2, 1e-2]
    )
