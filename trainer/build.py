"""From a checked config to the parts of a job, cheapest check first. `method.py` makes its steps."""

import datetime
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from orarl import redaction
from orarl.algorithm.settings import AlgorithmConfig
from orarl.config import exported
from orarl.config.checks import check, check_world_size
from orarl.config.kept import kept_by
from orarl.config.schema import KEYS, Config
from orarl.data.samplers import choose_pool
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.models.hub import locate
from orarl.prompting.prompts import PromptBuilder
from orarl.prompting.reading import read_records
from orarl.tasks import TASKS
from orarl.trainer import exports
from orarl.trainer.checkpoints import REWARD
from orarl.trainer.dataset import ExampleBuilder, TrainingSet
from orarl.trainer.dry_run import describe
from orarl.trainer.evaluation import write_evaluation
from orarl.trainer.identity import Identity, digest, run_identity, weights_fingerprint
from orarl.trainer.load import load_of
from orarl.trainer.loop import Loop
from orarl.trainer.masks import check_segmenter, with_masks
from orarl.trainer.method import phases_of, with_rates
from orarl.trainer.phases import Phases
from orarl.trainer.reply_limits import check_room, default_limit, limits_by_task
from orarl.trainer.resuming import state_to_resume
from orarl.trainer.run_folder import RunFolder
from orarl.trainer.stage import REFERENCE, TEACHER
from orarl.trainer.step import Step
from orarl.trainer.trackers import tracking
from orarl.trainer.validation import Answerer, ValidationSet, Validator
from orarl.types import Example, Record
from orarl.workers import ray_cluster
from orarl.workers.backends.device import check_driver
from orarl.workers.frozen import FrozenSource
from orarl.workers.group import LocalGroup, WorkerGroup
from orarl.workers.orders import Setup
from orarl.workers.planning import plan_dry_run
from orarl.workers.rewards.pool import RewardPool
from orarl.workers.weights.loading import load_model
from orarl.workers.weights.lora import fused_experts

logger = logging.getLogger(__name__)
# Where these are unset, a run keeps what was chosen at its start.
CHOSEN = "actor.lr", "trainer.sft_lr", "rollout.max_new_tokens", "data.date"
# Of these, a run knows what they lead to.
BY_CONTENT = "model.path", "model.revision", "model.adapter", "teacher.path", "data.format_prompt", "data.encoding"


class Plan(NamedTuple):
    """A training run that has passed every check that needs no weights. Its config has no value left to choose."""

    config: Config
    phases: Phases
    training: TrainingSet
    validation: ValidationSet

    @property
    def step(self) -> Step:
        return self.phases.method


def train(asked: Config) -> RunFolder:
    run = RunFolder(Path(str(asked.trainer.output_dir)))
    with ExitStack() as stack:
        config, phases, training, validation = stack.enter_context(planned(asked))
        context, files, settings = phases.method.context, phases.method.context.files, config.settings()
        identity = _identity(config, files, training, validation)
        loop = Loop(phases, run, identity, config.trainer)
        stack.enter_context(run.claimed())
        if state := state_to_resume(run, identity, training, files, settings, kept_by(run), context.steps):
            loop.restore(state)
        else:
            chosen = [key for key in CHOSEN if asked.settings()[key] != settings[key]]
            run.write_marker({"kept": {key: [None, settings[key]] for key in chosen}})
        run.write_config(settings)
        run.write_unused(training.dropped, training.without_oracle)
        loop.trackers = stack.enter_context(tracking(config.trainer, settings, run.path, state["step"] if state else 0))

        examples = [*training.examples, *validation.examples]
        limits = _limits(config, examples)
        described = exported.describe(config, limits, media=files.vision is not None)
        files.folder = exports.keep_base(run, files.folder)
        if Path(files.folder) == run.path / "base":  # an adapter names its base by this
            config = config.with_settings({"model.path": files.folder})
        setup = worker_setup(config, files, examples, limits, phases.method)
        workers, *samplers = stack.enter_context(_workers(config, setup))
        phases.use(workers)
        context.source.overlap.samplers = samplers[0] if samplers else None
        logger.info("Training on %s. The learning rate is %g.", workers.broadcast("describe")[0], config.actor.lr)
        logger.info(workers.broadcast("memory.__str__")[0])
        for first in phases.steps[:-1]:
            count = first.context.steps
            logger.info(
                "%d of the %d steps are supervised, at a rate of %g.", count, context.steps, config.trainer.sft_lr
            )

        validator = Validator(_answerer(config, validation, files, workers), context.rewards)
        template, which = config.data.format_prompt, config.trainer.export
        export = partial(exports.export, run, workers, which, described, template)
        loop.fit(validator if validation.examples else None, config.validation.before_training, export)
    return run


