"""Name a job's default folder. The same settings give the same name, so the same command resumes."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from orarl import redaction
from orarl.config.schema import KEYS, Config
from orarl.options import walk
from orarl.plugins import Inline
from orarl.runtime.digests import text_digest
from orarl.trainer.run import checkpoint_ref
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.migrations.settings import NamedSettings, earlier_folder_settings, has_earlier_folder_name

DIGEST_LENGTH = 8
# File systems allow 255 bytes to a name.
MAX_NAME_BYTES = 160
MAX_PARENT_NAME_LENGTH = 80
MAX_LABEL_LENGTH = 48


def default_folder(parent_folder: Path, config: Config, train: bool, swept: Sequence[str]) -> Path:
    """Return the job's folder inside `parent_folder`, such as `orarl-seed42-lr_1e-05-1a2b3c4d`.

    `swept` are the keys that a multirun varies, and each adds a label. An existing folder is found by its prefix and
    its digest alone, so a job resumes there whichever labels it has.
    """
    prefix = _prefix(config, train)
    settings = _deciding_settings(config, train, swept)

    def existing(digest: str) -> list[Path]:
        return sorted(parent_folder.expanduser().glob(f"{prefix}*-{digest}"))

    if train:
        for earlier_settings in earlier_folder_settings(settings):
            for folder in existing(_digest(earlier_settings)):
                if has_earlier_folder_name(RunFolder(folder)):
                    return folder

    digest = _digest(settings + _object_digests(config))
    if folders := existing(digest):
        return folders[0]
    name = "-".join([prefix, *_labels(config, swept)])
    name = name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return parent_folder / f"{name}-{digest}"


def _deciding_settings(config: Config, train: bool, swept: Sequence[str]) -> NamedSettings:
    """Return the settings that tell this job from others, without secrets. Those at their default are left out."""
    always_deciding = {"data.train_files", "trainer.start_from", *swept, *(f"{group}.name" for group in swept)}
    settings = []
    for key, value, option in walk(config):
        is_set = value != KEYS[key].default
        if config.trainer.start_from and key in config.given:
            is_set = True  # a default may differ from the parent's value
        may_change_on_resume = train and option.free and key not in always_deciding
        if is_set and not may_change_on_resume:
            settings.append((key, redaction.hide(value, key)))
    return settings


def _object_digests(config: Config) -> NamedSettings:
    """Return the digest of each part that was passed as an object, whose name says little."""
    objects = [(key, name.digest) for key, name in config.parts() if isinstance(name, Inline) and name.digest]
    return [(f"{key} {index}", digest) for index, (key, digest) in enumerate(objects)]


def _digest(settings: NamedSettings) -> str:
    """Hash the settings. Stored runs are found by the result, so it must not change."""
    return text_digest(repr(sorted(settings)), DIGEST_LENGTH)


def _prefix(config: Config, train: bool) -> str:
    if not train:
        return "evaluation"
    if config.trainer.start_from:
        folder, which = checkpoint_ref.split(config.trainer.start_from)
        return _slug(f"{folder.name[:MAX_PARENT_NAME_LENGTH]}-from-{which or 'last'}")
    method = re.sub(r"\W+", "_", config.algorithm.name)
    return f"{method}-seed{config.trainer.seed}"


def _labels(config: Config, swept: Sequence[str]) -> list[str]:
    in_prefix = () if config.trainer.start_from else ("algorithm", "trainer.seed")
    labels = [_label(config, key) for key in swept if key not in in_prefix]
    return [label for label in labels if label]


def _label(config: Config, key: str) -> str:
    """Return the last name of a key with its value, as in `lr_1e-05`. Of a path, only the file's name is shown."""
    settings = config.settings()
    outer_key, _, name = key.rpartition(".")
    if isinstance(settings.get(outer_key), dict):  # a free-form argument
        value = redaction.hide(settings[outer_key]).get(name, "")
    elif key in settings:
        value = settings[key]
    else:  # a group
        value = settings.get(f"{key}.name", "")
    values = redaction.hide(value if isinstance(value, list) else [value])
    words = [PurePath(str(item)).name for item in values]
    return _slug("_".join([name, *words]))[:MAX_LABEL_LENGTH]


def _slug(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).strip("_")
