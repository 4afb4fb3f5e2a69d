"""Two FSDP2 ranks against one process."""

import json

import pytest
import ray
import torch
from safetensors.torch import load_file

from orarl.errors import InputError, RunError
from tests import tiny, tiny_vision
from tests.cluster.conftest import TWO_RANKS
from tests.conftest import USER_CODE, assert_same_training, series, weights
from tests.trainer.test_methods import METHODS, REWARDS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]
# Each method also carries a setting that ranks could get wrong. With a small budget, ranks need unequal passes (P28).
EXTRAS = {
    "orarl": ["actor.micro_batch_tokens=30", "validation.batch_size=2", "validation.greedy_only=false"],
    "grpo": ["actor.gradient_checkpointing=true", f"{REWARDS}:flaky", "data.val_files=null"],
    "dr_grpo": ["workers.cpu_offload=true"],
    "xdr": ["model.lora_rank=2", "reference.kl_loss_coef=0.1", "actor.gradient_checkpointing=true"],
    "opmd": ["actor.mini_batches=4"],  # one group per update, so one rank has no rows
    "seed_grpo": ["actor.share_prefix=false"],
    "sft": ["model.freeze=[layers.0]"],
}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_has_the_same_gradient_on_two_ranks(train, method):
    settings = [*METHODS[method], *EXTRAS.get(method, ())]
    sharded, single = train(*settings, *TWO_RANKS), train(*settings, "workers.cpu_offload=false")
    assert_same_training(sharded, single)
    for key in ("val/score", "val/rows", "val/mean@8"):
        assert series(sharded, key) == pytest.approx(series(single, key))
    assert "lm_head.weight" not in weights(sharded)  # P27: the tie has survived
    norms = zip(series(sharded, "actor/grad_norm"), series(single, "actor/grad_norm"), strict=True)
    print(f"{method}: gradient norms differ by at most {max(abs(a / b - 1) for a, b in norms):.1e}")


def test_p22_p27_checkpoints_move_between_world_sizes_and_an_untied_head_stays(train, tmp_path):
    path = tiny.write_jsonl(tmp_path / "one.jsonl", tiny.rows(1))  # P15: one rank has nothing to validate
    settings = f"model.path={tiny.save_model(tmp_path / 'untied')}", f"data.val_files={path}", *METHODS["every term"]
    for steps, workers in enumerate([TWO_RANKS, (), TWO_RANKS, ("workers=ray", "workers.world_size=1")], 1):
        moved = train(*settings, *workers, f"trainer.steps={steps}", folder="moved")
    assert_same_training(moved, train(*settings, "trainer.steps=4"))
    assert "lm_head.weight" in weights(moved) and set(series(moved, "val/rows")) == {1}


def test_p4_bf16_ranks_train_and_export_in_bf16(train):
    run = train("model.dtype=bfloat16", *TWO_RANKS)
    assert max(series(run, "rollout/logprob_gap")) < 0.03
    assert series(run, "actor/grad_norm")[0] == pytest.approx(
        series(train("model.dtype=bfloat16"), "actor/grad_norm")[0], rel=0.1
    )
    assert json.loads((run.path / "model" / "config.json").read_text())["dtype"] == "bfloat16"


def test_p3_nan_on_one_rank_moves_no_weight(train, model_dir):
    run = train(f"algorithm.loss={USER_CODE}:nan_loss", *TWO_RANKS)
    assert series(run, "actor/skipped_updates") == [1] * 3
    torch.testing.assert_close(weights(run), load_file(model_dir / "model.safetensors"), atol=0, rtol=0)


def test_an_error_on_one_rank_ends_the_run_with_its_cause(train):
    with pytest.raises(RunError, match="(?s)rank 1 failed.*only on rank one"):
        train(f"algorithm.loss={USER_CODE}:raising_loss", *TWO_RANKS)


def test_p14_requests_that_cannot_be_met_fail_at_the_start(train):
    with pytest.raises(InputError, match="needs 4 CPUs, but the cluster has 2"):
        train("workers=ray", "workers.world_size=4")
    with pytest.raises(InputError, match="Use 2 or 4"):
        train(*TWO_RANKS, "data.prompts_per_step=3")


def test_a_dead_worker_ends_the_run_and_a_joined_ray_lives_on(launch, shared_ray):
    _, errors = launch(f"algorithm.loss={USER_CODE}:dying_loss", *TWO_RANKS, f"workers.address={shared_ray}", code=1)
    assert "Error: The worker of rank 1 died" in errors
    assert ray.get(ray.remote(lambda: 7).remote()) == 7


@pytest.mark.parametrize(
    ("kind", "setting"),
    [("smolvlm", "model.lora_rank=2"), ("qwen2_5_vl", "model.lora_rank=0")]
    + [(kind, "model.train_vision=true") for kind in ("qwen3_vl", "qwen3_5")],
)
def test_p32_ranks_may_call_the_vision_tower_unequally(train, tmp_path, kind, setting):
    rows, model = tiny_vision.write_rows(tmp_path), tiny_vision.save_model(tmp_path / "model", kind)
    settings = f"model.path={model}", f"data.train_files={rows}", f"data.val_files={rows}", f"{REWARDS}:spread", setting
    settings += (
        "data.prompts_per_step=2",
        "data.shuffle=false",
        "actor.lr=1e-4",
        "trainer.steps=2",
    )  # step 2: text, frames
    assert_same_training(train(*settings, *TWO_RANKS), train(*settings))
