"""From a checked config to the parts of a job, cheapest check first. `method.py` makes its steps."""

import datetime
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from orarl.algorithm.groups import group_rows
from orarl.config.checks import check_world_size
from orarl.config.schema import Config
from orarl.data.samplers import choose_pool
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.models.hub import locate
from orarl.prompts.records.reading import read_records
from orarl.prompts.records.schema import describe_schemas, schemas_as_json, source_schemas
from orarl.runtime import redaction, refusals
from orarl.tasks import task_of
from orarl.trainer.dataset.examples import FIRST_START, ExampleBuilder, TrainingSet
from orarl.trainer.dataset.oracle_checks import Start
from orarl.trainer.dry_run import describe
from orarl.trainer.load import load_of
from orarl.trainer.logs.trackers import tracking
from orarl.trainer.loop import Loop
from orarl.trainer.method import phases_of, supervised_steps, with_rates
from orarl.trainer.phases import Phases
from orarl.trainer.record_cache import RecordCache
from orarl.trainer.record_store import Prepared
from orarl.trainer.run import checkpoint_ref, exported, migrations, provenance, trust
from orarl.trainer.run import export as exports
from orarl.trainer.run.branch import Branch
from orarl.trainer.run.contents import contents_of, method_of_records
from orarl.trainer.run.fingerprint import RunContents, RunFingerprint, run_fingerprint
from orarl.trainer.run.folder import Length, RunFolder
from orarl.trainer.run.pinned_defaults import kept_by
from orarl.trainer.run.resume import state_to_resume
from orarl.trainer.schedule import planned_steps
from orarl.trainer.stage import REFERENCE, TEACHER
from orarl.trainer.step import Step
from orarl.trainer.validation import Answerer, ValidationSet, Validator, validation_set
from orarl.types import Example, Record
from orarl.workers.backends.device import check_driver
from orarl.workers.distributed import ray_cluster
from orarl.workers.frozen import FrozenSource
from orarl.workers.group import LocalGroup, WorkerGroup
from orarl.workers.memory.planning import plan_dry_run
from orarl.workers.rewards.classifier import is_classifier
from orarl.workers.rewards.routing import Rewards
from orarl.workers.weights.loading import load_model
from orarl.workers.weights.lora import fused_experts
from orarl.workers.worker_config import WorkerConfig

logger = logging.getLogger(__name__)
# Where these are unset, a run keeps what was chosen at its start.
CHOSEN = "actor.lr", "trainer.sft_lr", "rollout.max_new_tokens", "data.date", "data.fields"
WAIVED_SHOWN = 10


class Plan(NamedTuple):
    """A training run that has passed every check that needs no weights. Its config has no value left to choose."""

    config: Config
    phases: Phases
    training: TrainingSet
    validation: ValidationSet
    length: Length
    schemas: dict[str, Any]  # of each source, as JSON
    waived: list[str]  # what a new run would have been refused for

    @property
    def step(self) -> Step:
        return self.phases.method

    def contents(self) -> RunContents:
        return contents_of(self.config, self.step.context.files, self.training, self.validation)


def train(asked: Config, resume: bool = False) -> RunFolder:
    """With `resume`, the run in `trainer.output_dir` goes on although an object that was passed may have changed."""
    run = RunFolder(Path(str(asked.trainer.output_dir)))
    if resume and "trainer.output_dir" not in asked.given and not run.checkpoints.steps():
        raise InputError("resume=True goes on in the run that output_dir names. Set output_dir.")
    with ExitStack() as stack:
        plan = stack.enter_context(planned(asked))
        config, phases, training, validation = plan.config, plan.phases, plan.training, plan.validation
        context, files = phases.method.context, phases.method.context.files
        contents = plan.contents()
        identity = run_fingerprint(contents)
        loop = Loop(phases, run, identity, config.trainer)
        branch = _branch(plan, contents, identity)
        stack.enter_context(run.claimed())
        state = _take_up(run, asked, plan, contents, identity, branch, resume)
        if state:
            loop.restore(state)
        settings = config.settings()
        run.write_config(settings)
        run.write_schemas(plan.schemas)
        code = [name for _, name in config.parts() if not is_classifier(name)]
        provenance.record(run, state["step"] if state else 0, code, contents.templates)
        run.write_unused(training.dropped, training.without_oracle)
        loop.trackers = stack.enter_context(tracking(config.trainer, settings, run.path, state["step"] if state else 0))

        examples = [*training.examples, *validation.examples]
        protocol = validation.protocol
        limits = protocol.reply_limits(examples)
        files.folder = exports.keep_base(run, files.folder, config.model.path)
        if Path(files.folder) == run.path / "base":  # an adapter names its base by this
            config = config.with_settings({"model.path": files.folder})
        setup = worker_setup(config, files, examples, limits, phases.method)
        workers, *samplers = stack.enter_context(started(config, setup))
        phases.use(workers)
        context.source.overlap.samplers = samplers[0] if samplers else None
        logger.info("Training on %s. The learning rate is %g.", workers.broadcast("describe")[0], config.actor.lr)
        logger.info(workers.broadcast("memory.__str__")[0])
        for first in phases.steps[:-1]:
            count = first.context.steps
            logger.info(
                "%d of the %d steps are supervised, at a rate of %g.", count, context.steps, config.trainer.sft_lr
            )

        answerer = Answerer(protocol.validation, protocol.seed, validation, files, workers)
        validator = Validator(answerer, context.rewards)
        exports.save_protocol(run, protocol, limits, workers.broadcast("weights.dtype.__str__")[0], files)
        export = partial(exports.export, run, workers, config.trainer.export, files)
        loop.fit(validator if validation.examples else None, config.validation.before_training, export)
    return run


