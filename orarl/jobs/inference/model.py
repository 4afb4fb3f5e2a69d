"""The model that such a job names, with the protocol of its validation if it is an export or a checkpoint."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from orarl.algorithm.groups import group_rows
from orarl.config.checks import check
from orarl.config.schema import Config
from orarl.data.media.plan import cache_folder
from orarl.jobs.export.checkpoint import Checkpoint
from orarl.jobs.export.scratch import remove_abandoned, scratch_folder
from orarl.models.adapters import adapter_settings
from orarl.models.files import ModelFiles
from orarl.models.hub import is_adapter, locate, locate_export
from orarl.runtime import atomic
from orarl.tasks import TASKS
from orarl.trainer import build
from orarl.trainer.dataset.response_limits import default_limit
from orarl.trainer.run import checkpoint_ref, exported
from orarl.trainer.run.protocol import Protocol
from orarl.trainer.validation import Answerer, ValidationSet
from orarl.types import Record
from orarl.workers.backends.device import check_driver

logger = logging.getLogger(__name__)


@dataclass
class Model:
    """A checkpoint's folder gets its weights only once the records have passed their checks."""

    asked: Config  # what the user set
    config: Config  # that, with the export's settings
    name: str  # as the user gave it; a checkpoint's has its step
    token_limits: dict[str, int] = field(default_factory=dict)  # those of its validation, by task
    longest_label: int = 0  # that its validation had
    checkpoint: Checkpoint | None = None

    @cached_property
    def files(self) -> ModelFiles:
        check_driver()
        model = self.config.model
        return ModelFiles(locate(model.path, revision=model.revision), model)

    @property
    def protocol(self) -> Protocol:
        """The protocol of this job."""
        token_limits = {} if self.asked.rollout.max_new_tokens else self.token_limits
        return replace(exported.protocol_of(self.config), token_limits=token_limits)

    def fingerprint(self, hash_weights: Callable[[Path], str]) -> object:
        """Identify the weights. A checkpoint has checksums, and any other model's folders are hashed."""
        if self.checkpoint:
            return self.checkpoint.state["checksums"]
        return [hash_weights(Path(folder)) for folder in (self.files.folder, self.config.model.adapter) if folder]

    def choose_limit(self, records: Sequence[Record], labels: Sequence[int] = ()) -> None:
        """Choose `rollout.max_new_tokens` where it is unset. `labels` are the lengths that it should cover."""
        if not self.config.rollout.max_new_tokens:
            self.config = self.config.with_settings({"rollout.max_new_tokens": self._default_limit(records, labels)})

    def fit_labels(
        self, records: Sequence[Record], label_lengths: Callable[[Sequence[Record]], list[int]]
    ) -> list[Record]:
        """Choose every token limit that the user left unset, so that it has room for these records' labels.

        The export's limits are raised only for labels that are longer than any in its validation, so that the records
        of that validation get its scores.
        """
        fitted = list(records)
        if self.asked.rollout.max_new_tokens or self.asked.validation.max_new_tokens:
            self.choose_limit(records)
            return fitted
        entries, asked = list(self.config.data.val_files or ()), self.asked.data.source_settings("val")
        usual, usual_labels = [], []
        groups = group_rows(record.file if record.source_settings.max_new_tokens else record.task for record in records)
        for places in groups.values():
            group = [records[place] for place in places]
            task, file, of_source = group[0].task, group[0].file, group[0].source_settings.max_new_tokens
            if of_source and asked[file].max_new_tokens:
                continue
            labels, limit = label_lengths(group), of_source or self.token_limits.get(task)
            if limit is None:
                usual += group
                usual_labels += labels
                continue
            if max(labels, default=0) <= max(limit, self.longest_label):
                continue
            raised = max(limit, self._default_limit(group, labels))
            logger.info("Labels have up to %d tokens, so the limit of %d is now %d.", max(labels), limit, raised)
            if of_source:
                entries[file] = entries[file] | {"max_new_tokens": raised}
                for place, record in zip(places, group, strict=True):
                    fitted[place] = replace(
                        record, source_settings=record.source_settings._replace(max_new_tokens=raised)
                    )
            else:
                self.token_limits[task] = raised
        self.config = self.config.with_settings({"data.val_files": entries or None})
        self.choose_limit(usual or records, usual_labels)
        return fitted

    def _default_limit(self, records: Sequence[Record], labels: Sequence[int]) -> int:
        data = self.config.data
        turns = self.files.turn_format(data.template_kwargs, data.date)
        return default_limit(
            data,
            records,
            labels,
            room=self.files.context / 2,
            in_environment=bool(self.config.env.name),
            thinks=turns.opened or turns.around_thought is not None,
        )

    @contextmanager
    def answering(self, data: ValidationSet) -> Iterator[Answerer]:
        config = self.config
        if self.checkpoint:
            with atomic.writing(cache_folder(), "Free some space, or set ORARL_CACHE to a folder with room for it."):
                self.checkpoint.write_model(Path(config.model.path))
        with build.started(config, build.worker_setup(config, self.files, data.examples, data.limits)) as (workers,):
            logger.info("Answering on %s.", workers.broadcast("describe")[0])
            yield Answerer(data.protocol.validation, data.protocol.seed, data, self.files, workers)


@contextmanager
def opened(asked: Config, without: tuple[str, ...] = ()) -> Iterator[Model]:
    """Open the job's model. The export's settings that start with any of `without` are not taken up."""
    remove_abandoned()
    name, (run, which) = asked.model.path, checkpoint_ref.split(asked.model.path)
    if which is None:
        config, protocol = _located(asked)
        yield _model(config, protocol, name, without)
        return
    checkpoint = Checkpoint(checkpoint_ref.find(run, which, f"model.path={name}"), asked.model.trust_remote_code)
    with scratch_folder() as folder:
        checkpoint.write_small_files(folder)
        config = asked.with_settings({"model.path": str(folder)})
        model = _model(config, Protocol.read(folder), str(checkpoint.point), without)
        model.checkpoint = checkpoint
        yield model


def _located(config: Config) -> tuple[Config, Protocol | None]:
    """Find the model's protocol, which is its adapter's if that has one. An adapter on the hub names its base."""
    folder = locate_export(config.model.path, config.model.revision)
    if is_adapter(folder):
        config = config.with_settings({"model.path": str(folder), "model.revision": None})
        return _located(config.with_settings(adapter_settings(config.settings())))
    adapter = config.model.adapter
    return config, (Protocol.of_adapter(Path(adapter)) if adapter else None) or Protocol.read(folder)


def _model(asked: Config, protocol: Protocol | None, name: str, without: tuple[str, ...]) -> Model:
    if protocol is None:
        return Model(asked, asked, name)
    config = exported.adopted(asked, protocol, without).with_environment(train=False)
    check(config, train=False)
    tasks = list(protocol.token_limits)
    if "reward." in without and config.data.task is None and len(tasks) == 1 and tasks[0] in TASKS:
        config = config.with_settings({"data.task": tasks[0]})  # its records named it, and a bare prompt cannot
    return Model(asked, config, name, dict(protocol.token_limits), protocol.longest_label)
