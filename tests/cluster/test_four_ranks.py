"""Four ranks, on a Ray that is told it has four CPUs."""

from dataclasses import replace

import pytest

from orarl.trainer.run.settings import load_config
from orarl.trainer.trainer import Trainer
from orarl.workers.worker_config import WorkerConfig
from tests.helpers.cluster import local_ray
from tests.helpers.runs import assert_same_training, responses, series

pytestmark = pytest.mark.slow
FOUR_RANKS = ("workers=ray", "workers.world_size=4")
THIRD_STEP = slice(8, None)  # a step has four groups


@pytest.fixture(scope="module", autouse=True)
def _ray():
    with local_ray(cpus=4):
        yield


def test_two_replicas_of_two_shards_equal_one_process_which_can_resume_them(train, caplog):
    settings = ["reference.kl_loss_coef=0.1", "actor.max_grad_norm=0.05"]
    train(*settings, *FOUR_RANKS, "workers.shard_size=2", "trainer.steps=2", folder="moved")
    assert "each of 4 ranks" in caplog.text
    assert "workers.shard_size=2" in caplog.text
    assert_same_training(train(*settings, folder="moved"), train(*settings))


@pytest.mark.parametrize("sampler_shards", [1, 2])
def test_samplers_get_every_weight_of_sharded_actors(train, monkeypatch, sampler_shards):
    for_samplers = WorkerConfig.for_samplers

    def with_shard_size(config):  # By itself, the plan shards them only if the model is large.
        return replace(for_samplers(config), workers=replace(config.workers, shard_size=sampler_shards))

    monkeypatch.setattr(WorkerConfig, "for_samplers", with_shard_size)
    settings = ["actor.importance_cap=2", "data.val_files=null"]
    run = train(*settings, *FOUR_RANKS, "workers.sampler_ranks=2")
    updated_once = train(*settings, "actor.lr_schedule=linear", "actor.schedule_steps=1")
    never_updated = train(*settings, "actor.lr=0")
    assert series(run, "rollout/stale_share") == [0, 1, 1]
    assert responses(run)[THIRD_STEP] == responses(updated_once)[THIRD_STEP]
    assert responses(run)[THIRD_STEP] != responses(never_updated)[THIRD_STEP]


def test_replicas_reduce_each_units_gradient_once_however_many_micro_batches_there_are(base, tmp_path):
    def count_all_reduces(worker):
        import torch.distributed as dist

        all_reduce = dist.all_reduce
        worker.reduced_sizes = []

        def counted(tensor, *arguments, **options):
            if tensor.numel() > 100:  # Metrics and norms are reduced too.
                worker.reduced_sizes.append(tensor.numel())
            return all_reduce(tensor, *arguments, **options)

        dist.all_reduce = counted

    settings = [*FOUR_RANKS, "workers.shard_size=2", "actor.micro_batch_tokens=12", "data.val_files=null"]
    with Trainer(load_config([*base, *settings, f"trainer.output_dir={tmp_path}"])) as trainer:
        trainer.workers.run([count_all_reduces] * 4)
        metrics = trainer.step()
        sizes, *_ = trainer.workers.run([lambda worker: worker.reduced_sizes] * 4)
    assert metrics["actor/tokens"] > 4 * 12
    assert len(sizes) == 3  # the two blocks, and the rest of the model
