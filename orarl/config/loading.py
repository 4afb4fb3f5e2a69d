"""From overrides, a recipe or a Python call's settings to a checked `Config` whose paths hold from any directory."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from orarl import plugins
from orarl.config.checks import check
from orarl.config.help import groups
from orarl.config.recipes import SCHEMA, as_choices, group_settings, store_recipe
from orarl.config.schema import KEYS, PART_LISTS, PARTS, Config
from orarl.data import entries
from orarl.errors import InputError, brief, suggest
from orarl.models.adapters import adapter_settings
from orarl.options import TYPED_TEXTS, read_escapes, walk
from orarl.plugins import Inline
from orarl.runtime import redaction
from orarl.tasks import TASKS, find_task
from orarl.trainer.run import trust
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.inherited import inherited
from orarl.trainer.run.naming import default_folder
from orarl.trainer.run.pickles import pickle_digest
from orarl.trainer.run.pinned_defaults import with_kept_settings
from orarl.workers.rewards import classifier

ConfigStore.instance().store("schema", SCHEMA)


def load_config(overrides: Sequence[str] = (), train: bool = True, recipe: Path | None = None) -> Config:
    """The config that these command-line overrides give."""
    name, given = store_recipe(recipe)
    with initialize_config_module("orarl.config", version_base="1.3"):
        return finalize(
            compose(name, as_choices(overrides)), given | keys_of(overrides), train, typed=keys_of(overrides)
        )


def config_from(settings: Mapping[str, Any], train: bool = True) -> Config:
    """The config that these values give, by dotted key. Where a key names a part, it may hold the part itself."""
    values, choices = dict(settings), {group: KEYS[f"{group}.name"][0] for group in groups()}
    for group, options in groups().items():
        if group in values or values.get(f"{group}.name") in options:
            choices[group] = values.pop(group if group in values else f"{group}.name")
        if choices[group] not in options:
            raise InputError(f"{group}={choices[group]} is not one of {', '.join(options)}.")
    composed: Any = OmegaConf.merge(SCHEMA, *(group_settings(*choice) for choice in choices.items()))
    objects = {}
    for key, value in values.items():
        if key not in KEYS and not is_argument(key):
            raise unknown_key(key)
        if key in (*PART_LISTS, *PARTS, "data.train_files", "data.val_files"):
            several = isinstance(value, list | tuple) and key not in PARTS
            objects[key] = [_named(key, item) for item in value] if several else _named(key, value)
            continue
        try:
            OmegaConf.update(composed, key, os.fspath(value) if isinstance(value, os.PathLike) else value)
        except OmegaConfBaseException as error:
            raise explain(error) from error
    return finalize(composed, set(settings), train, objects=objects)


def _named(key: str, value: Any) -> Any:
    if isinstance(value, Mapping) and key.endswith("_files"):
        return {name: _own_setting(f"{key}: {name}", item) for name, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not (value is None or isinstance(value, str) or callable(value)):
        raise InputError(f"{key}={brief(value)} is neither a name nor a function or class. Give one of those.")
    return Inline(value) if callable(value) else value


def _own_setting(key: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_named(key, item) for item in value]
    return value if isinstance(value, int | float) else _named(key, value)


def is_argument(key: str) -> bool:
    """Whether a key lies within one of free-form arguments, such as `reward.kwargs`."""
    return any(key.startswith(known + ".") and isinstance(default, dict) for known, (default, _) in KEYS.items())


def keys_of(overrides: Sequence[str]) -> set[str]:
    return {word.partition("=")[0].lstrip("+~") for word in overrides}


def finalize(
    composed: DictConfig,
    given: set[str],
    train: bool = True,
    swept: Sequence[str] | None = None,
    objects: Mapping[str, Any] | None = None,
    resume: bool = False,
    typed: Collection[str] = (),
) -> Config:
    """`given` are the keys that the user set, and `swept` those that a multirun varies, each job in its own folder.

    `objects` are further values, which OmegaConf could not hold. With `resume`, the run folder gives the rest.
    `typed` are the keys that were set on a command line.
    """
    try:  # merging again catches the keys that Hydra's + let in
        _learn_secrets(composed)
        structured = OmegaConf.to_object(OmegaConf.merge(SCHEMA, composed))
    except OmegaConfBaseException as error:
        raise explain(error) from error
    settings = {key: value for key, value, _ in walk(structured)} | dict(objects or {})
    settings |= {key: read_escapes(settings[key]) for key in TYPED_TEXTS if key in typed}
    config = Config(given=frozenset(given)).with_settings(_normalised(settings))
    for key, name in config.parts():
        if train and isinstance(name, Inline) and key != "trainer.trackers":  # a tracker changes no result
            name.digest = pickle_digest(name.part)
    folder = config.trainer.output_dir
    if folder is None or swept is not None:
        folder = str(default_folder(Path(folder or "runs"), config, train, swept or ()))
    config = asked = config.with_settings({"trainer.output_dir": _absolute(folder)})
    origin = RunFolder(Path(_absolute(folder)))
    if train and (resume or config.trainer.start_from):
        origin, taken = inherited(config, resume)
        redaction.learn([value for value in taken.values() if isinstance(value, dict)])
        config = config.with_settings(_normalised(config.settings() | taken))
    if train:
        config = with_kept_settings(config)
        trust.check_stored_code(asked, config, origin)
    config = config.with_environment(train)
    check(config, train)
    return config


def _learn_secrets(composed: DictConfig) -> None:
    redaction.learn_environment()
    for key, (default, _) in KEYS.items():
        if isinstance(default, dict) and OmegaConf.is_dict(arguments := OmegaConf.select(composed, key)):
            for variable in re.findall(r"\$\{oc\.env:(\w+)", str(OmegaConf.to_container(arguments))):
                redaction.learn_variable(variable)
            redaction.learn(OmegaConf.to_container(arguments, resolve=True))


def unknown_key(key: str) -> InputError:
    by_ending = sorted((known for known in KEYS if known.endswith("." + key.rpartition(".")[2])), key=len)[:3]
    hint = f" Did you mean {' or '.join(by_ending)}?" if by_ending else suggest(key, KEYS)
    return InputError(f"There is no setting {key}.{hint} --help lists them all.")


def explain(error: OmegaConfBaseException) -> InputError:
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return unknown_key(str(error.full_key))
    meaning = KEYS[error.full_key][1]["meaning"] if error.full_key in KEYS else "See --help."
    return InputError(f"{error.full_key or 'Config'}: {str(error).splitlines()[0]}. ({meaning})")


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _source(name: str) -> str:
    return name if name.startswith(("generated:", "hf:", plugins.INLINE)) else _absolute(name)


def _as_list(value: Any, key: str) -> list[str]:
    values = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) and item for item in values):
        raise InputError(f"{key}={brief(value)} must be a name, or a list of names such as [a,b].")
    return values


def _normalised(settings: dict[str, Any]) -> dict[str, Any]:
    """With lists where one name may stand for a list, absolute paths, and a task under its own name."""
    result = dict(settings)
    if settings["data.train_files"] == []:
        raise InputError("data.train_files=[] names no file. Name one, or use null for the generated timelines.")
    for key in ("data.train_files", "data.val_files"):
        listed = settings[key] if isinstance(settings[key], list) else [settings[key]] * (settings[key] is not None)
        forms: Any = {"path": _source, "task": _task, "format_prompt": _absolute, "reward": _rewards}
        result[key] = [entries.checked(entry, key, forms) for entry in listed] or None
    for key in ("data.format_prompt", "data.media_root", "data.release", "trainer.start_from"):
        result[key] = settings[key] and _absolute(settings[key])
    for key in PART_LISTS:
        result[key] = [plugins.absolute(name) for name in _as_list(settings[key], key)]
    result["reward.function"] = _rewards(settings["reward.function"])
    for key in PARTS:
        result[key] = settings[key] and plugins.absolute(settings[key])
    for key in ("model.path", "teacher.path"):
        if settings[key] and Path(settings[key]).expanduser().is_dir():
            result[key] = _absolute(settings[key])
    result["data.fields"] = {key: _shared(key, value) for key, value in settings["data.fields"].items()}
    result |= adapter_settings(result)
    return result | {"data.task": settings["data.task"] and _task(settings["data.task"])}


def _shared(field: str, value: Any) -> Any:
    """A schema's file is read now, so that the run and its export hold the schema itself."""
    if field == "schema" and isinstance(value, str):
        try:
            return json.loads(value if value.lstrip().startswith("{") else Path(value).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"data.fields.schema={brief(value)} cannot be read: {error}. Name a JSON file.") from error
    return _absolute(value) if field == "database" and isinstance(value, str) else value


def _task(name: str) -> str:
    if plugins.is_reference(name):
        return plugins.absolute(name)
    if (task := find_task(name)) is None:
        raise InputError(f"data.task={name} is not one of {', '.join(TASKS)}.{suggest(name, TASKS)}")
    return task


def _rewards(value: Any) -> list[str]:
    return [classifier.absolute(plugins.absolute(name)) for name in _as_list(value, "reward.function")]
