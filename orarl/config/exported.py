"""The settings with which an exported model was prompted and scored in validation, and how a job takes them up."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orarl import atomic, components
from orarl.config.schema import KEYS, Config
from orarl.data import entries
from orarl.data.media_plan import cache_folder
from orarl.errors import InputError
from orarl.redaction import hide
from orarl.tasks import CUSTOM, TASKS
from orarl.tools.functions import schemas_of
from orarl.trainer.exports import SETTINGS, TEMPLATE

logger = logging.getLogger(__name__)
FORMAT = 2
SOURCES = "sources"  # among the settings: those that single sources had, by their names
PLAIN_KEYS = (
    *("data.date", "data.preformatted", "rollout.stop", "rollout.temperature", "rollout.top_p", "rollout.top_k"),
    *("data.instruction", "data.system_prompt", "data.fields"),
    *("tools.max_turns", "tools.max_turn_tokens", "tools.max_output_tokens"),
)
GENERAL = {  # for each setting of a source, the run's
    "task": "data.task",
    "reward": "reward.function",
    "format_prompt": "data.format_prompt",
    "max_new_tokens": "rollout.max_new_tokens",
}
# Settings that may name code, each with those that go with it. The first two shape the prompt.
CODE_KEYS = {
    "data.task": (),
    "model.family": (),
    "tools.functions": (),
    "env.factory": (),
    "env.url": (),
    "reward.function": ("reward.weights", "reward.kwargs", "reward.verdict"),
}


def describe(config: Config, limits: Mapping[str, int], media: bool, actions: Sequence[Any]) -> dict[str, Any]:
    """What `orarl.json` holds, besides the step. `limits` are the tokens of a reply, by task.

    `actions` are the schemas of the environment's tools.
    """
    settings = config.settings()
    saved: dict[str, Any] = {
        "format": FORMAT,
        "max_new_tokens": max(limits.values()),
        "max_new_tokens_by_task": dict(limits),
        "chat_template_kwargs": hide(config.data.template_kwargs),
        "media": asdict(config.validation.media_limits(config.media)) if media else None,
        "tools": [*schemas_of(config.tools.functions), *actions],
        "merged_adapter": config.model.lora_rank > 0,
        "settings": {key: hide(settings[key]) for key in (*PLAIN_KEYS, *CODE_KEYS, *CODE_KEYS["reward.function"])},
    }
    if sources := _sources(config):
        saved["settings"][SOURCES] = hide(sources)
        saved["every_source_has_settings"] = all(own.name in sources for own in config.data.owns("train", "val"))
    with suppress(OSError):  # then an evaluation asks for the code's names, as it does of anyone else's export
        atomic.write_text(_receipt(atomic.plain(saved)), "")
    return saved


def templates(config: Config) -> dict[str, str]:
    """The paths of the prompt templates, by their names in an export."""
    of_sources = dict.fromkeys(filter(None, (own.format_prompt for own in config.data.owns("train", "val"))))
    named = {TEMPLATE: config.data.format_prompt} if config.data.format_prompt else {}
    return {f"orarl_prompt_{number}.jinja": path for number, path in enumerate(of_sources, 1)} | named


def _sources(config: Config) -> dict[str, dict[str, Any]]:
    """Of a training and a validation source of one name, the second counts."""
    stored, sources = {path: name for name, path in templates(config).items()}, {}
    for own in config.data.owns("train", "val"):
        own = own._replace(weight=None, format_prompt=stored.get(own.format_prompt or ""))
        if settings := {key: value for key, value in own._asdict().items() if value and key != "name"}:
            sources[str(own.name)] = settings
    return sources


def read(folder: Path) -> dict[str, Any]:
    """In today's format. Empty if the folder is no export."""
    if not (folder / SETTINGS).is_file():
        return {}
    saved = json.loads((folder / SETTINGS).read_bytes())
    if saved["format"] > FORMAT:
        raise InputError(f"{folder / SETTINGS} has format {saved['format']}, from a later orarl. Upgrade to open it.")
    format_1 = {"max_new_tokens_by_task": dict.fromkeys((*TASKS, CUSTOM), saved["max_new_tokens"]), "tools": []}
    return format_1 | {"merged_adapter": False, "settings": {}} | saved


