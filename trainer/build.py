"""Build a run from its config. `prepare_run` checks all that needs no weights, and `open_run` then starts it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.runtime import refusals
from orarl.trainer.dataset.examples import ExampleBuilder
from orarl.trainer.dataset.holdout import without_trained_prompts
from orarl.trainer.dataset.training_set import TrainingSet
from orarl.trainer.hardware import choose_workers, count_ranks
from orarl.trainer.inputs import TrainingInputs, open_training_inputs
from orarl.trainer.logs.trackers import Log, tracking
from orarl.trainer.phase import Phase, build_phases
from orarl.trainer.run import export, protocol_config, provenance, state
from orarl.trainer.run.contents import contents_of
from orarl.trainer.run.fingerprint import RunContents, run_fingerprint
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.layout import CheckpointState, Length, RunFingerprint
from orarl.trainer.run.start import RunStart
from orarl.trainer.schedule import (
    ADAPTIVE_WARMUP_STEPS,
    default_batch,
    default_lr,
    default_sft_lr,
    is_automatic,
    lr_growth,
    new_length,
    planned_steps,
)
from orarl.trainer.validation import ResponseGenerator, ValidationSet, Validator, build_validation_set
from orarl.trainer.worker_setup import generation_config, start_job_workers, training_config
from orarl.types import Record
from orarl.workers.launch import Workers
from orarl.workers.rewards.classifier import is_classifier
from orarl.workers.weights.loading import load_model
from orarl.workers.worker_config import WorkerConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun:
    """A training run that has passed every check that needs no weights. Nothing has been written yet."""

    config: Config  # resolved: no value is left to choose, and it does not change any more
    start: RunStart
    files: ModelFiles
    builder: ExampleBuilder
    training: TrainingSet
    validation: ValidationSet
    phases: list[Phase]
    length: Length
    schemas: dict[str, Any]  # of each source, as JSON
    waived: list[str]  # what a new run would have been refused for

    @property
    def total_steps(self) -> int:
        return self.phases[-1].last_step

    @property
    def stored_config(self) -> Config:
        """The config as the run folder holds it. Its length and its workers are as they were asked for."""
        requested = self.start.requested
        return replace(self.config, workers=requested.workers).with_settings({"trainer.steps": requested.trainer.steps})

    @cached_property
    def token_limits(self) -> dict[str, int]:
        """The most tokens of a validation response, for each of the run's tasks."""
        return dict(self.validation.protocol.response_limits([*self.training.examples, *self.validation.examples]))

    @cached_property
    def first_record_of_each_source(self) -> list[Record]:
        by_origin: dict[str, Record] = {}
        for example in self.training.examples:
            by_origin.setdefault(example.record.origin, example.record)
        return list(by_origin.values())

    def method_phase(self, length: Length) -> Phase:
        """Build the method's phase as it is if the supervised steps have another length."""
        steps = planned_steps(self.start.requested.trainer, self.config.data, length)
        config = self.config.with_settings({"trainer.steps": steps})
        return build_phases(config, self.files, self.builder.rewards, self.builder.writer, self.training, length)[-1]

    def contents(self) -> RunContents:
        """Return all that decides whether another command is the same run."""
        return contents_of(self.stored_config, self.files, self.training, self.validation)

    def worker_config(self) -> WorkerConfig:
        """Return what the workers need in order to train and validate this run."""
        examples = [*self.training.examples, *self.validation.examples]
        generation = generation_config(self.config, self.files, examples, self.token_limits)
        if Path(self.files.folder) == self.start.run.path / "base":  # an exported adapter names its base by this
            generation = replace(generation, model=replace(generation.model, path=self.files.folder))
        if generation.model.dtype == "auto" and self.start.began_in_float32():
            generation = replace(generation, model=replace(generation.model, dtype="float32"))
        return training_config(generation, self.phases[-1])


