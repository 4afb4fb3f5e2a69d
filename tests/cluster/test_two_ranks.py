"""Two FSDP2 ranks against one process."""

import json

import pytest
import torch
from safetensors.torch import load_file

from orarl.workers.distributed import ray_cluster, ray_group
from tests.helpers import tiny, tiny_agent, tiny_vision
from tests.helpers.cluster import TWO_RANKS
from tests.helpers.methods import METHODS, REWARDS
from tests.helpers.runs import USER_CODE, assert_same_training, series, weights

pytestmark = pytest.mark.slow
# Each method also carries a setting that ranks could get wrong.
EXTRA_SETTINGS = {
    # With a small budget, the ranks need different numbers of micro-batches.
    "orarl": ["actor.micro_batch_tokens=30", "validation.batch_size=2", "validation.greedy_only=false"],
    "grpo": ["actor.gradient_checkpointing=true", f"{REWARDS}:flaky", "data.val_files=null"],
    "dr_grpo": ["workers.cpu_offload=true"],
    "xdr": ["model.lora_rank=2", "reference.kl_loss_coef=0.1", "actor.gradient_checkpointing=true"],
    "opmd": ["actor.mini_batches=4"],  # one group for each update, so one rank has no rows
    "seed_grpo": ["actor.share_prefix=false"],
    "sft": ["model.freeze=[layers.0]"],
}


@pytest.fixture(scope="module", autouse=True)
def started_groups(shared_ray):
    """Let one pair of rank processes serve every run here, as their imports would take most of each test.

    The yielded list holds their group, once the first run has started it.
    """
    groups = []
    group_class = ray_group.RayGroup

    def start_or_reuse(config, placement):
        if groups:
            groups[0].start(config, threads=1)
        else:
            groups.append(group_class(config, placement))
            groups[0].close = lambda: None
        return groups[0]

    placement = ray_cluster.Placement([2], cpus_per_rank=1, gpu=False, one_node=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray_group, "RayGroup", start_or_reuse)
        patch.setattr(ray_cluster, "place_ranks", lambda _: placement)  # the ranks keep the cluster's CPUs
        yield groups
    for group in groups:
        group_class.close(group)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_has_the_same_gradient_on_two_ranks(train, method):
    settings = [*METHODS[method], *EXTRA_SETTINGS.get(method, ())]
    sharded = train(*settings, *TWO_RANKS)
    single = train(*settings, "workers.cpu_offload=false")
    assert_same_training(sharded, single)
    for key in ("val/score", "val/rows", "val/mean@8"):
        assert series(sharded, key) == pytest.approx(series(single, key))
    assert "lm_head.weight" not in weights(sharded)  # the tie has survived

    norms = zip(series(sharded, "actor/grad_norm"), series(single, "actor/grad_norm"), strict=True)
    print(f"{method}: gradient norms differ by at most {max(abs(ours / theirs - 1) for ours, theirs in norms):.1e}")


def test_supervised_steps_and_then_a_teacher_are_the_same_on_two_ranks(train, tmp_path):
    settings = [
        f"teacher.path={tiny.save_model(tmp_path / 'teacher', 'mistral', seed=1)}",
        "trainer.sft_steps=2",
        "trainer.sft_lr=3e-3",
        "trainer.steps=4",
        "reference.kl_loss_coef=0.1",
    ]
    sharded = train(*settings, *TWO_RANKS)
    single = train(*settings)
    assert_same_training(sharded, single)
    assert series(sharded, "teacher/kl") == pytest.approx(series(single, "teacher/kl"), rel=1e-3)


def test_four_bit_weights_are_the_same_on_two_ranks(train):
    settings = ["model.lora_rank=2", "model.quantize=nf4", "reference.kl_loss_coef=0.1"]
    assert_same_training(train(*settings, *TWO_RANKS), train(*settings))


@pytest.mark.parametrize("setting", ["model.lora_rank=2", "model.freeze=[layers.0,norm]"])
def test_frozen_shards_are_held_in_the_compute_dtype(train, started_groups, setting):
    def master_dtypes(worker):
        return {(master.requires_grad, master.dtype) for master in worker.weights.masters.values()}

    sharded = train("model.dtype=bfloat16", setting, *TWO_RANKS)
    single = train("model.dtype=bfloat16", setting)
    _, on_second_rank = started_groups[0].run([master_dtypes, master_dtypes])
    assert on_second_rank == {(True, torch.float32), (False, torch.bfloat16)}
    assert series(sharded, "actor/grad_norm")[0] == pytest.approx(series(single, "actor/grad_norm")[0], rel=0.1)