def adopted(config: Config, saved: Mapping[str, Any], without: tuple[str, ...] = ()) -> Config:
    """`config` with the export's settings, except where the user has set their own. `without` are code keys to skip."""
    settings = {key: value for key, value in saved["settings"].items() if key in PLAIN_KEYS}
    settings |= {key: value for name, value in (saved["media"] or {}).items() if (key := f"media.{name}") in KEYS}
    if (template := Path(config.model.path) / TEMPLATE).is_file():
        settings["data.format_prompt"] = str(template)
    if config.env.name:  # in place of the export's, however that was named
        without += ("env.factory", "env.url")
    if saved["merged_adapter"]:
        settings["model.dtype"] = "float32"
    for key in CODE_KEYS:
        if key in saved["settings"] and key not in without:
            settings |= _code_settings(config, saved, key)
    settings = {key: value for key, value in settings.items() if key not in config.given}
    settings["data.chat_template_kwargs"] = saved["chat_template_kwargs"] | config.data.chat_template_kwargs
    settings["data.fields"] = settings.get("data.fields", {}) | config.data.fields
    if config.data.val_files and SOURCES in saved["settings"]:
        settings["data.val_files"] = [_as_source(config, saved, entry, without) for entry in config.data.val_files]
    if "reward.kwargs" in settings:
        settings["reward.kwargs"] = settings["reward.kwargs"] | config.reward.kwargs
    return config.with_settings(settings)


def _as_source(
    config: Config, saved: Mapping[str, Any], entry: entries.Entry, without: tuple[str, ...]
) -> entries.Entry:
    """An entry of `data.val_files`, with the settings of the run's source of its name, or those that all had."""
    sources, path = saved["settings"][SOURCES], entries.path_of(entry)
    given = entry if isinstance(entry, dict) else {"path": entry}
    if (name := entries.name_of(entry)) not in sources:
        first, *others = sources.values()
        if "name" in given or not saved["every_source_has_settings"] or any(other != first for other in others):
            if given.keys() <= {"path", "name"}:
                logger.warning(
                    "%s gets the run's general settings. For those of one of its sources (%s), name that: "
                    "{path: FILE, name: NAME} in data.val_files, or --source NAME in orarl.predict.",
                    *(path, ", ".join(sources)),
                )
            return entry
        name = next(iter(sources))
    own = {
        key: value
        for key, value in sources[name].items()
        if GENERAL[key] not in (*config.given, *without) and key not in given
    }
    if any(map(components.is_reference, [own.get("task", ""), *own.get("reward", ())])) and not is_trusted(
        config, saved
    ):
        raise _not_run_unasked(config, f"the source {name}'s {own}", "its task and reward")
    if "format_prompt" in own:
        own["format_prompt"] = str(Path(config.model.path) / Path(own["format_prompt"]).name)
    return own | given


def is_trusted(config: Config, saved: Mapping[str, Any]) -> bool:
    """Whether the code that an export names may run."""
    return config.model.trust_remote_code or _receipt(saved).exists()


def _not_run_unasked(config: Config, what: str, key: str) -> InputError:
    return InputError(
        f"model.path={config.model.path} was validated with {what}, and was not exported here, so that code is "
        f"not run unasked. Set {key} yourself, or model.trust_remote_code=true."
    )


def _code_settings(config: Config, saved: Mapping[str, Any], key: str) -> dict[str, Any]:
    """A model from elsewhere must not choose what code runs here, nor with which arguments."""
    theirs, named = saved["settings"][key], key in config.given
    if named and theirs != config.settings()[key]:
        return {}
    is_code = any(map(components.is_reference, theirs if isinstance(theirs, list) else [theirs or ""]))
    if not is_code or is_trusted(config, saved):
        return {name: saved["settings"][name] for name in (key, *CODE_KEYS[key])}
    if named:
        return {}
    raise _not_run_unasked(config, f"{key}={theirs}", key)


def _receipt(saved: Mapping[str, Any]) -> Path:
    """A file that says that this user has run the code that these settings name."""
    digest = hashlib.sha256(json.dumps(saved["settings"], sort_keys=True).encode()).hexdigest()
    return cache_folder() / "exports" / digest
