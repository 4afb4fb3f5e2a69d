"""Give each setting one form, so that equal settings compare equal and paths hold from any working directory."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orarl import plugins
from orarl.config.schema import PART_KEYS, PART_LIST_KEYS, SOURCE_KEYS
from orarl.data import entries
from orarl.errors import InputError, brief, suggest
from orarl.models.adapters import adapter_settings
from orarl.tasks import TASKS, find_task
from orarl.workers.rewards import classifier

PATH_KEYS = ("data.format_prompt", "data.media_root", "data.release", "trainer.start_from")
MODEL_KEYS = ("model.path", "teacher.path")  # a folder, or a name on the Hub


def normalise(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with absolute paths, a list wherever one name may stand for one, and no alias of a task."""
    if settings["data.train_files"] == []:
        raise InputError("data.train_files=[] names no file. Name one, or use null for the generated timelines.")
    result = dict(settings)
    for key in SOURCE_KEYS:
        result[key] = _sources(key, settings[key])
    for key in PATH_KEYS:
        if settings[key]:
            result[key] = absolute_path(settings[key])
    for key in MODEL_KEYS:
        if settings[key] and Path(settings[key]).expanduser().is_dir():
            result[key] = absolute_path(settings[key])
    for key in PART_LIST_KEYS:
        result[key] = [plugins.absolute(name) for name in _names(key, settings[key])]
    for key in PART_KEYS:
        if settings[key]:
            result[key] = plugins.absolute(settings[key])
    result["reward.function"] = _rewards(settings["reward.function"])
    result["validation.reward"] = _rewards(settings["validation.reward"])
    result["data.fields"] = {name: _shared_field(name, value) for name, value in settings["data.fields"].items()}
    result |= adapter_settings(result)
    if settings["data.task"]:
        result["data.task"] = _task(settings["data.task"])
    return result


def absolute_path(path: str) -> str:
    """Return the path from the root, with `~` expanded. Links are not resolved."""
    return str(Path(path).expanduser().absolute())


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _names(key: str, value: Any) -> list[str]:
    names = _as_list(value)
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"{key}={brief(value)} must be a name, or a list of names such as [a,b].")
    return names


def _sources(key: str, value: Any) -> list[entries.Entry] | None:
    forms: Any = {"path": _source_path, "task": _task, "format_prompt": absolute_path, "reward": _rewards}
    sources = [entries.check_entry(entry, key, forms) for entry in _as_list(value)]
    return sources or None


def _source_path(name: str) -> str:
    is_file = not name.startswith(("generated:", "hf:", plugins.INLINE))
    return absolute_path(name) if is_file else name


def _task(name: str) -> str:
    if plugins.is_import_path(name):
        return plugins.absolute(name)
    task = find_task(name)
    if task is None:
        raise InputError(f"data.task={name} is not one of {', '.join(TASKS)}.{suggest(name, TASKS)}")
    return task


def _rewards(value: Any) -> list[str]:
    return [classifier.absolute(plugins.absolute(name)) for name in _names("reward.function", value)]


def _shared_field(name: str, value: Any) -> Any:
    if name == "schema" and isinstance(value, str):
        return _read_json_schema(value)
    if name == "database" and isinstance(value, str):
        return absolute_path(value)
    return value


def _read_json_schema(value: str) -> Any:
    """Read a JSON schema from text or from a file, so that the run and its export hold the schema itself."""
    try:
        is_json = value.lstrip().startswith("{")
        return json.loads(value if is_json else Path(value).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"data.fields.schema={brief(value)} cannot be read: {error}. Name a JSON file.") from error
