"""Open the model of a job that only generates. An export or a checkpoint brings the protocol of its validation."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from orarl.config.checks import check
from orarl.config.schema import Config
from orarl.jobs.export.checkpoint import Checkpoint
from orarl.jobs.export.scratch import remove_abandoned, scratch_folder
from orarl.models.adapters import adapter_settings
from orarl.models.files import ModelFiles
from orarl.models.hub import is_adapter, locate, locate_export
from orarl.runtime import atomic
from orarl.runtime.cache import cache_folder
from orarl.runtime.grouping import group_rows
from orarl.tasks import TASKS
from orarl.trainer.dataset.response_limits import default_limit
from orarl.trainer.run import checkpoint_ref, protocol_config
from orarl.trainer.run.protocol import Protocol
from orarl.trainer.validation import ResponseGenerator, ValidationSet
from orarl.trainer.worker_setup import generation_config, start_job_workers
from orarl.types import Record
from orarl.workers.backends.device import check_driver

logger = logging.getLogger(__name__)

# A job that scores nothing ignores these settings of an export, so their code never runs.
REWARD_SETTINGS = ("reward.", "validation.reward")


@dataclass
class InferenceModel:
    """A model and the settings to prompt it with. No weights are touched before `start`, so all checks come first."""

    user_config: Config  # as the user set it
    config: Config  # with the export's settings filled in, and with the token limits once they are chosen
    name: str  # as the user gave it, but a checkpoint's has its step
    token_limits: dict[str, int] = field(default_factory=dict)  # those of the export's validation, by task
    longest_label: int = 0  # the tokens of the longest label in that validation
    checkpoint: Checkpoint | None = None

    @cached_property
    def files(self) -> ModelFiles:
        """Return the model's config and tokenizer."""
        check_driver()
        model = self.config.model
        return ModelFiles(locate(model.path, revision=model.revision), model)

    @property
    def protocol(self) -> Protocol:
        """Return the protocol of this job. A token limit from the user replaces those of the export."""
        token_limits = {} if self.user_config.rollout.max_new_tokens else self.token_limits
        return replace(protocol_config.protocol_of(self.config), token_limits=token_limits)

    def fingerprint(self, hash_weights: Callable[[Path], str]) -> object:
        """Identify the weights. A checkpoint has checksums, and any other model's folders are hashed."""
        if self.checkpoint:
            return self.checkpoint.state.checksums
        folders = [self.files.folder]
        if self.config.model.adapter:
            folders.append(self.config.model.adapter)
        return [hash_weights(Path(folder)) for folder in folders]

    def choose_default_limit(self, records: Sequence[Record], label_lengths: Sequence[int] = ()) -> None:
        """Choose `rollout.max_new_tokens` if it is unset, with room for labels of these lengths."""
        if not self.config.rollout.max_new_tokens:
            limit = self._default_limit(records, label_lengths)
            self.config = self.config.with_settings({"rollout.max_new_tokens": limit})

    def fit_limits_to_labels(
        self, records: Sequence[Record], measure_labels: Callable[[Sequence[Record]], list[int]]
    ) -> list[Record]:
        """Make each token limit that the user left unset fit these records' labels, and return the updated records.

        A record's limit is the first that exists of its source's, the export's for its task, and the default.
        """
        fitted = list(records)
        if self.user_config.rollout.max_new_tokens or self.user_config.validation.max_new_tokens:
            self.choose_default_limit(records)
            return fitted

        user_sources = self.user_config.data.source_settings("val")
        records_without_limit = []
        labels_without_limit = []
        for indices in group_rows(map(_limit_owner, records)).values():
            group = [records[index] for index in indices]
            first = group[0]
            source_limit = first.source_settings.max_new_tokens
            if source_limit:
                if not user_sources[first.file].max_new_tokens:  # So the limit came from the export.
                    limit = self._raised_limit(source_limit, group, measure_labels(group))
                    if limit != source_limit:
                        self._set_source_limit(first.file, limit)
                        for index in indices:
                            fitted[index] = _with_source_limit(records[index], limit)
            elif first.task in self.token_limits:
                task_limit = self.token_limits[first.task]
                self.token_limits[first.task] = self._raised_limit(task_limit, group, measure_labels(group))
            else:
                records_without_limit += group
                labels_without_limit += measure_labels(group)
        self.choose_default_limit(records_without_limit or records, labels_without_limit)
        return fitted

    def _raised_limit(self, limit: int, records: Sequence[Record], label_lengths: Sequence[int]) -> int:
        """Return one of the export's limits, raised if these labels need it.

        Only a label that is longer than any in the export's validation raises it. Evaluating on the records of that
        validation therefore gives the same scores again.
        """
        longest = max(label_lengths, default=0)
        if longest <= max(limit, self.longest_label):
            return limit
        raised = max(limit, self._default_limit(records, label_lengths))
        logger.info("Labels have up to %d tokens, so the limit of %d is now %d.", longest, limit, raised)
        return raised

    def _set_source_limit(self, file_index: int, limit: int) -> None:
        entries = list(self.config.data.val_files or ())
        entries[file_index] = entries[file_index] | {"max_new_tokens": limit}
        self.config = self.config.with_settings({"data.val_files": entries})

    def _default_limit(self, records: Sequence[Record], label_lengths: Sequence[int]) -> int:
        data = self.config.data
        turn_format = self.files.turn_format(data.template_kwargs, data.date)
        return default_limit(
            data,
            records,
            label_lengths,
            room=self.files.context / 2,
            env=self.config.env,
            thinks=turn_format.opened or turn_format.around_thought is not None,
        )

    @contextmanager
    def start(self, data: ValidationSet, responses: int) -> Iterator[ResponseGenerator]:
        """Load the weights into workers whose memory is planned for these examples, to generate so many responses."""
        config = self.config
        if self.checkpoint:
            with atomic.reporting_write_errors(
                cache_folder(), "Free some space, or set ORARL_CACHE to a folder with room for it."
            ):
                self.checkpoint.write_model(Path(config.model.path))
        worker_config = generation_config(config, self.files, data.examples, data.limits, responses)
        with start_job_workers(config, worker_config) as workers:
            logger.info("Generating with %s, on %s.", workers.actors.describe_engine(), workers.actors.describe())
            yield ResponseGenerator(data, self.files, workers.actors)


