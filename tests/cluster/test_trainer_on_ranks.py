"""`orarl.Trainer` under Ray."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import orarl
from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny
from tests.helpers.runs import assert_same_training, assert_same_weights, series, untimed, weights

pytestmark = pytest.mark.slow
RECORDS = tiny.rows()
SETTINGS = {"rollout.max_new_tokens": 6, "reward.processes": 0, "actor.lr": 1e-2, "data.shuffle": False}
SETTINGS |= {"algorithm": "orarl", "model.dtype": "float32"}


def test_on_two_ranks_a_loop_over_a_loaded_model_equals_a_fit_that_was_stopped_and_resumed(
    model_dir, tmp_path, shared_ray
):
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    with torch.no_grad():
        model.model.norm.weight.mul_(1.5)
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    on_ranks = SETTINGS | {"workers": "ray", "workers.world_size": 2, "workers.address": shared_ray}

    def make(folder, settings=on_ranks, **arguments):
        return orarl.Trainer(
            model, RECORDS, tokenizer=tokenizer, output_dir=tmp_path / folder, settings=settings, **arguments
        )

    stopped = make("fit", callbacks=[lambda trainer, metrics: trainer.stop()]).fit()
    assert series(RunFolder(stopped.path), "step") == [1]
    fitted = RunFolder(make("fit").fit().path)

    with make("loop") as trainer:
        for start in (0, 4, 8):
            batch = trainer.rollout(RECORDS[start : start + 4])
            batch = trainer.score(batch)
            batch = trainer.advantages(batch)
            trainer.update(batch)
        trainer.save()
        assert trainer.update(trainer.advantages(trainer.score(trainer.rollout(RECORDS[:1]))))["actor/rows"] == 4

    assert_same_weights(trainer.run, fitted)
    assert untimed(trainer.run)[:3] == untimed(fitted)
    assert weights(fitted)["model.norm.weight"].mean() > 1.4
    assert_same_training(fitted, RunFolder(make("local", SETTINGS).fit().path))
