"""The workers, the batch and the rates follow the cards, and a resumed run keeps what decides its result."""

import pytest

from orarl.trainer.build import prepare_run
from orarl.trainer.run.settings import load_config
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights


@pytest.fixture
def resolved(base, tmp_path, monkeypatch):
    """Return the config of a run on 2,400 records, as it is resolved on a machine with so many cards."""
    records = tiny.write_jsonl(tmp_path / "many.jsonl", tiny.rows(2400))

    def resolve(cards, *overrides):
        monkeypatch.setattr("orarl.trainer.hardware.visible_gpus", lambda: cards)
        settings = [*base, f"data.train_files={records}", "actor.lr=null", f"trainer.output_dir={tmp_path / 'run'}"]
        with prepare_run(load_config([*settings, "data.min_oracle_reward=null", *overrides])) as prepared:
            assert prepared.stored_config.workers.name in ("auto", "local")
            return prepared.config

    return resolve


@pytest.mark.parametrize(
    ("cards", "overrides", "workers", "batch"),
    [
        (0, ["algorithm=auto"], ("local", None), 16),
        (1, ["algorithm=auto"], ("local", None), 16),
        (8, ["algorithm=auto"], ("ray", 8), 128),
        (3, ["algorithm=auto"], ("ray", 3), 33),
        (8, [], ("ray", 8), 32),
        (8, ["data.prompts_per_step=6"], ("ray", 6), 6),
        (8, ["workers=local"], ("local", None), 4),
        (2, ["reward.device=cuda:1"], ("local", None), 4),
    ],
)
def test_every_card_is_used_and_the_batch_divides_over_them(resolved, cards, overrides, workers, batch):
    config = resolved(cards, *overrides)
    assert (config.workers.name, config.workers.world_size) == workers
    assert config.data.prompts_per_step == batch


def test_the_rate_and_a_warm_up_follow_the_batch(resolved):
    one, two, eight = (resolved(cards).actor for cards in (1, 2, 8))
    assert two.lr == pytest.approx(one.lr * 2**0.5)
    assert eight.lr == 2 * one.lr
    assert (one.warmup_steps, eight.warmup_steps) == (0, 8)
    assert resolved(8, "actor.lr=1e-5").actor.warmup_steps == 0


def test_a_run_that_was_planned_for_eight_cards_goes_on_as_the_same_run_on_none(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("orarl.trainer.build.count_ranks", lambda config: (8, True))
        unbroken = train("actor.lr=null")
        train("actor.lr=null", "trainer.steps=1", folder="moved")
    moved = train("actor.lr=null", folder="moved")
    assert moved.settings(["data.prompts_per_step", "actor.warmup_steps"]) == {
        "data.prompts_per_step": 8,
        "actor.warmup_steps": 8,
    }
    assert_same_weights(moved, unbroken)