@contextmanager
def stepping(asked: Config) -> Iterator[Step]:
    """The step with its workers started, and no run folder. Benchmarks time this."""
    with planned(asked) as (config, phases, training, _):
        step = phases.method
        setup = worker_setup(config, step.context.files, training.examples, {}, step)
        with _workers(config, setup) as (step.context.workers,):
            yield step


def dry_run(asked: Config) -> str:
    """Every check that `train` makes before it takes its folder, and a description of what it would then do."""
    with planned(asked) as (config, phases, training, validation):
        examples, step = [*training.examples, *validation.examples], phases.method
        setup = worker_setup(config, step.context.files, examples, _limits(config, examples), step)
        return describe(phases, validation.examples, config.trainer, config.validation, plan_dry_run(setup))


def fingerprints(asked: Config) -> tuple[Identity, int, str]:
    """After those checks: what the run would be made of, its steps, and a digest of its validation records."""
    with planned(asked) as (config, phases, training, validation):
        context, records = phases.method.context, [example.record for example in validation.examples]
        questions = digest([(record.text, str(record.answer)) for record in records])
        return _identity(config, context.files, training, validation), context.steps, questions


@contextmanager
def planned(config: Config) -> Iterator[Plan]:
    run, seed = RunFolder(Path(str(config.trainer.output_dir))), config.trainer.seed
    records, val_records = choose_pool(config.sampler, records_of(config, "train"), seed), records_of(config, "val")
    scored = [*(records if _method(config).uses_reward else ()), *val_records]
    with _scoring(config, scored, exports.own_base(run, config.model.path)) as (rewards, files):
        if config.data.date is None and files.turns.template.tells_date:
            config = config.with_settings({"data.date": datetime.date.today().isoformat()})
        predates_checks = run.marker().get("began_in_format") == 1 and bool(run.checkpoints.steps())
        with closing(example_builder(config, files, rewards, lenient=predates_checks)) as builder:
            training = builder.training(records, config.media, config.rollout.max_new_tokens, val_records)
            config = config.with_settings({"rollout.max_new_tokens": training.max_new_tokens})
            validation = _validation(config, builder, val_records, {})
        logger.info(training.report())

        config = with_rates(config, files)
        yield Plan(config, phases_of(config, files, rewards, builder.writer, training), training, validation)


def evaluate(config: Config) -> dict[str, Any]:
    """Write `evaluation.json` and `predictions.jsonl`, and return the first."""
    config, trained = _as_validated(config)
    if not (records := records_of(config, "val")):
        raise InputError("data.val_files is not set. Name the file to evaluate on.")
    with _scoring(config, records) as (rewards, files):
        builder, folder = example_builder(config, files, rewards), Path(str(config.trainer.output_dir))
        config = _with_limit(config, records, files, builder.label_lengths(records))
        validation = _validation(config, builder, records, trained)
        segmenter = check_segmenter(config.validation.segmenter, records)
        if config.trainer.dry_run:
            raise InputError(
                "trainer.dry_run is for orarl.main. The records passed their checks; unset it to evaluate."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"trainer.output_dir={folder} cannot be written: {error}. Choose another.") from error
        with _answering(config, validation, files) as answerer:
            predictions, metrics = Validator(answerer, rewards)()
            if segmenter is not None:
                predictions = with_masks(predictions, segmenter, answerer.workers)
    return write_evaluation(folder, config.settings(), validation.limits, predictions, metrics)


