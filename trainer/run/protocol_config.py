"""Convert between a config and a protocol: what a run exports, and what a later job adopts from the export."""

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
from orarl.redaction import HIDDEN
from orarl.trainer.run import trust
from orarl.trainer.run.protocol import Protocol, names_code
from orarl.workers.rewards.classifier import is_classifier

logger = logging.getLogger(__name__)
# The user's value for a key on the left replaces the export's value for each key on the right.
REPLACES = {
    "data.instruction": ("data.format_prompt", "data.release"),
    "data.format_prompt": ("data.instruction", "data.release"),
    "env.factory": ("env.url", "env.agent"),
    "env.url": ("env.factory", "env.agent"),
    "env.agent": ("env.factory", "env.url"),
}
REWARD_KEYS = ("reward.function", "reward.weights", "reward.kwargs", "reward.verdict", "validation.reward")
TRAINING_ONLY = ("path", "weight", "imitate_answers")  # the settings of a source that an export leaves out
SHOWN_LENGTH = 200  # of a value in a message


def protocol_of(config: Config) -> Protocol:
    """Return the protocol by which a job with this config prompts its model and scores the responses."""
    # Validation's media limits go under `media.`, which is where a later job overrides them.
    limits = config.validation.media_limits(config.media)
    limit_names = [field.name for field in fields(MediaLimits)]
    media = changed(config.media, {name: getattr(limits, name) for name in limit_names})
    validation = changed(config.validation, {name: None for name in limit_names if hasattr(config.validation, name)})
    return Protocol(
        model=config.model,
        data=config.data,
        media=media,
        rollout=config.rollout,
        reward=config.reward,
        tools=config.tools,
        env=config.env,
        validation=validation,
        seed=config.trainer.seed,
        sources=_exported_sources(config),
    )


def _exported_sources(config: Config) -> dict[str, dict[str, Any]]:
    """Return each source's settings by its name. Of two sources with one name, the validation's counts."""
    sources = {}
    for split, listed in (("train", config.data.train_files), ("val", config.data.val_files)):
        for name, entry in zip(config.data.names(split), listed or (), strict=True):
            settings = {} if isinstance(entry, str) else entry | {"name": name}
            sources[name] = {key: value for key, value in settings.items() if key not in TRAINING_ONLY}
    return sources


def template_paths(config: Config) -> dict[str, str]:
    """Return the path of each prompt template, by the setting that names it."""
    paths = {}
    for index, source in enumerate(config.data.source_settings("train", "val")):
        if source.format_prompt:
            paths[f"format_prompt of source {index}"] = source.format_prompt
    if config.data.format_prompt:
        paths["data.format_prompt"] = config.data.format_prompt
    return paths


def with_protocol(config: Config, protocol: Protocol, without: tuple[str, ...] = ()) -> Config:
    """Return `config` with the export's settings, except those that the user set and those that start with `without`.

    Code that only the export names is refused, unless this user has named the same code before.
    """
    return _Adoption(config, protocol, without).config()


