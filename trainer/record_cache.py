"""Decide whether a job's training set may be kept for a later start, and under which key.

Only what follows from hashed bytes is kept. The user's code may read anything, so nothing that it returns ever is.
"""

import datetime
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from orarl import plugins
from orarl.config.schema import Config
from orarl.data.sources import expand
from orarl.models.hub import locate
from orarl.trainer import record_store
from orarl.trainer.dataset.training_set import UNSCORED
from orarl.trainer.run import exported
from orarl.trainer.run.contents import method_of_records
from orarl.trainer.run.fingerprint import tokenizer_files

CHOSEN = "data.fields", "rollout.max_new_tokens"  # the settings that the records decide where they are unset


class RecordCache:
    """The cache as one job sees it. `folder` holds the model in place of `model.path`."""

    def __init__(self, config: Config, folder: str | None, began_earlier: bool) -> None:
        self.config, self.began_earlier = config, began_earlier
        self.files_digest = _files_digest(config, folder)
        calls_user = method_of_records(config).oracle and set(config.rewards()) != {"task"}
        # Otherwise the set is kept as it is written, and its oracles are checked at each start.
        self.keeps_checks = not calls_user and not began_earlier

    def load(self, kept: Mapping[str, Sequence[Any]]) -> record_store.Prepared | None:
        """Return the set for these settings, or else the one from which a resumed run chose its `kept` values."""
        if self.files_digest is None:
            return None
        settings = self.config.settings()
        if known := record_store.load(self._key(settings)):
            return known
        unset = {key: kept[key][0] for key in CHOSEN if key in kept and kept[key][1] == settings[key]}
        if not unset or not (known := record_store.load(self._key(settings | unset))):
            return None
        same_limit = not self.keeps_checks or known.training.max_new_tokens == settings["rollout.max_new_tokens"]
        return known if same_limit and known.fields == settings["data.fields"] else None

    def store(self, result: record_store.Prepared) -> None:
        """Keep a set, unless a check of an oracle failed in it, as by running out of time."""
        if self.files_digest is not None and UNSCORED not in result.training.without_oracle:
            record_store.store(self._key(self.config.settings()), result)

    def _key(self, settings: Mapping[str, Any]) -> str:
        config, sections = self.config, ("data.", "sampler.", "reward.function", "reward.weights", *CHOSEN)
        deciding = {key: value for key, value in settings.items() if key.startswith(sections) and key != "data.date"}
        others = (
            astuple(method_of_records(config)),
            config.model.family,
            bool(config.trainer.sft_steps),
            config.sampler.length and config.trainer.seed,
            self.began_earlier,
        )
        return hashlib.sha256(ascii([self.files_digest, deciding, others]).encode()).hexdigest()[:32]


def _files_digest(config: Config, folder: str | None) -> str | None:
    """Hash the files and the date that decide the training set. Return None if it is not to be kept."""
    data, model = config.data, config.model
    writers = [data.task, model.family, *(source.task for source in data.source_settings("train", "val"))]
    if any(plugins.is_reference(name) for name in writers if name):
        return None
    if not data.train_files or data.release or config.tools.functions or config.env.name or model.trust_remote_code:
        return None
    names = [
        name for split in ("train", "val") for path in data.paths(split) for name in expand(path, f"data.{split}_files")
    ]
    if not record_store.worth_keeping(names):
        return None
    model_folder = Path(folder or locate(model.path, weights=not config.trainer.dry_run, revision=model.revision))
    small = [model_folder / "config.json", *tokenizer_files(model_folder)]
    tells_date = any(b"strftime_now" in path.read_bytes() for path in small if path.is_file())
    date = data.date or (datetime.date.today().isoformat() if tells_date else None)
    return record_store.key_of([*map(Path, [*names, *exported.templates(config).values()]), *small], [names, date])
