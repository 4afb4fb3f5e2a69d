"""The name of a job's folder. The same settings give the same name, so the same command resumes."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from orarl.config.schema import KEYS, Config
from orarl.options import walk
from orarl.plugins import Inline
from orarl.runtime import redaction
from orarl.trainer.run import checkpoint_ref, migrations
from orarl.trainer.run.folder import RunFolder


def default_folder(parent: Path, config: Config, train: bool, swept: Sequence[str]) -> Path:
    """`swept` are the keys that a multirun varies. The name ends in a digest of the settings, by which it is found."""
    named = {"data.train_files", "trainer.start_from", *swept, *(f"{group}.name" for group in swept)}
    own = config.given if config.trainer.start_from else ()  # in a branch, a default may be a change
    changed = [
        (key, value)
        for key, value, limits in walk(config)
        if (value != KEYS[key][0] or key in own) and (key in named or not limits["free"] or not train)
    ]
    start = _start(config, train)
    hidden = [(key, redaction.hide(value, key)) for key, value in changed]
    if train:
        for version, settings in migrations.earlier_settings(changed, hidden):
            for folder in sorted(parent.expanduser().glob(f"{start}*-{_digest(settings)}")):
                if RunFolder(folder).marker()["began_in_format"] == version:
                    return folder
    objects = [(key, name.digest) for key, name in config.parts() if isinstance(name, Inline) and name.digest]
    digest = _digest([*hidden, *((f"{key} {number}", value) for number, (key, value) in enumerate(objects))])
    varied = [
        _label(key, config) for key in swept if config.trainer.start_from or key not in ("algorithm", "trainer.seed")
    ]
    name = "-".join([start, *filter(None, varied)]).encode()[:160].decode(errors="ignore")
    return min(parent.expanduser().glob(f"{start}*-{digest}"), default=parent / f"{name}-{digest}")


def _start(config: Config, train: bool) -> str:
    if not train:
        return "evaluation"
    if config.trainer.start_from:
        folder, which = checkpoint_ref.split(config.trainer.start_from)
        return _slug(f"{folder.name[:80]}-from-{which or 'last'}")
    return re.sub(r"\W+", "_", config.algorithm.name) + f"-seed{config.trainer.seed}"


def _digest(settings: list[tuple[str, Any]]) -> str:
    return hashlib.sha256(repr(sorted(settings)).encode()).hexdigest()[:8]


def _label(key: str, config: Config) -> str:
    """As in `lr_1e-05`."""
    settings, (section, _, name) = config.settings(), key.rpartition(".")
    value = settings.get(key, settings.get(f"{key}.name", ""))
    if isinstance(settings.get(section), dict):  # a free-form argument
        value = redaction.hide(settings[section]).get(name, "")
    parts = (PurePath(str(part)).name for part in redaction.hide(value if isinstance(value, list) else [value]))
    return _slug("_".join([name, *parts]))[:48]


def _slug(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).strip("_")