@contextmanager
def prepare_run(requested: Config) -> Iterator[PreparedRun]:
    """Read and check the inputs, choose the settings that were left unset, and build the stages."""
    start = RunStart(requested)
    with ExitStack() as stack:
        with refusals.waiving(start.began_earlier) as waived:
            inputs = stack.enter_context(open_training_inputs(requested, start, waived))
            training = inputs.training
            config, length = resolve_config(requested, inputs, start)
            protocol = protocol_config.protocol_of(config)
            validation = build_validation_set(protocol, inputs.builder, inputs.val_records)
        if not config.validation.allow_overlap:
            validation = validation._replace(examples=without_trained_prompts(validation.examples, training.examples))
        _check_run_can_end_as_asked(config, validation)
        inputs.builder.close()  # its tools' processes start again if a user's loop brings further records
        logger.info(training.report())
        phases = build_phases(config, inputs.files, inputs.rewards, inputs.builder.writer, training, length)
        yield PreparedRun(
            config=config,
            start=start,
            files=inputs.files,
            builder=inputs.builder,
            training=training,
            validation=validation,
            phases=phases,
            length=length,
            schemas=inputs.schemas,
            waived=waived,
        )


def resolve_config(requested: Config, inputs: TrainingInputs, start: RunStart) -> tuple[Config, Length]:
    """Choose every setting that depends on the data, the model or the cards. Nothing else does that."""
    training = inputs.training
    records = len(training.examples)
    labelled_records = sum(example.oracle is not None for example in training.examples)
    config = replace(requested, workers=choose_workers(requested, requested.data.prompts_per_step))
    batch = requested.data.prompts_per_step
    growth = 1.0
    if batch is None:
        ranks, on_gpus = count_ranks(config)
        batch = default_batch(config, records, ranks, on_gpus)
        if on_gpus:
            growth = lr_growth(batch / default_batch(config, records))
    config = config.with_settings(
        {
            "data.fields": inputs.fields,
            "data.date": inputs.date,
            "data.prompts_per_step": batch,
            "rollout.max_new_tokens": training.max_new_tokens,
        }
    )
    length = new_length(config, records, labelled_records, validates=bool(inputs.val_records))
    length = start.choose_length(training, length)
    steps = planned_steps(config.trainer, config.data, length)
    rates = _choose_rates(config, inputs, has_sft_phase=length.supervised_steps > 0, growth=growth)
    return config.with_settings({"trainer.steps": steps} | rates), length


def _choose_rates(config: Config, inputs: TrainingInputs, has_sft_phase: bool, growth: float) -> dict[str, Any]:
    """Return the learning rates that were left unset. `growth` is their factor for a batch on several cards."""
    needs_lr = config.actor.lr is None
    needs_sft_lr = has_sft_phase and config.trainer.sft_lr is None
    if not needs_lr and not needs_sft_lr:
        return {}
    parameters = load_model(inputs.files.folder, config.model, weights=False).num_parameters()
    lora = config.model.lora_rank > 0
    if is_automatic(config):
        labelled_prompts = {example.prompt for example in inputs.training.examples if example.oracle}
        rl_rate = default_lr(parameters, lora, has_sft_phase, config.data.batch_size)
        sft_rate = default_sft_lr(parameters, lora, len(labelled_prompts))
    else:
        rl_rate = default_lr(parameters, lora, has_sft_phase)
        sft_rate = default_sft_lr(parameters, lora)

    chosen: dict[str, Any] = {}
    if needs_lr:
        chosen["actor.lr"] = growth * (rl_rate if config.algorithm.samples else sft_rate)
        if growth > 1 and not {"actor.warmup_steps", "actor.warmup_ratio"} & config.given:
            chosen["actor.warmup_steps"] = ADAPTIVE_WARMUP_STEPS
    if needs_sft_lr:
        chosen["trainer.sft_lr"] = growth * sft_rate
    return chosen


def _check_run_can_end_as_asked(config: Config, validation: ValidationSet) -> None:
    trainer = config.trainer
    if trainer.export.isdigit() and int(trainer.export) > (trainer.steps or 0):
        raise InputError(f"trainer.export={trainer.export} is past the run's {trainer.steps} steps. Lower it.")
    if not validation.examples and (trainer.export == "best" or trainer.patience):
        setting = "trainer.patience" if trainer.patience else "trainer.export=best"
        raise InputError(f"{setting} needs data.val_files or data.val_share, as the run has no validation records.")