def _take_up(
    run: RunFolder,
    asked: Config,
    plan: Plan,
    contents: RunContents,
    identity: RunFingerprint,
    branch: Branch | None,
    resume: bool,
) -> dict[str, Any] | None:
    """Return the state to go on from, if there is one, and store in `run.json` what was chosen at the start."""
    unset, settings = asked.settings(), plan.config.settings()
    chosen = {key: [unset[key], settings[key]] for key in CHOSEN if unset[key] != settings[key]}
    if branch and not run.checkpoints.steps():
        branch.start(run, settings, chosen, plan.length)
    steps, kept = plan.step.context.steps, kept_by(run)
    state = state_to_resume(run, contents, identity, kept=kept, steps=steps, given=asked.given, same_objects=resume)
    if state:
        run.record_changes(state["step"], [f"a new run would be refused: {text}" for text in plan.waived])
    marker = run.marker() | {"kept": kept} if state else {"kept": chosen}
    run.write_marker(marker | {"steps": steps, "length": plan.length._asdict()})
    return state


@contextmanager
def stepping(asked: Config) -> Iterator[Step]:
    """The step with its workers started, and no run folder. Benchmarks time this."""
    with planned(asked) as plan:
        step = plan.step
        setup = worker_setup(plan.config, step.context.files, plan.training.examples, {}, step)
        with started(plan.config, setup) as (step.context.workers,):
            yield step


def dry_run(asked: Config) -> str:
    """Every check that `train` makes before it takes its folder, and a description of what it would then do."""
    with planned(asked) as plan:
        config, step, validation = plan.config, plan.step, plan.validation.examples
        if config.trainer.start_from:
            contents = plan.contents()
            _branch(plan, contents, run_fingerprint(contents))
        examples = [*plan.training.examples, *validation]
        limits = plan.validation.protocol.reply_limits(examples)
        setup = worker_setup(config, step.context.files, examples, limits, step)
        return describe(plan.phases, validation, config.trainer, config.validation, plan_dry_run(setup))


@contextmanager
def planned(config: Config) -> Iterator[Plan]:
    run, parent = RunFolder(Path(str(config.trainer.output_dir))), _parent(config)
    folder = exports.own_base(parent.run if parent else run, config.model.path)
    began_earlier = migrations.began_earlier(run)
    cache = RecordCache(config, folder, began_earlier)
    start = Start(config.trainer.dry_run, recorded_in=run.path if began_earlier else None)
    with ExitStack() as stack:
        with refusals.waiving(began_earlier) as waived:
            if known := cache.load(run.marker()["kept"]):
                config = config.with_settings({"data.fields": known.fields})
                records = [example.record for example in known.training.written]
                waived += known.waived
            else:
                config, everything = survey_records(config, read_split(config, "train"))
                records = list(choose_pool(config.sampler, everything, config.trainer.seed))
            val_records = read_split(config, "val")
            schemas = source_schemas([*records, *val_records])
            logger.info(describe_schemas(schemas))

            scored = [*records, *val_records] if method_of_records(config).uses_reward else val_records
            rewards, files = stack.enter_context(scoring(config, scored, folder))
            if config.data.date is None and files.turns.template.tells_date:
                config = config.with_settings({"data.date": datetime.date.today().isoformat()})
            with closing(example_builder(config, files, rewards, start)) as builder:
                training = known.training if known else builder.write(records, config.media)
                finish = partial(builder.finish, training, config.rollout.max_new_tokens, val_records)
                if not known:
                    if cache.keeps_checks:
                        finish()
                    cache.store(Prepared(training, config.data.fields, waived))
                if not cache.keeps_checks:
                    finish()
                config = config.with_settings({"rollout.max_new_tokens": training.max_new_tokens})
                validation = validation_set(exported.protocol_of(config), builder, val_records)
        logger.info(training.report())

        length = _length(config, run, parent, training)
        config = with_rates(config, files, length.supervised_steps)
        steps = planned_steps(config.trainer, config.data, length.records, length.supervised_steps)
        with_steps = config.with_settings({"trainer.steps": steps})
        phases = phases_of(with_steps, files, rewards, builder.writer, training, length.supervised_steps)
        first_lines = list(dict.fromkeys(text.splitlines()[0] for text in waived))
        yield Plan(config, phases, training, validation, length, schemas_as_json(schemas), first_lines[:WAIVED_SHOWN])


