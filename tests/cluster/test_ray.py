"""Runs that start, move between and lose Ray ranks."""

import io

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from PIL import Image

from orarl.errors import InputError, RunError
from orarl.trainer.run.folder import RunFolder
from tests.cluster.conftest import TWO_RANKS
from tests.helpers import tiny, tiny_vision
from tests.helpers.runs import USER_CODE, assert_same_training, responses, series, untimed, weights
from tests.trainer.test_methods import METHODS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]


def test_checkpoints_move_between_world_sizes_and_an_untied_head_stays(train, tmp_path):
    path = tiny.write_jsonl(tmp_path / "one.jsonl", tiny.rows(1))  # one rank has nothing to validate
    settings = f"model.path={tiny.save_model(tmp_path / 'untied')}", f"data.val_files={path}", *METHODS["every term"]
    for steps, workers in enumerate([TWO_RANKS, (), TWO_RANKS, ("workers=ray", "workers.world_size=1")], 1):
        moved = train(*settings, *workers, f"trainer.steps={steps}", folder="moved")
    assert_same_training(moved, train(*settings, "trainer.steps=4"))
    assert "lm_head.weight" in weights(moved) and set(series(moved, "val/rows")) == {1}


def test_an_error_on_one_rank_ends_the_run_with_its_cause(train):
    with pytest.raises(RunError, match="(?s)rank 1 failed.*only on rank one"):
        train(f"algorithm.loss={USER_CODE}:raising_loss", *TWO_RANKS)


def test_a_failure_on_every_rank_saves_the_last_whole_step(train, tmp_path):
    (flag := tmp_path / "fail").touch()
    settings = f"algorithm.loss={USER_CODE}:failing_loss", f"+algorithm.loss_args.while_there_is={flag}", *TWO_RANKS
    settings += (f"algorithm.stages=[advantage,maxent,'{USER_CODE}:StepColumn']",)
    with pytest.raises(RunError, match="in step 3"):
        train(*settings, folder="run")
    assert RunFolder(tmp_path / "run").checkpoints.steps() == [2]
    flag.unlink()
    assert_same_training(train(*settings, folder="run"), train(*settings, "workers=local", "workers.world_size=1"))


def test_requests_that_cannot_be_met_fail_at_the_start(train):
    with pytest.raises(InputError, match="needs 4 CPUs, but the cluster has 2"):
        train("workers=ray", "workers.world_size=4")
    with pytest.raises(InputError, match="Use 2 or 4"):
        train(*TWO_RANKS, "data.prompts_per_step=3")


def test_a_dead_worker_ends_the_run_and_a_joined_ray_lives_on(launch, shared_ray):
    _, errors = launch(f"algorithm.loss={USER_CODE}:dying_loss", *TWO_RANKS, f"workers.address={shared_ray}", code=1)
    assert "Error: The worker of rank 1 died" in errors
    assert ray.get(ray.remote(lambda: 7).remote()) == 7


def test_sampler_ranks_are_exactly_one_step_behind_and_a_resume_is_the_unbroken_run(train):
    common = "actor.importance_cap=2", "model.lora_rank=2", "data.val_files=null", "actor.warmup_steps=0"
    overlapped = *common, *TWO_RANKS, "workers.sampler_ranks=1"
    run = train(*overlapped)
    assert series(run, "rollout/stale_share") == [0, 1, 1]
    assert series(run, "rollout/logprob_gap")[0] < 1e-5 and min(series(run, "rollout/logprob_gap")[1:]) > 1e-3
    # Step 2 is sampled by the starting weights, and step 3 by those after one update and no more.
    assert responses(run)[4:8] == responses(train(*common, "actor.lr=0"))[4:8]
    once = train(*common, "actor.lr_schedule=linear", "actor.schedule_steps=1", "actor.min_lr_ratio=0")
    assert responses(run)[8:] == responses(once)[8:] != responses(train(*common, "actor.lr=0"))[8:]
    train(*overlapped, "trainer.steps=2", folder="resumed")
    assert untimed(train(*overlapped, folder="resumed")) == untimed(run)


def test_memory_and_the_object_store_stay_level_over_100_image_steps(train, tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 255, (200, 200, 3), dtype=np.uint8)
    rows = []
    for number in range(200):  # no image comes twice, and each travels as bytes that are large enough for the store
        Image.fromarray(np.roll(pixels, number)).save(file := io.BytesIO(), "PNG")
        rows.append({"problem": "?", "answer": "a", "image": file.getvalue(), "task": "extractive_qa"})
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "images.parquet")
    readings, log = [], RunFolder.log

    def measure(self, metrics):
        ranks = [
            p
            for p in psutil.Process().children(True)
            if "ray::Rank" in " ".join(p.as_dict(["cmdline"])["cmdline"] or [])
        ]
        own = [p.memory_info().rss - p.memory_info().shared for p in (psutil.Process(), *ranks)]
        readings.append([*own, len(ray._private.worker.global_worker.core_worker.get_all_reference_counts())])
        log(self, metrics)

    monkeypatch.setattr(RunFolder, "log", measure)
    settings = f"model.path={tiny_vision.save_model(tmp_path / 'model', 'qwen3_vl')}", "media.feature_cache_gb=1e-4"
    settings += f"data.train_files={tmp_path / 'images.parquet'}", "data.val_files=null", "data.prompts_per_step=2"
    train(*settings, *TWO_RANKS, "trainer.steps=100", "rollout.n=4", "rollout.max_new_tokens=3")
    *growth, objects = np.max(readings[75:], 0) - np.max(readings[25:50], 0)
    print("growth in MB:", np.divide(growth, 1e6), "and in objects:", objects)
    assert len(growth) == 3 and max(growth) < 8e6 and objects <= 2  # 50 steps' frames alone are 11 MB


def test_a_sampler_that_falls_behind_a_rising_rate_is_reported(train, caplog):
    rising = "algorithm=grpo", "trainer.steps=12", "actor.warmup_steps=12", "actor.lr=0.03", "data.val_files=null"
    train(*rising, *TWO_RANKS, "workers.sampler_ranks=1")
    assert caplog.text.count("The sampler's gap grows") == 1
