"""Check what a user's own loop hands to the `Trainer`: records for `rollout`, and a batch for `update`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from orarl.batch import with_columns
from orarl.errors import InputError
from orarl.trainer.build import PreparedRun
from orarl.trainer.inputs import read_more_records
from orarl.trainer.phase import Phase
from orarl.types import Example, Record

if TYPE_CHECKING:
    from verl import DataProto


def build_examples(prepared: PreparedRun, phase: Phase, rows: Any, source: str | None) -> list[Example]:
    """Read, check and tokenise these rows as the training set's were."""
    config = prepared.config
    if not config.data.train_files:
        raise InputError("rollout reads records as it read the training set, and there is none. Pass some as train.")
    records = read_more_records(config, rows, like=_first_record_of(prepared, source))
    examples = prepared.builder.build_extra(records, config.media, config.rollout.token_limit)
    for example in examples:
        if not example.oracle and not phase.config.algorithm.samples:
            raise InputError(f"{example.record.where} has no oracle, and this step is supervised. Give it a label.")
    return examples


def _first_record_of(prepared: PreparedRun, source: str | None) -> Record:
    """Return a record of the training source that further rows are read like."""
    records = prepared.first_record_of_each_source
    names = sorted({record.source_settings.name for record in records if record.source_settings.name})
    if source is not None:
        records = [record for record in records if record.source_settings.name == source]
    if not records:
        raise InputError(f"source={source!r} is not the name of a training source. Those are: {names}.")
    if any((r.schema, r.source_settings) != (records[0].schema, records[0].source_settings) for r in records):
        raise InputError(
            "The training sources are read in different ways, so rollout must be told which one these records are "
            "like. Give each a name in data.train_files, and pass it as source."
        )
    return records[0]


def checked_for_update(batch: DataProto, global_step: int) -> DataProto:
    """Refuse a batch that would give a wrong gradient. One advantage for each row is spread over its tokens."""
    if not len(batch):
        return batch
    drawn_in = batch.meta_info.get("global_step", global_step)
    if drawn_in != global_step and "rollout_log_probs" in batch.batch and "old_log_probs" not in batch.batch:
        raise InputError(
            f"This batch was sampled for step {drawn_in}, and the weights have changed since. Call rollout again. For "
            "several updates on one batch, set actor.passes."
        )
    if "advantages" not in batch.batch:
        return batch
    advantages = batch.batch["advantages"]
    mask = batch.batch["response_mask"]
    if advantages.shape == mask.shape:
        return batch
    if advantages.shape not in ((len(batch),), (len(batch), 1)):
        raise InputError(
            f"advantages has the shape {list(advantages.shape)}. Give one value for each row, [{len(batch)}], or for "
            f"each token, {list(mask.shape)}."
        )
    return with_columns(batch, advantages=advantages.reshape(-1, 1).float() * mask)