def _length(
    config: Config, run: RunFolder, parent: checkpoint_ref.CheckpointRef | None, training: TrainingSet
) -> Length:
    """Choose the length at a run's start, and read it back later. A branch does not return to supervised steps."""
    asked, records = config.trainer.sft_steps, len(training.examples)
    origin = parent.run if parent else run
    stored = None
    if origin.checkpoints.steps() and origin.settings(["trainer.sft_steps"]).get("trainer.sft_steps", 0) == asked:
        stored = migrations.stored_length(origin, records + sum(map(len, training.dropped.values())))
    if stored and not parent:
        return stored
    if stored and parent and parent.step >= stored.supervised_steps:
        return Length(stored.supervised_steps, records)
    return Length(supervised_steps(config, training), records)


def _parent(config: Config) -> checkpoint_ref.CheckpointRef | None:
    """The checkpoint that a branch has yet to start from."""
    begun = RunFolder(Path(str(config.trainer.output_dir))).checkpoints.steps()
    return checkpoint_ref.start_of(name) if (name := config.trainer.start_from) and not begun else None


def _branch(plan: Plan, contents: RunContents, identity: RunFingerprint) -> Branch | None:
    parent = _parent(plan.config)
    return Branch(parent, kept_by(parent.run), contents, identity, plan.phases) if parent else None


def read_split(config: Config, split: str) -> list[Record]:
    unscored = split == "train" and not method_of_records(config).uses_reward
    rewards, needs_task = None if unscored else config.reward.function, config.algorithm.samples or split == "val"
    return read_records(config.data, split, rewards, bool(config.env.name), needs_task=needs_task)


def survey_records(config: Config, records: Sequence[Record]) -> tuple[Config, Sequence[Record]]:
    """With what the tasks learn from all records, such as the classes, in `data.fields` and in each record."""
    found: dict[str, Any] = {}
    for places in group_rows(record.custom_task or record.task for record in records).values():
        found |= task_of(records[places[0]]).survey([records[place] for place in places])
    if not found:
        return config, records
    return config.with_settings({"data.fields": found | config.data.fields}), [
        replace(r, fields=found | r.fields) for r in records
    ]


def example_builder(config: Config, files: ModelFiles, rewards: Rewards, start: Start = FIRST_START) -> ExampleBuilder:
    return ExampleBuilder(
        config.data,
        config.tools,
        config.env,
        config.media,
        method_of_records(config),
        files,
        rewards,
        supervises=bool(config.trainer.sft_steps),
        start=start,
    )


def worker_setup(
    config: Config, files: ModelFiles, examples: Sequence[Example], limits: Mapping[str, int], step: Step | None = None
) -> WorkerConfig:
    """For these examples, with these token limits by task. Without a step, for ranks that only generate."""
    of_sources = (own.max_new_tokens or 0 for own in config.data.source_settings("train", "val"))
    load = load_of(examples, max([config.rollout.token_limit, *limits.values(), *of_sources]), files, step)
    folder, model = str(Path(files.folder).absolute()), config.model
    marker = RunFolder(Path(str(config.trainer.output_dir))).marker()  # a branch keeps its parent's reference
    supervised = step.context.source.draws.steps_before if step else 0
    moves = bool(config.reference.ema or supervised or marker.get("reference_moved"))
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
    return WorkerConfig(
        folder=folder,
        model=model,
        actor=config.actor,
        rollout=config.rollout,
        tools=config.tools,
        env=config.env,
        media=config.media,
        workers=config.workers,
        memory=config.memory,
        load=load,
        template_kwargs=config.data.template_kwargs,
        seed=config.trainer.seed,
        max_tokens=int(min(sum(load.answered) + 1, files.context)),
        objective=step.context.objective if step else None,
        exact_entropy=config.entropy.mode == "exact",
        frozen={name: known[name] for name in sorted(step.models)} if step else {},
        secrets=redaction.known(),
    )


@contextmanager
def scoring(
    config: Config, records: Sequence[Record], folder: str | None = None
) -> Iterator[tuple[Rewards, ModelFiles]]:
    """`folder` holds the model in place of `model.path`."""
    check_driver()
    trust.remember_config(config, folder)
    with closing(
        Rewards(config.reward, [own.reward for own in config.data.source_settings("train", "val")])
    ) as rewards:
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
def started(config: Config, setup: WorkerConfig) -> Iterator[list[WorkerGroup]]:
    """The ranks that hold the actor, and then any that only sample."""
    if config.workers.name == "local":
        with closing(LocalGroup(setup)) as group:
            yield [group]
        return
    with ray_cluster.connect(config.workers) as placement:
        trains = setup.objective is not None
        check_world_size(config, sum(placement.ranks_per_node), trains)
        from orarl.workers.distributed.ray_group import RayGroup

        plans = [(setup, placement)]
        if trains and config.workers.sampler_ranks:
            actors, samplers = placement.split(config.workers.sampler_ranks)
            alone = replace(setup, objective=None, frozen={}, load=replace(setup.load, groups=0))
            plans = [(setup, actors), (replace(alone, workers=replace(setup.workers, shard_size=None)), samplers)]
        with ExitStack() as stack:
            yield [stack.enter_context(closing(RayGroup(*plan))) for plan in plans]
