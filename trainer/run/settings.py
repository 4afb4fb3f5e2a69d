"""Resolve a job's config: from what the user asked for to checked settings with a run folder.

Every command and every Python call comes through `resolve`. A mistyped key must fail at once, so this module loads
neither torch nor transformers.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from orarl.config.checks import check
from orarl.config.composition import compose_overrides, compose_settings, to_config
from orarl.config.normalisation import absolute_path
from orarl.config.schema import Config
from orarl.plugins import Inline
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.inherited import inherit
from orarl.trainer.run.migrations.settings import with_earlier_default_method
from orarl.trainer.run.naming import default_folder
from orarl.trainer.run.pickles import pickle_digest

DEFAULT_PARENT_FOLDER = "runs"


def load_config(overrides: Sequence[str] = (), train: bool = True, recipe: Path | None = None) -> Config:
    """Return the resolved config that these command-line overrides give."""
    return resolve(compose_overrides(overrides, recipe), train)


def config_from(settings: Mapping[str, Any], train: bool = True) -> Config:
    """Return the resolved config that these values give, by dotted key. A key that names a part may hold the part."""
    return resolve(compose_settings(settings), train)


def finalize(
    composed: DictConfig,
    given: Collection[str],
    train: bool = True,
    swept: Sequence[str] | None = None,
    *,
    resume: bool = False,
    typed: Collection[str] = (),
) -> Config:
    """Return the resolved config of a job that `hydra.main` composed. See `to_config` and `resolve` for the rest."""
    return resolve(to_config(composed, given, typed), train, swept, resume)


def resolve(asked: Config, train: bool, swept: Sequence[str] | None = None, resume: bool = False) -> Config:
    """Choose the job's folder, add the settings that a stored run gives, and check the result.

    `swept` are the keys that a multirun varies. Each of its jobs gets a folder inside `trainer.output_dir`. With
    `resume`, the run in that folder gives every key that the user did not set.
    """
    if train:
        _fingerprint_objects(asked)
        asked = _with_method_of_earlier_run(asked, swept)
    config = asked.with_settings({"trainer.output_dir": _job_folder(asked, train, swept)})
    if train:
        config = inherit(config, resume)
    config = config.with_environment(train)
    check(config, train)
    return config


def _job_folder(asked: Config, train: bool, swept: Sequence[str] | None) -> str:
    folder = asked.trainer.output_dir
    if folder is None or swept is not None:
        folder = str(default_folder(Path(folder or DEFAULT_PARENT_FOLDER), asked, train, swept or ()))
    return absolute_path(folder)


def _with_method_of_earlier_run(asked: Config, swept: Sequence[str] | None) -> Config:
    """Where a command began its run under another default method, it goes on with that one."""
    earlier = with_earlier_default_method(asked)
    if earlier is None:
        return asked
    run = RunFolder(Path(_job_folder(earlier, True, swept)))
    if run.began_earlier() and run.settings(["algorithm.name"]) == {"algorithm.name": earlier.algorithm.name}:
        return earlier
    return asked


def _fingerprint_objects(config: Config) -> None:
    """Give each part that was passed as an object its digest, before a call can change its state."""
    for key, name in config.parts():
        if isinstance(name, Inline) and key != "trainer.trackers":  # a tracker changes no result
            name.digest = pickle_digest(name.part)
