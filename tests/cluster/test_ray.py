"""Runs that start Ray ranks, move between them, and lose them."""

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
from tests.helpers import tiny, tiny_vision
from tests.helpers.cluster import TWO_RANKS
from tests.helpers.methods import METHODS
from tests.helpers.runs import USER_CODE, assert_same_training, responses, series, untimed, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]
# A step has four groups.
SECOND_STEP = slice(4, 8)
THIRD_STEP = slice(8, None)


def test_checkpoints_move_between_world_sizes_and_an_untied_head_stays(train, tmp_path):
    one_record = tiny.write_jsonl(tmp_path / "one.jsonl", tiny.rows(1))  # so one rank has nothing to validate
    model = tiny.save_model(tmp_path / "untied")
    settings = [f"model.path={model}", f"data.val_files={one_record}", *METHODS["every term"]]
    one_ray_rank = ("workers=ray", "workers.world_size=1")
    for steps, workers in enumerate([TWO_RANKS, (), TWO_RANKS, one_ray_rank], start=1):
        moved = train(*settings, *workers, f"trainer.steps={steps}", folder="moved")
    assert_same_training(moved, train(*settings, "trainer.steps=4"))
    assert "lm_head.weight" in weights(moved)
    assert set(series(moved, "val/rows")) == {1}


def test_an_error_on_one_rank_ends_the_run_with_its_rank_and_its_cause(train):
    with pytest.raises(RunError, match="(?s)rank 1.*only on rank one"):
        train(f"algorithm.loss={USER_CODE}:raising_loss", *TWO_RANKS)


def test_a_failure_on_every_rank_saves_the_last_whole_step(train, tmp_path):
    flag = tmp_path / "fail"
    flag.touch()
    settings = [
        f"algorithm.loss={USER_CODE}:failing_loss",
        f"+algorithm.loss_args.while_there_is={flag}",
        f"algorithm.stages=[advantage,maxent,'{USER_CODE}:StepColumn']",
    ]
    with pytest.raises(RunError, match="step 3"):
        train(*settings, *TWO_RANKS, folder="run")
    assert RunFolder(tmp_path / "run").checkpoints.steps() == [2]
    flag.unlink()
    assert_same_training(train(*settings, *TWO_RANKS, folder="run"), train(*settings))


def test_more_ranks_than_the_cluster_has_room_for_are_refused(train):
    with pytest.raises(InputError, match=r"workers.world_size=4.*\b2\b"):
        train("workers=ray", "workers.world_size=4")


def test_prompts_that_do_not_divide_over_the_ranks_are_refused_with_sizes_that_do(train):
    with pytest.raises(InputError, match="data.prompts_per_step=3.*2 or 4"):
        train(*TWO_RANKS, "data.prompts_per_step=3")


def test_a_dead_worker_ends_the_run_and_a_joined_ray_lives_on(launch, shared_ray):
    _, errors = launch(f"algorithm.loss={USER_CODE}:dying_loss", *TWO_RANKS, f"workers.address={shared_ray}", code=1)
    assert "rank 1 died" in errors
    assert ray.get(ray.remote(lambda: 7).remote()) == 7


def test_sampler_ranks_are_exactly_one_step_off_policy_and_a_resume_is_the_unbroken_run(train):
    settings = ["actor.importance_cap=2", "model.lora_rank=2", "data.val_files=null", "actor.warmup_steps=0"]
    with_sampler = [*settings, *TWO_RANKS, "workers.sampler_ranks=1"]
    run = train(*with_sampler)
    first_gap, *later_gaps = series(run, "rollout/logprob_gap")
    assert series(run, "rollout/stale_share") == [0, 1, 1]
    assert first_gap < 1e-5
    assert min(later_gaps) > 1e-3

    # Step 2 is sampled by the starting weights, and step 3 by those after exactly one update.
    never_updated = train(*settings, "actor.lr=0")
    updated_once = train(*settings, "actor.lr_schedule=linear", "actor.schedule_steps=1", "actor.min_lr_ratio=0")
    assert responses(run)[SECOND_STEP] == responses(never_updated)[SECOND_STEP]
    assert responses(run)[THIRD_STEP] == responses(updated_once)[THIRD_STEP]
    assert responses(run)[THIRD_STEP] != responses(never_updated)[THIRD_STEP]

    train(*with_sampler, "trainer.steps=2", folder="resumed")
    assert untimed(train(*with_sampler, folder="resumed")) == untimed(run)


