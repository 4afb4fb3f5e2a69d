"""Read and check a job's inputs, cheapest check first: records, rewards, the model's files, and then tokens."""

import datetime
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from orarl.config.schema import Config
from orarl.data.samplers import choose_pool
from orarl.models.files import ModelFiles
from orarl.models.hub import locate
from orarl.prompts.records.reading import read_like, read_records
from orarl.prompts.records.schema import describe_schemas, schemas_as_json, source_schemas
from orarl.tasks import survey
from orarl.trainer.dataset.cache import CachedSet, RecordCache
from orarl.trainer.dataset.examples import FIRST_START, ExampleBuilder
from orarl.trainer.dataset.holdout import hold_out
from orarl.trainer.dataset.oracle_checks import CheckMode
from orarl.trainer.dataset.training_set import TrainingSet
from orarl.trainer.run import fingerprint, protocol_config, provenance, trust
from orarl.trainer.run.contents import method_of_records
from orarl.trainer.run.start import RunStart
from orarl.types import Example, Record
from orarl.workers.backends.device import check_driver
from orarl.workers.rewards.routing import Rewards
from orarl.workers.weights.loading import load_model
from orarl.workers.weights.lora import fused_experts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingInputs:
    """What a run trains on, and what was learned from reading it."""

    files: ModelFiles
    rewards: Rewards
    builder: ExampleBuilder
    training: TrainingSet
    val_records: Sequence[Record]
    schemas: dict[str, Any]  # of each source, as JSON
    fields: dict[str, Any]  # `data.fields`, with what the tasks found in the records, such as the classes
    date: str | None  # `data.date`, or today where the chat template tells the date


@contextmanager
def open_training_inputs(config: Config, start: RunStart, waived: list[str]) -> Iterator[TrainingInputs]:
    """Read and check all records, or take them from the cache. `waived` collects the refusals of a stored run."""
    cache = RecordCache(
        config,
        method=method_of_records(config),
        model_folder=start.model_folder,
        began_earlier=start.began_earlier,
        templates=protocol_config.template_paths(config).values(),
        tokenizer_files=fingerprint.tokenizer_files,
        packages=provenance.packages,
    )
    cached = cache.load(start.run.metadata.pinned_defaults)
    if cached:
        fields = cached.fields
        records = [example.record for example in cached.training.written]
        waived += cached.waived
    else:
        fields, records = survey_records(config, read_split(config, "train"))
        records = list(choose_pool(config.sampler, records, config.trainer.seed))
    reading = replace(config, data=replace(config.data, fields=fields))
    val_records = read_split(reading, "val")
    schemas = source_schemas([*records, *val_records])
    logger.info(describe_schemas(schemas))

    scored_records = [*records, *val_records] if method_of_records(config).uses_reward else val_records
    with ExitStack() as stack:
        rewards = stack.enter_context(open_rewards(config, scored_records, start.model_folder))
        files = load_model_files(config, start.model_folder)
        date = config.data.date
        if date is None and files.turns.template.tells_date:
            date = datetime.date.today().isoformat()
        reading = replace(reading, data=replace(reading.data, date=date))

        oracle_checks = CheckMode(config.trainer.dry_run, recorded_in=start.run.path if start.began_earlier else None)
        builder = stack.enter_context(closing(make_example_builder(reading, files, rewards, oracle_checks)))
        training = cached.training if cached else builder.write(records, config.media)
        if not cached:
            if cache.keeps_checks:
                builder.finish(training, config.rollout.max_new_tokens, val_records)
            cache.store(CachedSet(training, fields, waived))
        if not cache.keeps_checks:
            builder.finish(training, config.rollout.max_new_tokens, val_records)
        if not val_records:
            training, val_records = _hold_out(config, training, builder)
        yield TrainingInputs(files, rewards, builder, training, val_records, schemas_as_json(schemas), fields, date)


def _hold_out(config: Config, training: TrainingSet, builder: ExampleBuilder) -> tuple[TrainingSet, list[Record]]:
    """Return the training set without the records to validate on, and those records."""
    share = config.data.val_share
    if share == 0 or (share is None and config.sampler.names_records):
        return training, []

    def is_scorable(example: Example) -> bool:
        return builder.is_scorable(replace(example, record=_with_validation_reward(config, example.record)))

    examples, held_out = hold_out(training.examples, share, is_scorable)
    val_records = [_with_validation_reward(config, example.record) for example in held_out]
    builder.rewards.check(val_records)
    return replace(training, examples=examples, held_out=len(held_out)), val_records


def read_split(config: Config, split: str) -> list[Record]:
    """Read the records of `data.train_files` or `data.val_files`."""
    records = read_records(config.data, split, **_reading_options(config, split))
    if split == "val":
        return [_with_validation_reward(config, record) for record in records]
    return records


def _with_validation_reward(config: Config, record: Record) -> Record:
    """Return the record as validation scores it. `validation.reward` applies unless its source names a reward."""
    if not config.validation.reward or record.source_settings.reward:
        return record
    return replace(record, source_settings=record.source_settings._replace(reward=tuple(config.validation.reward)))


def read_more_records(config: Config, rows: Any, like: Record) -> list[Record]:
    """Read rows that a user's own loop gives, by the schema of the training source that `like` is from."""
    return read_like(config.data, rows, like, "records", **_reading_options(config, "train"))


def _reading_options(config: Config, split: str) -> dict[str, Any]:
    is_scored = split == "val" or method_of_records(config).uses_reward
    rewards = (config.validation.reward if split == "val" else None) or config.reward.function
    return {
        "rewards": rewards if is_scored else None,
        "in_environment": bool(config.env.name),
        "needs_task": split == "val" or config.algorithm.samples,
    }


def survey_records(config: Config, records: list[Record]) -> tuple[dict[str, Any], list[Record]]:
    """Let each task look at all its records, as to list the classes. Return `data.fields` and the records with that."""
    found = survey(records)
    if found:
        records = [replace(record, fields=found | record.fields) for record in records]
    return found | config.data.fields, records


@contextmanager
def open_rewards(config: Config, records: Sequence[Record], model_folder: str | None = None) -> Iterator[Rewards]:
    """Load the reward functions, and check that they can be called on these records."""
    check_driver()
    trust.remember_config(config, model_folder)
    of_sources = [source.reward for source in config.data.source_settings("train", "val")]
    with closing(Rewards(config.reward, [*of_sources, tuple(config.validation.reward)])) as rewards:
        rewards.check(records)
        yield rewards


def load_model_files(config: Config, model_folder: str | None = None) -> ModelFiles:
    """Read the model's config and tokenizer, from `model_folder` if there is one, and else from `model.path`."""
    model = config.model
    folder = model_folder or locate(model.path, weights=not config.trainer.dry_run, revision=model.revision)
    files = ModelFiles(folder, model)
    if model.freeze or model.lora_rank:
        shapes = load_model(files.folder, model, weights=False)  # this refuses a wrong module name
        experts = fused_experts(shapes) if model.lora_rank else []
        if experts:
            logger.warning("The experts stay frozen: LoRA has no adapter for fused tensors such as %s.", experts[0])
    return files


def make_example_builder(
    config: Config, files: ModelFiles, rewards: Rewards, start: CheckMode = FIRST_START
) -> ExampleBuilder:
    """Return what turns this job's records into examples."""
    return ExampleBuilder(
        data=config.data,
        tools=config.tools,
        env=config.env,
        media=config.media,
        method=method_of_records(config),
        files=files,
        rewards=rewards,
        supervises=bool(config.trainer.sft_steps),
        start=start,
    )