def generate(config: Config) -> list[str]:
    """The greedy reply to each record of `data.val_files`, which needs no label."""
    config, trained = _as_validated(config, without=("reward.function",))
    if config.data.task is None and len(trained) == 1 and (task := next(iter(trained))) in TASKS:
        config = config.with_settings({"data.task": task})  # its records named it, and a bare prompt cannot
    check_driver()
    records, files = (
        read_records(config.data, "val", own_reward=True),
        ModelFiles(locate(config.model.path, revision=config.model.revision), config.model),
    )
    config = _with_limit(config, records, files, [])
    prompts = PromptBuilder(files, config.data, config.tools.functions)
    examples = prompts.examples(records, config.validation.media_limits(config.media))
    questions = ValidationSet(examples, _limits(config, examples, trained), lambda _: None)
    check_room(examples, questions.limits, files.context)
    with _answering(config, questions, files) as answerer:
        return [greedy.text for (greedy,) in answerer(k=0)]


def records_of(config: Config, split: str) -> list[Record]:
    unscored = split == "train" and not _method(config).uses_reward
    return read_records(config.data, split, own_reward=unscored or "task" not in config.reward.function)


def _method(config: Config) -> AlgorithmConfig:
    """As the records see it: supervised steps need oracles too."""
    return replace(config.algorithm, oracle=True) if config.trainer.sft_steps else config.algorithm


def example_builder(config: Config, files: ModelFiles, rewards: RewardPool, lenient: bool = False) -> ExampleBuilder:
    return ExampleBuilder(
        config.data, config.tools, _method(config), files, rewards, lenient, bool(config.trainer.sft_steps)
    )


def worker_setup(
    config: Config, files: ModelFiles, examples: Sequence[Example], limits: Mapping[str, int], step: Step | None = None
) -> Setup:
    """For these examples, with these token limits by task. Without a step, for ranks that only generate."""
    load = load_of(examples, max([config.rollout.token_limit, *limits.values()]), files, step)
    folder, model = str(Path(files.folder).absolute()), config.model
    moves = config.reference.ema or bool(config.trainer.sft_steps)
    known = {
        REFERENCE: FrozenSource(
            None if model.lora_rank and not (moves or model.adapter) else folder, model, follows=moves
        )
    }
    if step and TEACHER in step.models and (path := config.teacher.path):
        known[TEACHER] = FrozenSource(
            str(Path(locate(path, "teacher.path", not config.trainer.dry_run)).absolute()), model.plain(path)
        )
    if unknown := step and step.models - known.keys():
        raise InputError(f"A stage asks for the model {unknown.pop()!r}, but there is only {', '.join(known)}.")
    return Setup(
        folder=folder,
        model=model,
        actor=config.actor,
        rollout=config.rollout,
        tools=config.tools,
        workers=config.workers,
        memory=config.memory,
        load=load,
        template_kwargs=config.data.template_kwargs,
        feature_cache_gb=config.media.feature_cache_gb,
        seed=config.trainer.seed,
        max_tokens=int(min(sum(load.answered) + 1, files.context)),
        objective=step.context.objective if step else None,
        exact_entropy=config.entropy.mode == "exact",
        frozen={name: known[name] for name in sorted(step.models)} if step else {},
        secrets=redaction.known(),
    )


def _identity(config: Config, files: ModelFiles, training: TrainingSet, validation: ValidationSet) -> Identity:
    method, model = config.algorithm, config.model
    fixed = {
        key: value for key, value in config.settings().items() if not KEYS[key][1]["free"] and key not in BY_CONTENT
    }
    code = {
        REWARD: [*config.reward.function, config.data.task or ""],
        "the tools' code": config.tools.functions,
        "the method's code": [
            *method.collect,
            *method.stages,
            method.estimator,
            method.loss,
            *method.terms,
            model.family or "",
        ],
    }
    teacher = config.teacher.path if config.teacher.weight else None
    fixed["the teacher"] = teacher and weights_fingerprint(Path(locate(teacher, "teacher.path")))
    fixed["the starting adapter"] = model.adapter and weights_fingerprint(Path(model.adapter))
    return run_identity(fixed, code, files, training, validation)