@dataclass(frozen=True)
class OpenRun:
    """A run whose folder is claimed, and whose workers hold the starting model."""

    prepared: PreparedRun
    run: RunFolder
    fingerprint: RunFingerprint
    checkpoint: CheckpointState | None  # the state to go on from. The phases have taken up their part of it
    workers: Workers
    validator: Validator | None
    send_to_trackers: Log


@contextmanager
def open_run(requested: Config, resume: bool = False) -> Iterator[OpenRun]:
    """Prepare a run, claim its folder, describe the run there, and start its trackers and workers."""
    run = RunFolder(Path(str(requested.trainer.output_dir)))
    if resume and "trainer.output_dir" not in requested.given and not run.checkpoints.steps():
        raise InputError("resume=True goes on in the run that output_dir names. Set output_dir.")
    with ExitStack() as stack:
        prepared = stack.enter_context(prepare_run(requested))
        config = prepared.config
        contents = prepared.contents()
        fingerprint = run_fingerprint(contents)
        branch = prepared.start.plan_branch(contents, fingerprint, prepared.phases)

        stack.enter_context(run.claimed())
        checkpoint = prepared.start.take_up(
            config=prepared.stored_config,
            total_steps=prepared.total_steps,
            length=prepared.length,
            waived=prepared.waived,
            contents=contents,
            fingerprint=fingerprint,
            branch=branch,
            same_objects=resume,
        )
        global_step = 0
        if checkpoint:
            state.restore(prepared.phases, checkpoint, run.checkpoints)
            global_step = checkpoint.step
        settings = prepared.stored_config.settings()
        _describe_in_folder(run, prepared, contents, global_step)
        send_to_trackers = stack.enter_context(tracking(config.trainer, settings, run.path, global_step))

        prepared.files.folder = export.keep_base(run, prepared.files.folder, config.model.path)
        workers = stack.enter_context(start_job_workers(config, prepared.worker_config()))
        _announce(prepared, workers)
        validation = prepared.validation
        dtype = workers.actors.compute_dtype()
        export.save_protocol(run, validation.protocol, prepared.token_limits, dtype, prepared.files)
        validator = None
        if validation.examples:
            generator = ResponseGenerator(validation, prepared.files, workers.actors)
            validator = Validator(generator, prepared.builder.rewards)
        yield OpenRun(prepared, run, fingerprint, checkpoint, workers, validator, send_to_trackers)


def _describe_in_folder(run: RunFolder, prepared: PreparedRun, contents: RunContents, global_step: int) -> None:
    run.write_config(prepared.stored_config.settings())
    run.write_schemas(prepared.schemas)
    code = [name for _, name in prepared.config.parts() if not is_classifier(name)]
    provenance.record(run, global_step, code, contents.templates)
    run.write_unused(prepared.training.dropped, prepared.training.without_oracle)


def _announce(prepared: PreparedRun, workers: Workers) -> None:
    config = prepared.config
    logger.info("Training on %s.", workers.actors.describe())
    logger.info("Responses are generated by %s.", (workers.samplers or workers.actors).describe_engine())
    logger.info("A step has %d prompts. The learning rate is %g.", config.data.batch_size, config.actor.lr)
    logger.info(workers.actors.describe_memory())
    if not prepared.validation.examples:
        logger.info("The run has no validation, and exports its last step. Set data.val_files or data.val_share.")
    if len(prepared.phases) == 1:
        return
    sft_steps = prepared.phases[0].last_step
    if prepared.length.adaptive:
        steps = f"Until val/score levels off, up to {sft_steps} steps"
    elif config.trainer.minutes:
        steps = f"The first {sft_steps} steps"
    else:
        steps = f"{sft_steps} of the {prepared.total_steps} steps"
    logger.info("%s are supervised, at a rate of %g.", steps, config.trainer.sft_lr)
