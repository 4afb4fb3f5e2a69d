"""From a config to its evaluation protocol, and from an export's protocol to the config of a job that uses it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import PurePath
from typing import Any

from orarl import plugins
from orarl.config.schema import Config
from orarl.data import entries
from orarl.data.settings import MediaLimits
from orarl.errors import InputError, brief
from orarl.options import changed
from orarl.runtime.redaction import HIDDEN
from orarl.trainer.run import trust
from orarl.trainer.run.protocol import Protocol, names_code
from orarl.workers.rewards.classifier import is_classifier

logger = logging.getLogger(__name__)
# The user's value for any key on the left replaces the export's value for each on the right.
REPLACES = {
    "data.instruction": ("data.format_prompt", "data.release"),
    "data.format_prompt": ("data.instruction", "data.release"),
    "env.factory": ("env.url",),
    "env.url": ("env.factory",),
}
REWARD_KEYS = "reward.function", "reward.weights", "reward.kwargs", "reward.verdict"
TRAINING_ONLY = "path", "weight", "imitate_answers"  # of a source's entry
# The run's keys for those settings of a source that are not under `data.`.
RUN_KEYS = {"reward": ("reward.function",), "max_new_tokens": ("rollout.max_new_tokens", "validation.max_new_tokens")}


def protocol_of(config: Config) -> Protocol:
    """Return the protocol by which a job with this config prompts its model and scores the responses."""
    limits = config.validation.media_limits(config.media)  # they go under `media.`, where a later job overrides them
    names = [field.name for field in fields(MediaLimits)]
    sources = {}
    for split in ("train", "val"):  # of two sources with one name, the validation's counts
        listed = getattr(config.data, f"{split}_files") or ()
        for name, entry in zip(config.data.names(split), listed, strict=True):
            settings = {} if isinstance(entry, str) else entry | {"name": name}
            sources[name] = {key: value for key, value in settings.items() if key not in TRAINING_ONLY}
    return Protocol(
        model=config.model,
        data=config.data,
        media=changed(config.media, {name: getattr(limits, name) for name in names}),
        rollout=config.rollout,
        reward=config.reward,
        tools=config.tools,
        env=config.env,
        validation=changed(config.validation, {name: None for name in names if hasattr(config.validation, name)}),
        seed=config.trainer.seed,
        sources=sources,
    )


def templates(config: Config) -> dict[str, str]:
    """Return the path of each prompt template, by the setting that names it."""
    paths = {
        f"format_prompt of source {n}": own.format_prompt
        for n, own in enumerate(config.data.source_settings("train", "val"))
    }
    paths["data.format_prompt"] = config.data.format_prompt
    return {name: path for name, path in paths.items() if path}


def adopted(config: Config, protocol: Protocol, without: tuple[str, ...] = ()) -> Config:
    """Return `config` with the export's settings, except those that the user set and those that start with `without`.

    Code that only the export names is refused, unless this user has named the same code before.
    """
    stored: dict[str, Any] = protocol.settings() | {"trainer.seed": protocol.seed}
    if protocol.merged_adapter:  # bfloat16 would round most of the adapter away
        stored |= {"model.dtype": "float32", "model.quantize": None}
    without = (*without, *_replaced_keys(config, stored, without))
    asked = config.settings()
    settings = {}
    for key, value in stored.items():
        if key.startswith(without):
            continue
        if isinstance(value, dict) and (asked[key] or key not in config.given):
            value = {name: item for name, item in value.items() if name not in asked[key]}
            _check_stored(config, key, value, stored)
            settings[key] = value | asked[key]
        elif key not in config.given:
            _check_stored(config, key, value, stored)
            settings[key] = value
    if config.data.val_files:
        sources = {name: _usable(source, config, without) for name, source in protocol.sources.items()}
        settings["data.val_files"] = [_as_source(config, entry, sources, stored) for entry in config.data.val_files]
    result = config.with_settings(settings)
    if "reward.kwargs" in settings:
        _check_arguments(config, result, stored["reward.kwargs"])
    return result


def _replaced_keys(config: Config, stored: Mapping[str, Any], without: tuple[str, ...]) -> list[str]:
    """List the export's settings that make no sense beside those that the user gave."""
    asked = config.settings()
    keys = [other for key, others in REPLACES.items() if asked[key] is not None for other in others]
    functions = stored["reward.function"]
    if "reward.function" in config.given:
        if _short_names(config.reward.function) != _short_names(functions):
            keys += REWARD_KEYS
    elif config.data.task and any(name.startswith(plugins.INLINE) for name in functions):
        if not "reward.function".startswith(without):
            logger.info("The task %s scores, as the run's reward was an object in a Python call.", config.data.task)
        keys += REWARD_KEYS
    return keys


