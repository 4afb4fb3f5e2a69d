"""The model that such a job names, with the settings of its validation if it is an export or a checkpoint."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from orarl.config import exported
from orarl.config.checks import check
from orarl.config.schema import Config
from orarl.data.media_plan import cache_folder
from orarl.models.files import ModelFiles
from orarl.models.hub import locate
from orarl.shipping.checkpoint import Checkpoint
from orarl.tasks import TASKS
from orarl.trainer import build, points
from orarl.trainer.identity import weights_fingerprint
from orarl.trainer.reply_limits import default_limit
from orarl.trainer.validation import Answerer, ValidationSet
from orarl.types import Record
from orarl.workers.backends.device import check_driver

logger = logging.getLogger(__name__)


@dataclass
class Model:
    """A checkpoint's folder gets its weights only once the records have passed their checks."""

    config: Config
    name: str  # as the user gave it; a checkpoint's has its step
    trained: Mapping[str, int]  # the token limits of its validation, by task
    checkpoint: Checkpoint | None = None

    @cached_property
    def files(self) -> ModelFiles:
        check_driver()
        model = self.config.model
        return ModelFiles(locate(model.path, revision=model.revision), model)

    def fingerprint(self) -> object:
        """Of its weights."""
        folders = filter(None, (self.files.folder, self.config.model.adapter))
        return (
            self.checkpoint.state["checksums"] if self.checkpoint else [weights_fingerprint(Path(f)) for f in folders]
        )

    def choose_limit(self, records: Sequence[Record], labels: Sequence[int] = ()) -> None:
        """Where `rollout.max_new_tokens` is unset. `labels` are the lengths that it should cover."""
        if not self.config.rollout.max_new_tokens:
            limit = default_limit(self.config.data, records, labels, self.files.context / 2, bool(self.config.env.name))
            self.config = self.config.with_settings({"rollout.max_new_tokens": limit})

    @contextmanager
    def answering(self, data: ValidationSet) -> Iterator[Answerer]:
        config = self.config
        if self.checkpoint:
            self.checkpoint.write_model(Path(config.model.path))
        with build.started(config, build.worker_setup(config, self.files, data.examples, data.limits)) as (workers,):
            logger.info("Answering on %s.", workers.broadcast("describe")[0])
            yield Answerer(config.validation, config.trainer.seed, data, self.files, workers)


@contextmanager
def opened(config: Config, scores: bool = True) -> Iterator[Model]:
    """Unless the job `scores` its replies, the model's reward is not taken up."""
    name, (run, which) = config.model.path, points.split(config.model.path)
    if which is None:
        yield _adopted(config, name, scores)
        return
    checkpoint = Checkpoint(points.find(run, which, f"model.path={name}"), config.model.trust_remote_code)
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="checkpoint-", dir=cache_folder()) as folder:  # which other nodes can read
        checkpoint.write_small_files(Path(folder))
        model = _adopted(config.with_settings({"model.path": folder}), str(checkpoint.point), scores)
        model.checkpoint = checkpoint
        yield model


def _adopted(config: Config, name: str, scores: bool) -> Model:
    if not (saved := exported.read(Path(config.model.path))):
        return Model(config, name, {})
    config = exported.adopted(config, saved, () if scores else ("reward.function",)).with_environment(train=False)
    check(config, train=False)
    trained = saved["max_new_tokens_by_task"]
    if not scores and config.data.task is None and len(trained) == 1 and (task := next(iter(trained))) in TASKS:
        config = config.with_settings({"data.task": task})  # its records named it, and a bare prompt cannot
    return Model(config, name, {} if config.rollout.max_new_tokens else trained)
