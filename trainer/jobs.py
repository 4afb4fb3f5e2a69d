"""Training and evaluation from a checked config: build the parts, cheapest check first, and free them afterwards."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from orarl import atomic, export_settings
from orarl.config.checks import check, check_world_size
from orarl.config.kept import get
from orarl.config.schema import Config
from orarl.data.model_files import ModelFiles, locate
from orarl.data.reading import read_records
from orarl.data.samplers import build_sampler, choose_pool
from orarl.data.types import Example, Record
from orarl.errors import InputError
from orarl.trainer import exports
from orarl.trainer.dataset import ExampleBuilder, TrainingSet
from orarl.trainer.draws import Draws
from orarl.trainer.dry_run import describe
from orarl.trainer.evaluation import write_evaluation
from orarl.trainer.identity import run_identity
from orarl.trainer.loop import Loop
from orarl.trainer.masks import check_segmenter, with_masks
from orarl.trainer.reply_limits import check_room, default_limit, validation_limits
from orarl.trainer.resuming import state_to_resume
from orarl.trainer.run_folder import RunFolder
from orarl.trainer.schedule import default_lr, planned_steps
from orarl.trainer.stage import Context
from orarl.trainer.step import Step
from orarl.trainer.trackers import tracking
from orarl.trainer.validation import ValidationSet, Validator
from orarl.workers import ray_cluster
from orarl.workers.group import LocalGroup, WorkerGroup
from orarl.workers.model.device import check_driver
from orarl.workers.model.loading import load_model
from orarl.workers.rewards.pool import RewardPool
from orarl.workers.worker import Setup

logger = logging.getLogger(__name__)
CHOSEN = "actor.lr", "rollout.max_new_tokens"  # where these are unset, a run keeps what was chosen at its start


def train(config: Config) -> RunFolder:
    run, unset = RunFolder(Path(str(config.trainer.output_dir))), [key for key in CHOSEN if get(config, key) is None]
    with ExitStack() as stack:
        step, training, validation = stack.enter_context(_checked(config))
        context, files = step.context, step.context.files
        identity = run_identity(config, files, training, validation)
        loop = Loop(step, run, identity)
        stack.enter_context(run.claimed())
        if (state := state_to_resume(run, context, identity, training)) is not None:
            loop.restore(state)
        else:
            run.write_marker({"kept": {key: [None, get(config, key)] for key in unset}})
        run.write_config(config)
        for name, listed in (("dropped_rows", training.dropped), ("rows_without_oracle", training.without_oracle)):
            lines = ({"reason": reason, "row": row} for reason, rows in listed.items() for row in rows)
            atomic.write_lines(run.path / f"{name}.jsonl", lines)
        loop.trackers = stack.enter_context(tracking(config, run.path, state["step"] if state else 0))
        files.folder = exports.keep_base(run, files.folder)
        if Path(files.folder) == run.path / "base":  # an adapter names its base by this
            config.model.path = files.folder

        examples = [*training.examples, *validation.examples]
        limits = validation_limits(config, examples, {})
        context.workers, *others = stack.enter_context(_workers(config, files, examples, limits, train=True))
        logger.info("Training on %s. The learning rate is %g.", context.workers.broadcast("describe")[0], config.lr)
        if others:
            context.overlap.samplers = others[0]
        validator = Validator(config, validation, files, context.rewards, context.workers)
        loop.fit(validator if validation.examples else None, lambda: exports.export(run, context, limits))
    return run


@contextmanager
def stepping(config: Config) -> Iterator[Step]:
    """The step with its workers started, and no run folder. Benchmarks time this."""
    with ExitStack() as stack:
        step, training, _ = stack.enter_context(_checked(config))
        (step.context.workers,) = stack.enter_context(_workers(config, step.context.files, training.examples, {}, True))
        yield step


def dry_run(config: Config) -> str:
    """Every check that `train` makes before it takes its folder, and a description of what it would then do."""
    with _checked(config) as (step, _, validation):
        return describe(step, validation.examples)


@contextmanager
def _checked(config: Config) -> Iterator[tuple[Step, TrainingSet, ValidationSet]]:
    run = RunFolder(Path(str(config.trainer.output_dir)))
    predates_checks = run.marker().get("began_in_format") == 1 and bool(run.checkpoints.steps())
    records, val_records = choose_pool(config, read_records(config, "train")), read_records(config, "val")
    with _scoring(config, [*records, *val_records], exports.own_base(run, config)) as (rewards, files):
        if config.actor.lr is None:
            shapes = load_model(files.folder, config.model, weights=False)
            config.actor.lr = default_lr(shapes.num_parameters(), config.model.lora_rank > 0, not config.samples)
        with closing(ExampleBuilder(config, files, rewards, lenient=predates_checks)) as builder:
            training = builder.training(records, val_records)
            validation = _validation(builder, val_records, {})
        logger.info(training.report())
        steps = planned_steps(config, len(training.examples))
        if config.trainer.export.isdigit() and int(config.trainer.export) > steps:
            raise InputError(f"trainer.export={config.trainer.export} is past the run's {steps} steps. Lower it.")
        sampler = build_sampler(config, [example.record for example in training.examples], steps)
        yield Step(Context(config, files, rewards, training.examples, Draws(sampler), steps)), training, validation


def evaluate(config: Config) -> dict[str, Any]:
    """Write `evaluation.json` and `predictions.jsonl`, and return the first."""
    folder = Path(str(config.trainer.output_dir))
    trained: dict[str, int] = {}
    if saved := export_settings.read(Path(config.model.path)):  # so that an export scores what its validation scored
        export_settings.adopt_prompting(config, saved)
        export_settings.adopt_code(config, saved)
        check(config, train=False)
        trained = {} if config.rollout.max_new_tokens else saved["max_new_tokens_by_task"]
    if not (records := read_records(config, "val")):
        raise InputError("data.val_files is not set. Name the file to evaluate on.")
    with _scoring(config, records) as (rewards, files):
        builder = ExampleBuilder(config, files, rewards)
        if config.rollout.max_new_tokens is None:
            labels = builder.label_lengths(records)
            config.rollout.max_new_tokens = default_limit(config, records, labels, files.context / 2)
        validation, segmenter = _validation(builder, records, trained), check_segmenter(config, records)
        if config.trainer.dry_run:
            raise InputError("trainer.dry_run is for orarl.main. The rows passed their checks; unset it to evaluate.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"trainer.output_dir={folder} cannot be written: {error}. Choose another.") from error
        with _workers(config, files, validation.examples, validation.limits, train=False) as (workers,):
            logger.info("Evaluating on %s.", workers.broadcast("describe")[0])
            predictions, metrics = Validator(config, validation, files, rewards, workers)()
            if segmenter is not None:
                predictions = with_masks(predictions, segmenter, workers)
    return write_evaluation(config, validation.limits, predictions, metrics)


def _validation(builder: ExampleBuilder, records: Sequence[Record], trained: Mapping[str, int]) -> ValidationSet:
    examples = builder.validation(records)
    validation = ValidationSet(examples, validation_limits(builder.config, examples, trained), builder.label)
    check_room(examples, validation.limits, builder.files.context)
    if examples and (answer := validation.label_answer(examples[0])):
        builder.rewards.check_verdict(answer)
    return validation


@contextmanager
def _scoring(
    config: Config, records: Sequence[Record], folder: str | None = None
) -> Iterator[tuple[RewardPool, ModelFiles]]:
    """`folder` holds the model in place of `model.path`."""
    check_driver()
    with closing(RewardPool(config.reward)) as rewards:
        rewards.check(records)
        files = ModelFiles(folder or locate(config.model.path, weights=not config.trainer.dry_run), config.model)
        if config.model.freeze or config.model.lora_targets:
            load_model(files.folder, config.model, weights=False)  # a wrong module name fails on the shapes alone
        yield rewards, files


@contextmanager
def _workers(
    config: Config, files: ModelFiles, examples: Sequence[Example], limits: Mapping[str, int], train: bool
) -> Iterator[list[WorkerGroup]]:
    """The ranks that hold the actor, and then any that only sample."""
    longest = max(example.prompt.length for example in examples) + max([config.max_new_tokens, *limits.values()])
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
