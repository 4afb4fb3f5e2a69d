"""Four ranks on a Ray that is told it has four cores."""

import shutil

import pytest
import ray

from orarl.workers.distributed.ray_cluster import short_temp_dir
from tests.helpers.runs import assert_same_training, responses, series

pytestmark = pytest.mark.slow
FOUR_RANKS = "workers=ray", "workers.world_size=4"


@pytest.fixture(scope="module", autouse=True)
def _ray():
    ray.init("local", num_cpus=4, include_dashboard=False, _temp_dir=(folder := short_temp_dir()))
    yield
    ray.shutdown()
    shutil.rmtree(folder, ignore_errors=True)


def test_two_copies_of_two_shards_equal_one_rank_which_can_resume_them(train, caplog):
    settings = "reference.kl_loss_coef=0.1", "actor.max_grad_norm=0.05"
    train(*settings, *FOUR_RANKS, "workers.shard_size=2", "trainer.steps=2", folder="moved")
    assert "each of 4 ranks" in caplog.text and "workers.shard_size=2" in caplog.text
    assert_same_training(train(*settings, folder="moved"), train(*settings))


def test_sharded_samplers_get_every_weight_of_sharded_actors(train):
    common = "actor.importance_cap=2", "data.val_files=null"
    run = train(*common, *FOUR_RANKS, "workers.sampler_ranks=2")
    once = train(*common, "actor.lr_schedule=linear", "actor.schedule_steps=1")
    assert series(run, "rollout/stale_share") == [0, 1, 1]
    assert responses(run)[8:] == responses(once)[8:] != responses(train(*common, "actor.lr=0"))[8:]