def test_sampler_ranks_run_several_steps_ahead_and_a_resume_is_the_unbroken_run(train):
    settings = [*TWO_RANKS, "workers.sampler_ranks=1", "rollout.max_staleness=3", "rollout.max_new_tokens=24"]
    settings += ["algorithm=grpo", "data.val_files=null"]
    run = train(*settings, "trainer.steps=6")
    assert series(run, "rollout/stale_share") == [0, 1, 1, 1, 1, 1]
    stopped = train(*settings, "trainer.steps=3", folder="resumed")
    waiting = stopped.checkpoints.state(3).phases[-1].sampled_ahead
    assert {uid.partition("-")[0] for uid in waiting} == {"4", "5", "6"}
    assert untimed(train(*settings, "trainer.steps=6", folder="resumed")) == untimed(run)


def test_a_sampler_that_falls_behind_a_rising_learning_rate_is_reported_once(train, caplog):
    rising = ["algorithm=grpo", "trainer.steps=12", "actor.warmup_steps=12", "actor.lr=0.03", "data.val_files=null"]
    train(*rising, *TWO_RANKS, "workers.sampler_ranks=1")
    assert caplog.text.count("The sampler's gap grows") == 1


def write_distinct_images(path, count):
    """Write records whose images all differ, and travel as bytes that are large enough for Ray's object store."""
    pixels = np.random.default_rng(0).integers(0, 255, (200, 200, 3), dtype=np.uint8)
    rows = []
    for shift in range(count):
        file = io.BytesIO()
        Image.fromarray(np.roll(pixels, shift)).save(file, "PNG")
        rows.append({"problem": "?", "answer": "a", "image": file.getvalue(), "task": "extractive_qa"})
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def private_bytes():
    """Return the unshared memory of this process, and of each rank."""
    processes = [psutil.Process()]
    for child in psutil.Process().children(recursive=True):
        command = child.as_dict(["cmdline"])["cmdline"] or []
        if "ray::Rank" in " ".join(command):
            processes.append(child)
    return [process.memory_info().rss - process.memory_info().shared for process in processes]


def test_memory_and_the_object_store_stay_level_over_100_image_steps(train, tmp_path, monkeypatch):
    memory = []
    objects = []
    log = RunFolder.log

    def measure_and_log(self, metrics):
        memory.append(private_bytes())
        objects.append(len(ray._private.worker.global_worker.core_worker.get_all_reference_counts()))
        log(self, metrics)

    def growth(readings):
        return np.max(readings[75:], axis=0) - np.max(readings[25:50], axis=0)

    monkeypatch.setattr(RunFolder, "log", measure_and_log)
    train(
        f"model.path={tiny_vision.save_model(tmp_path / 'model', 'qwen3_vl')}",
        f"data.train_files={write_distinct_images(tmp_path / 'images.parquet', count=200)}",
        "data.val_files=null",
        "data.prompts_per_step=2",
        "media.feature_cache_gb=1e-4",
        "rollout.n=4",
        "rollout.max_new_tokens=3",
        "trainer.steps=100",
        *TWO_RANKS,
    )
    print("growth in MB:", growth(memory) / 1e6, "and in objects:", growth(objects))
    assert len(growth(memory)) == 3
    assert max(growth(memory)) < 8e6  # the frames of 50 steps alone would be 11 MB
    assert growth(objects) <= 2