class _Adoption:
    """The merging of an export's settings into those that a job's user asked for."""

    def __init__(self, asked: Config, protocol: Protocol, without: tuple[str, ...]) -> None:
        self.asked = asked
        self.protocol = protocol
        self.stored: dict[str, Any] = protocol.settings() | {"trainer.seed": protocol.seed}
        if protocol.compute_dtype == "float32":  # `auto` may mean another type on this machine
            self.stored["model.dtype"] = "float32"
        if protocol.merged_adapter:  # bfloat16 would round most of the adapter away
            self.stored |= {"model.dtype": "float32", "model.quantize": None}
        self.skipped_prefixes = (*without, *self._replaced_keys(uses_reward=not "reward.function".startswith(without)))

    def config(self) -> Config:
        """Return the job's config."""
        settings = self._settings()
        if self.asked.data.val_files:
            sources = {name: self._usable(source) for name, source in self.protocol.sources.items()}
            settings["data.val_files"] = [self._as_source(entry, sources) for entry in self.asked.data.val_files]
        config = self.asked.with_settings(settings)
        if "reward.kwargs" in settings:
            self._check_reward_arguments(config)
        return config

    def _settings(self) -> dict[str, Any]:
        """Return the export's settings that apply. A mapping is merged with the user's, unless they set it to {}."""
        asked_settings = self.asked.settings()
        settings = {}
        for key, value in self.stored.items():
            if key.startswith(self.skipped_prefixes):
                continue
            is_given = key in self.asked.given
            if isinstance(value, dict) and (asked_settings[key] or not is_given):
                added = {name: item for name, item in value.items() if name not in asked_settings[key]}
                self._check_stored(key, added)
                settings[key] = added | asked_settings[key]
            elif not is_given:
                self._check_stored(key, value)
                settings[key] = value
        return settings

    def _replaced_keys(self, uses_reward: bool) -> list[str]:
        """Return the export's keys that make no sense beside those that the user set."""
        asked_settings = self.asked.settings()
        keys: list[str] = []
        for key, replaced in REPLACES.items():
            if asked_settings[key] is not None:
                keys += replaced

        stored_rewards = self.stored["reward.function"]
        task = self.asked.data.task
        if "reward.function" in self.asked.given:
            if _without_folders(self.asked.reward.function) != _without_folders(stored_rewards):
                keys += REWARD_KEYS
        elif task and any(name.startswith(plugins.INLINE) for name in stored_rewards):
            if uses_reward:
                logger.info("The task %s scores, as the run's reward was an object in a Python call.", task)
            keys += REWARD_KEYS
        return keys

    # Sources

    def _usable(self, source: Mapping[str, Any]) -> dict[str, Any]:
        """Return a source's settings, without those that the user has set for the whole job."""
        usable = {}
        for name, value in source.items():
            if any(key in self.asked.given or key.startswith(self.skipped_prefixes) for key in _job_keys(name)):
                continue
            if name == "columns":
                value = {field: column for field, column in value.items() if field not in self.asked.data.columns}
            usable[name] = value
        return usable

    def _as_source(self, entry: entries.Entry, sources: Mapping[str, dict[str, Any]]) -> entries.Entry:
        """Return an entry of `data.val_files` with the settings that the run's source had, where it sets none."""
        given = entry if isinstance(entry, dict) else {"path": entry}
        added = {name: value for name, value in _source_for(given, sources).items() if name not in given}
        if not added:
            return entry
        for name, value in added.items():
            self._check_stored(_job_keys(name)[0], value)
        return entries.check_entry(added | given, "data.val_files", {})

    # Trust

    def _check_stored(self, key: str, value: Any) -> None:
        """Refuse an export's value that is incomplete, or that names code which this user has not named."""
        if HIDDEN in str(value):
            raise InputError(
                f"The model was validated with {key}={brief(value, SHOWN_LENGTH)}, of which its export withholds a "
                f"part. Set {key} yourself."
            )
        if not names_code(key):
            return
        values = value if isinstance(value, list) else [value]
        for name in values:
            if not isinstance(name, str):
                continue
            if name.startswith(plugins.INLINE):
                raise InputError(
                    f"The model was validated with {key}={name}, which was an object in a Python call. Pass it "
                    "again, or name another."
                )
            if not self._is_trusted(key, name):
                raise InputError(
                    f"The model was validated with {key}={name}. You have not run that code as it is now, so it is "
                    f"not run unasked. Set {key} yourself, or model.trust_remote_code=true."
                )

    def _check_reward_arguments(self, config: Config) -> None:
        """Refuse to pass text that only the export gives, such as an address, to a reward that never got it here."""
        texts = {
            name: value
            for name, value in self.stored["reward.kwargs"].items()
            if name not in self.asked.reward.kwargs and not isinstance(value, int | float | None)
        }
        if not texts:
            return
        for reward in config.rewards():
            if not self._is_trusted("reward.function", reward):
                raise InputError(
                    f"The model was validated with reward.kwargs={brief(texts, SHOWN_LENGTH)}, which {reward} does "
                    "not get unasked. Set those yourself, or model.trust_remote_code=true."
                )

    def _is_trusted(self, key: str, name: str) -> bool:
        if self.asked.model.trust_remote_code:
            return True
        if key == "data.release":  # a folder of code
            return trust.is_model_trusted(name)
        if key in ("reward.function", "validation.reward"):
            return is_classifier(name) or trust.is_trusted(name, self.stored["reward.kwargs"])
        return trust.is_trusted(name)


def _without_folders(names: Sequence[str]) -> list[str]:
    """Return the names of rewards without their folders, which differ from one machine to the next."""
    return [PurePath(name).name for name in names]


def _job_keys(source_setting: str) -> tuple[str, ...]:
    """Return the keys that set for a whole job what this setting does for one source."""
    if source_setting == "reward":
        return ("reward.function",)
    if source_setting == "max_new_tokens":
        return ("rollout.max_new_tokens", "validation.max_new_tokens")
    return (f"data.{source_setting}",)


def _source_for(entry: Mapping[str, Any], sources: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the settings of the run's source that an entry stands for, or else those that all its sources share."""
    name = _source_name(entry, sources)
    if name is not None:
        return sources[name]
    unnamed = [{key: value for key, value in source.items() if key != "name"} for source in sources.values()]
    if unnamed and all(source == unnamed[0] for source in unnamed):
        return unnamed[0]
    has_settings = bool(entry.keys() - {"path", "name"})  # then it says itself how it is prompted
    if has_settings or not sources:
        return {}
    raise InputError(
        f"The model's sources ({', '.join(sources)}) were prompted or scored in different ways, and "
        f"{entry.get('name', entry['path'])} is none of them. Name one: --source NAME in orarl predict, "
        "source=NAME in Python, or {path: FILE, name: NAME} in data.val_files."
    )


def _source_name(entry: Mapping[str, Any], sources: Mapping[str, Any]) -> str | None:
    """Return the source that an entry names, or else the one whose name is the longest ending of its path.

    For the path `data/qa/val.jsonl`, the name `qa/val` beats `val`.
    """
    if "name" in entry:
        return entry["name"] if entry["name"] in sources else None
    path = PurePath("/", entry["path"])
    without_extension = path.parent / entries.name_of(entry["path"])
    matches = [
        name for name in sources if str(path).endswith(f"/{name}") or str(without_extension).endswith(f"/{name}")
    ]
    return max(matches, key=len, default=None)