def _short_names(references: Sequence[str]) -> list[str]:
    """Return the names without their folders, which differ from one machine to the next."""
    return [PurePath(reference).name for reference in references]


def _usable(source: Mapping[str, Any], config: Config, without: tuple[str, ...]) -> dict[str, Any]:
    """Return a source's settings, without those that the user has set for the whole job."""
    usable = {}
    for name, value in source.items():
        run_keys = RUN_KEYS.get(name, (f"data.{name}",))
        if any(key in config.given or key.startswith(without) for key in run_keys):
            continue
        if name == "columns":
            value = {field: column for field, column in value.items() if field not in config.data.columns}
        usable[name] = value
    return usable


def _as_source(
    config: Config, entry: entries.Entry, sources: Mapping[str, dict[str, Any]], stored: Mapping[str, Any]
) -> entries.Entry:
    """Give an entry of `data.val_files` the settings of the run's source of its name, or those that all share."""
    given = entry if isinstance(entry, dict) else {"path": entry}
    if (name := _source_name(given, sources)) is not None:
        source = sources[name]
    else:
        unnamed = [{key: value for key, value in source.items() if key != "name"} for source in sources.values()]
        if all(source == unnamed[0] for source in unnamed):
            source = unnamed[0] if unnamed else {}
        elif given.keys() - {"path", "name"}:
            source = {}  # the entry says itself how it is prompted
        else:
            raise InputError(
                f"The model's sources ({', '.join(sources)}) were prompted or scored in different ways, and "
                f"{given.get('name', given['path'])} is none of them. Name one: --source NAME in orarl.predict, "
                "source=NAME in Python, or {path: FILE, name: NAME} in data.val_files."
            )
    source = {key: value for key, value in source.items() if key not in given}
    for key, value in source.items():
        _check_stored(config, RUN_KEYS.get(key, (f"data.{key}",))[0], value, stored)
    return entries.checked(source | given, "data.val_files", {}) if source else entry


def _source_name(entry: Mapping[str, Any], sources: Mapping[str, Any]) -> str | None:
    """Find the source that an entry names, or else the one whose name is the longest ending of its path."""
    if "name" in entry:
        return entry["name"] if entry["name"] in sources else None
    path = PurePath("/", entry["path"])
    spellings = str(path), str(path.parent / entries.name_of(entry["path"]))
    matches = [name for name in sources if any(spelling.endswith(f"/{name}") for spelling in spellings)]
    return max(matches, key=len, default=None)


def _check_stored(config: Config, key: str, value: Any, stored: Mapping[str, Any]) -> None:
    """Refuse an export's value that is incomplete, or that names code which this user has not named."""
    if HIDDEN in str(value):
        raise InputError(
            f"The model was validated with {key}={brief(value, 200)}, of which its export withholds a part. Set "
            f"{key} yourself."
        )
    if not names_code(key):
        return
    for reference in value if isinstance(value, list) else [value]:
        if not isinstance(reference, str):
            continue
        if reference.startswith(plugins.INLINE):
            raise InputError(
                f"The model was validated with {key}={reference}, which was an object in a Python call. Pass it "
                "again, or name another."
            )
        if not (config.model.trust_remote_code or _is_trusted(key, reference, stored["reward.kwargs"])):
            raise InputError(
                f"The model was validated with {key}={reference}. You have not run that code as it is now, so it is "
                f"not run unasked. Set {key} yourself, or model.trust_remote_code=true."
            )


def _is_trusted(key: str, reference: str, reward_kwargs: Mapping[str, Any]) -> bool:
    if key == "data.release":  # a folder of code
        return trust.is_model_trusted(reference)
    if key == "reward.function":
        return is_classifier(reference) or trust.is_trusted(reference, reward_kwargs)
    return trust.is_trusted(reference)


def _check_arguments(asked: Config, config: Config, arguments: Mapping[str, Any]) -> None:
    """Refuse to pass text that only the export gives, such as an address, to a reward that never got it here."""
    stored = {name: value for name, value in arguments.items() if name not in asked.reward.kwargs}
    texts = {name: value for name, value in stored.items() if not isinstance(value, int | float | None)}
    if not texts or config.model.trust_remote_code:
        return
    for reference in config.rewards():
        if not _is_trusted("reward.function", reference, arguments):
            raise InputError(
                f"The model was validated with reward.kwargs={brief(texts, 200)}, which {reference} does not get "
                "unasked. Set those yourself, or model.trust_remote_code=true."
            )