def test_bf16_ranks_train_and_export_in_bf16(train):
    sharded = train("model.dtype=bfloat16", *TWO_RANKS)
    single = train("model.dtype=bfloat16")
    assert max(series(sharded, "rollout/logprob_gap")) < 0.03
    assert series(sharded, "actor/grad_norm")[0] == pytest.approx(series(single, "actor/grad_norm")[0], rel=0.1)
    assert json.loads((sharded.path / "model" / "config.json").read_text())["dtype"] == "bfloat16"


def test_long_responses_match_the_actor_in_a_model_wide_enough_for_packed_weights(train, tmp_path):
    wide = {"hidden_size": 512, "intermediate_size": 512, "initializer_range": 0.01, "eos_token_id": tiny.EOS}
    folder = tiny.save_model(tmp_path / "wide", template=tiny.TEMPLATE.replace("<eot>", "</s>"), **wide)
    run = train(f"model.path={folder}", "rollout.max_new_tokens=36", "actor.lr=1e-5", *TWO_RANKS)
    assert min(series(run, "rollout/truncated_share")) > 0
    assert max(series(run, "rollout/logprob_gap")) < 1e-5


def test_nan_on_one_rank_moves_no_weight(train, model_dir):
    run = train(f"algorithm.loss={USER_CODE}:nan_loss", *TWO_RANKS)
    assert series(run, "actor/skipped_updates") == [1] * 3
    torch.testing.assert_close(weights(run), load_file(model_dir / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("smolvlm", "model.lora_rank=2"),
        ("qwen2_5_vl", "model.lora_rank=0"),
        ("qwen3_vl", "model.train_vision=true"),
        ("qwen3_5", "model.train_vision=true"),
    ],
)
def test_ranks_may_call_the_vision_tower_unequally_often(train, tmp_path, kind, setting):
    records = tiny_vision.write_rows(tmp_path)
    settings = [
        f"model.path={tiny_vision.save_model(tmp_path / 'model', kind)}",
        f"data.train_files={records}",
        f"data.val_files={records}",
        f"{REWARDS}:spread",
        setting,
        "data.prompts_per_step=2",
        "data.shuffle=false",
        "actor.lr=1e-4",
        "trainer.steps=2",  # in the second, one rank has text and the other has frames
    ]
    assert_same_training(train(*settings, *TWO_RANKS), train(*settings))


def test_episodes_and_a_curriculum_are_the_same_on_two_ranks(train, tmp_path):
    model = tiny_agent.save_model(tmp_path / "model")
    settings = [*tiny_agent.settings(tmp_path, model), "sampler=unlock"]
    assert_same_training(train(*settings, *TWO_RANKS, "tools.processes=1"), train(*settings))


def test_a_trl_environment_is_the_same_on_two_ranks(train, tmp_path):
    settings = tiny_agent.in_environment(tiny_agent.save_model(tmp_path / "model"))
    assert_same_training(train(*settings, *TWO_RANKS), train(*settings))


@pytest.mark.parametrize(
    "agent", [f"{tiny_agent.AGENTS}:two_contexts", tiny_agent.FRAMEWORK_AGENT], ids=["openai", "sdk"]
)
def test_an_agent_is_the_same_on_two_ranks(train, tmp_path, agent):
    settings = tiny_agent.with_agent(tmp_path, tiny_agent.save_model(tmp_path / "model"), agent)
    assert_same_training(train(*settings, *TWO_RANKS), train(*settings))


def test_an_openenv_server_is_the_same_on_two_ranks(train, tmp_path):
    calls = [call.replace("echo", "step") for call in tiny_agent.CALLS]
    model = tiny_agent.save_model(tmp_path / "model", calls=calls)
    with tiny_agent.openenv_server("actions", 6) as url:
        settings = tiny_agent.in_environment(model, f"env.url={url}")
        assert_same_training(train(*settings, *TWO_RANKS), train(*settings))