def _as_validated(config: Config, without: tuple[str, ...] = ()) -> tuple[Config, Mapping[str, int]]:
    """Where `model.path` is an export: the settings of its validation, and its token limits by task."""
    if not (saved := exported.read(Path(config.model.path))):
        return config, {}
    config = exported.adopted(config, saved, without)
    check(config, train=False)
    return config, {} if config.rollout.max_new_tokens else saved["max_new_tokens_by_task"]


def _with_limit(config: Config, records: Sequence[Record], files: ModelFiles, labels: Sequence[int]) -> Config:
    limit = config.rollout.max_new_tokens or default_limit(config.data, records, labels, files.context / 2)
    return config.with_settings({"rollout.max_new_tokens": limit})


def _limits(config: Config, examples: Sequence[Example], trained: Mapping[str, int] | None = None) -> dict[str, int]:
    return limits_by_task(examples, config.validation.max_new_tokens, trained or {}, config.rollout.token_limit)


def _validation(
    config: Config, builder: ExampleBuilder, records: Sequence[Record], trained: Mapping[str, int]
) -> ValidationSet:
    examples = builder.validation(records, config.validation.media_limits(config.media))
    validation = ValidationSet(examples, _limits(config, examples, trained), builder.writer.label)
    check_room(examples, validation.limits, builder.files.context)
    if examples and (answer := validation.label_answer(examples[0])):
        builder.rewards.check_verdict(answer)
    return validation


def _answerer(config: Config, data: ValidationSet, files: ModelFiles, workers: WorkerGroup) -> Answerer:
    return Answerer(config.validation, config.trainer.seed, data, files, workers)


@contextmanager
def _answering(config: Config, data: ValidationSet, files: ModelFiles) -> Iterator[Answerer]:
    with _workers(config, worker_setup(config, files, data.examples, data.limits)) as (workers,):
        logger.info("Answering on %s.", workers.broadcast("describe")[0])
        yield _answerer(config, data, files, workers)


@contextmanager
def _scoring(
    config: Config, records: Sequence[Record], folder: str | None = None
) -> Iterator[tuple[RewardPool, ModelFiles]]:
    """`folder` holds the model in place of `model.path`."""
    check_driver()
    with closing(RewardPool(config.reward)) as rewards:
        rewards.check(records)
        model = config.model
        files = ModelFiles(
            folder or locate(model.path, weights=not config.trainer.dry_run, revision=model.revision), model
        )
        if model.freeze or model.lora_rank:  # a wrong module name fails on the shapes alone
            shapes = load_model(files.folder, model, weights=False)
            if model.lora_rank and (fused := fused_experts(shapes)):
                logger.warning("The experts stay frozen: LoRA has no adapter for fused tensors such as %s.", fused[0])
        yield rewards, files


@contextmanager
def _workers(config: Config, setup: Setup) -> Iterator[list[WorkerGroup]]:
    """The ranks that hold the actor, and then any that only sample."""
    if config.workers.name == "local":
        with closing(LocalGroup(setup)) as group:
            yield [group]
        return
    with ray_cluster.connect(config.workers) as placement:
        trains = setup.objective is not None
        check_world_size(config, sum(placement.ranks_per_node), trains)
        from orarl.workers.ray_group import RayGroup

        plans = [(setup, placement)]
        if trains and config.workers.sampler_ranks:
            actors, samplers = placement.split(config.workers.sampler_ranks)
            alone = replace(setup, objective=None, frozen={}, load=replace(setup.load, groups=0))
            plans = [(setup, actors), (replace(alone, workers=replace(setup.workers, shard_size=None)), samplers)]
        with ExitStack() as stack:
            yield [stack.enter_context(closing(RayGroup(*plan))) for plan in plans]
