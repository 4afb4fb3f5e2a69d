"""Four ranks, on a Ray that is told it has four CPUs."""

import pytest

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


def test_sharded_samplers_get_every_weight_of_sharded_actors(train):
    settings = ["actor.importance_cap=2", "data.val_files=null"]
    run = train(*settings, *FOUR_RANKS, "workers.sampler_ranks=2")
    updated_once = train(*settings, "actor.lr_schedule=linear", "actor.schedule_steps=1")
    never_updated = train(*settings, "actor.lr=0")
    assert series(run, "rollout/stale_share") == [0, 1, 1]
    assert responses(run)[THIRD_STEP] == responses(updated_once)[THIRD_STEP]
    assert responses(run)[THIRD_STEP] != responses(never_updated)[THIRD_STEP]