def _limit_owner(record: Record) -> int | str:
    """Return what the record's token limit belongs to: the index of its source, or else its task."""
    return record.file if record.source_settings.max_new_tokens else record.task


def _with_source_limit(record: Record, limit: int) -> Record:
    return replace(record, source_settings=record.source_settings._replace(max_new_tokens=limit))


@contextmanager
def open_model(config: Config, ignored: tuple[str, ...] = ()) -> Iterator[InferenceModel]:
    """Open `model.path`. The export's settings whose keys start with one of `ignored` are not adopted."""
    remove_abandoned()
    name = config.model.path
    run_folder, step = checkpoint_ref.split(name)
    if step is None:
        config, protocol = _find_protocol(config)
        yield _adopt_protocol(config, protocol, name, ignored)
        return

    # A checkpoint becomes a model in a temporary folder. Its weights follow in `InferenceModel.start`.
    ref = checkpoint_ref.find(run_folder, step, f"model.path={name}")
    checkpoint = Checkpoint(ref, config.model.trust_remote_code)
    with scratch_folder() as folder:
        checkpoint.write_small_files(folder)
        config = config.with_settings({"model.path": str(folder)})
        model = _adopt_protocol(config, Protocol.read(folder), str(ref), ignored)
        model.checkpoint = checkpoint
        yield model


def _find_protocol(config: Config) -> tuple[Config, Protocol | None]:
    """Return the model's protocol, which is its adapter's if that has one.

    If `model.path` is itself an adapter, the returned config has its base there, and the adapter in `model.adapter`.
    """
    folder = locate_export(config.model.path, config.model.revision)
    if is_adapter(folder):
        config = config.with_settings({"model.path": str(folder), "model.revision": None})
        return _find_protocol(config.with_settings(adapter_settings(config.settings())))
    adapter_protocol = Protocol.of_adapter(Path(config.model.adapter)) if config.model.adapter else None
    return config, adapter_protocol or Protocol.read(folder)


def _adopt_protocol(
    user_config: Config, protocol: Protocol | None, name: str, ignored: tuple[str, ...]
) -> InferenceModel:
    if protocol is None:
        return InferenceModel(user_config, user_config, name)
    config = protocol_config.with_protocol(user_config, protocol, ignored).with_environment(train=False)
    check(config, train=False)

    # If the run's records each named the same task, unlabelled prompts get it too, as they cannot name it.
    tasks = list(protocol.token_limits)
    scores_nothing = set(REWARD_SETTINGS) <= set(ignored)
    if scores_nothing and config.data.task is None and len(tasks) == 1 and tasks[0] in TASKS:
        config = config.with_settings({"data.task": tasks[0]})
    return InferenceModel(
        user_config=user_config,
        config=config,
        name=name,
        token_limits=dict(protocol.token_limits),
        longest_label=protocol.longest_label,
    )
