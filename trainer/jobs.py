"""Training and evaluation from a checked config: build the parts, cheapest check first, and free them afterwards."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from orarl import atomic
from orarl.config.checks import check_world_size
from orarl.config.schema import Config
from orarl.data.generated import timelines
from orarl.data.model_files import ModelFiles, locate
from orarl.data.reading import read_records
from orarl.data.samplers import build_sampler, choose_pool
from orarl.data.types import Example, Record
from orarl.errors import InputError
from orarl.serving import adopt_settings
from orarl.tasks import get_task
from orarl.trainer.dataset import ExampleBuilder, TrainingSet
from orarl.trainer.draws import Draws
from orarl.trainer.dry_run import describe
from orarl.trainer.identity import check_unchanged, run_identity
from orarl.trainer.loop import Loop
from orarl.trainer.masks import check_segmenter, with_masks
from orarl.trainer.run_folder import RunFolder
from orarl.trainer.schedule import planned_steps
from orarl.trainer.stage import Context
from orarl.trainer.step import Step
from orarl.trainer.trackers import tracking
from orarl.trainer.validation import Prediction, Validator, benchmark_metrics, split_by, summarise, validation_tokens
from orarl.workers import ray_cluster
from orarl.workers.group import LocalGroup, WorkerGroup
from orarl.workers.model.device import check_driver
from orarl.workers.model.loading import load_model
from orarl.workers.rewards.pool import RewardPool
from orarl.workers.worker import Setup

logger = logging.getLogger(__name__)
EVALUATION_FORMAT = 1


def train(config: Config) -> RunFolder:
    run = RunFolder(Path(str(config.trainer.output_dir)))
    with ExitStack() as stack:
        step, training, validation = stack.enter_context(_checked(config))
        context, files = step.context, step.context.files
        identity = run_identity(config, files.folder, training.fingerprint())
        loop = Loop(step, run, identity)
        stack.enter_context(run.claimed())
        if (state := run.checkpoints.newest_sound()) is not None:
            check_unchanged(state["identity"], identity, run.path)
            loop.restore(state)
        run.write_config(config)
        dropped = [{"reason": reason, "row": row} for reason, rows in training.dropped.items() for row in rows]
        atomic.write_lines(run.path / "dropped_rows.jsonl", dropped)
        loop.trackers = stack.enter_context(tracking(config, run.path, state["step"] if state else 0))

        context.workers, *others = stack.enter_context(_workers(config, files, [*training.examples, *validation], True))
        logger.info("Training on %s.", context.workers.broadcast("describe")[0])
        if others:
            context.overlap.samplers = others[0]
        loop.fit(Validator(config, validation, files, context.rewards, context.workers) if validation else None)
    return run


@contextmanager
def stepping(config: Config) -> Iterator[Step]:
    """The step with its workers started, and no run folder. Benchmarks time this."""
    with (
        _checked(config) as (step, training, _),
        _workers(config, step.context.files, training.examples, True) as groups,
    ):
        step.context.workers = groups[0]
        yield step


def dry_run(config: Config) -> str:
    """Every check that `train` makes before it takes its folder, and a description of what it would then do."""
    with _checked(config) as (step, _, validation):
        return describe(step, validation)


@contextmanager
def _checked(config: Config) -> Iterator[tuple[Step, TrainingSet, list[Example]]]:
    records, val_records = choose_pool(config, read_records(config, "train")), read_records(config, "val")
    with _scoring(config, [*records, *val_records]) as (rewards, files):
        with closing(ExampleBuilder(config, files, rewards)) as builder:
            training, validation = builder.training(records), builder.validation(val_records, validation_tokens(config))
        logger.info(training.report())
        steps = planned_steps(config, len(training.examples))
        sampler = build_sampler(config, [example.record for example in training.examples], steps)
        yield Step(Context(config, files, rewards, training.examples, Draws(sampler), steps)), training, validation


def evaluate(config: Config) -> dict[str, Any]:
    """Write `evaluation.json` and `predictions.jsonl`, and return the first."""
    records, folder = read_records(config, "val"), Path(str(config.trainer.output_dir))
    if not records:
        raise InputError("data.val_files is not set. Name the file to evaluate on.")
    adopt_settings(config)  # so that an export scores what its validation scored
    with _scoring(config, records) as (rewards, files):
        examples = ExampleBuilder(config, files, rewards).validation(records, validation_tokens(config))
        segmenter = check_segmenter(config, records)
        if config.trainer.dry_run:
            raise InputError("trainer.dry_run is for orarl.main. The rows passed their checks; unset it to evaluate.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"trainer.output_dir={folder} cannot be written: {error}. Choose another.") from error
        with _workers(config, files, examples, train=False) as (workers,):
            predictions, metrics = Validator(config, examples, files, rewards, workers)()
            if segmenter is not None:
                predictions = with_masks(predictions, segmenter, workers)

    def table(part: Sequence[Prediction]) -> dict[str, Any]:
        return {**summarise(part), "benchmark": benchmark_metrics(part)}

    result = {"format": EVALUATION_FORMAT, "model": config.model.path, **table(predictions)}
    result["failures"] = metrics["val/failures"]
    for name, attribute in (("tasks", "task"), ("sources", "source")):
        result[name] = {key: table(part) for key, part in split_by(predictions, attribute).items()}
    atomic.write_lines(folder / "predictions.jsonl", (prediction.as_json() for prediction in predictions))
    atomic.write_text(folder / "evaluation.json", atomic.to_json(result, indent=1))
    return result


@contextmanager
def _scoring(config: Config, records: Sequence[Record]) -> Iterator[tuple[RewardPool, ModelFiles]]:
    check_driver()
    if config.workers.name == "ray" and config.workers.address is None:
        ray_cluster.require_token()
    if config.rollout.max_new_tokens is None:
        own_data = config.data.train_files or config.data.val_files
        by_task = max(get_task(task).max_new_tokens for task in {record.task for record in records})
        config.rollout.max_new_tokens = by_task if own_data else timelines.MAX_NEW_TOKENS
    with closing(RewardPool(config.reward)) as rewards:
        rewards.check(records)
        files = ModelFiles(locate(config.model.path, weights=not config.trainer.dry_run), config.model)
        if config.model.freeze or config.model.lora_targets:
            load_model(files.folder, config.model, weights=False)  # a wrong module name fails on the shapes alone
        yield rewards, files


@contextmanager
def _workers(
    config: Config, files: ModelFiles, examples: Sequence[Example], train: bool
) -> Iterator[list[WorkerGroup]]:
    """The ranks that hold the actor, and then any that only sample."""
    longest = max(example.prompt.length for example in examples) + max(config.max_new_tokens, validation_tokens(config))
    setup = Setup(config, str(Path(files.folder).absolute()), int(min(longest + 1, files.context)), train)
    if config.workers.name == "local":
        with closing(LocalGroup(setup)) as group:
            yield [group]
        return
    with ray_cluster.connect(config.workers) as placement:
        check_world_size(config, sum(placement.ranks_per_node), train)
        from orarl.workers.ray_group import RayGroup

        plans = [(setup, placement)]
        if train and config.workers.sampler_ranks:  # they get merged weights, so they have no adapters
            plain = replace(config, model=replace(config.model, lora_rank=0, lora_targets=[], freeze=[]))
            actors, samplers = placement.split(config.workers.sampler_ranks)
            plans = [(setup, actors), (replace(setup, config=plain, train=False), samplers)]
        with ExitStack() as stack:
            yield [stack.enter_context(closing(RayGroup(*plan))) for plan in plans]
