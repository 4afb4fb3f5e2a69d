"""Compose a `Config` from a command line's overrides and recipe, or from the settings of a Python call.

The result holds what the user asked for. `orarl.trainer.run.settings` adds what a run folder has to say, and checks it.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from orarl import redaction
from orarl.config.escapes import ESCAPED_KEYS, read_escapes
from orarl.config.groups import SCHEMA, as_choices, default_choices, group_settings, groups
from orarl.config.normalisation import normalise
from orarl.config.recipes import store_recipe
from orarl.config.schema import KEYS, MAPPING_KEYS, PART_KEYS, PART_LIST_KEYS, SOURCE_KEYS, Config
from orarl.errors import InputError, brief, suggest
from orarl.options import walk
from orarl.plugins import Inline

MAX_SUGGESTIONS = 3


def compose_overrides(overrides: Sequence[str], recipe: Path | None = None) -> Config:
    """Return the config that these command-line overrides give, on top of a recipe if there is one."""
    config_name, recipe_keys = store_recipe(recipe)
    typed = keys_of(overrides)
    with initialize_config_module("orarl.config", version_base="1.3"):
        composed = compose(config_name, as_choices(overrides))
        return to_config(composed, given=recipe_keys | typed, typed=typed)


def compose_settings(settings: Mapping[str, Any]) -> Config:
    """Return the config that these values give, by dotted key. A key that names a part may hold the part itself.

    Hydra is not involved, as it has global state that the calling program may be using.
    """
    values = dict(settings)
    layers = [group_settings(group, _pop_choice(values, group)) for group in groups()]
    composed: Any = OmegaConf.merge(SCHEMA, *layers)

    objects = {}
    for key, value in values.items():
        if key not in KEYS and not is_argument(key):
            raise unknown_key(key)
        if key in PART_KEYS:
            objects[key] = _as_name(key, value)
        elif key in PART_LIST_KEYS or key in SOURCE_KEYS:
            objects[key] = _as_names(key, value)
        else:
            try:
                OmegaConf.update(composed, key, os.fspath(value) if isinstance(value, os.PathLike) else value)
            except OmegaConfBaseException as error:
                raise explain(error) from error
    return to_config(composed, given=settings.keys(), objects=objects)


def to_config(
    composed: DictConfig,
    given: Collection[str],
    typed: Collection[str] = (),
    objects: Mapping[str, Any] | None = None,
) -> Config:
    """Turn OmegaConf's tree into a frozen, normalised `Config`.

    `given` are the keys that the user set, and `typed` those of them that were typed on a command line. `objects` are
    further values, by dotted key, which OmegaConf could not hold.
    """
    try:
        _remember_secrets(composed)
        # Merging into the schema again catches the unknown keys that Hydra's + prefix let in.
        structured = OmegaConf.to_object(OmegaConf.merge(SCHEMA, composed))
    except OmegaConfBaseException as error:
        raise explain(error) from error
    settings = {key: value for key, value, _ in walk(structured)}
    settings.update(objects or {})
    for key in ESCAPED_KEYS:
        if key in typed:
            settings[key] = read_escapes(settings[key])
    return Config(given=frozenset(given)).with_settings(normalise(settings))


def keys_of(overrides: Sequence[str]) -> set[str]:
    """Return the keys that these overrides set, without Hydra's prefixes."""
    return {override.partition("=")[0].lstrip("+~") for override in overrides}


def is_argument(key: str) -> bool:
    """Tell whether a key lies within a mapping of free-form arguments, as `reward.kwargs.url` does."""
    return any(key.startswith(f"{mapping_key}.") for mapping_key in MAPPING_KEYS)


def unknown_key(key: str) -> InputError:
    """Return the error for a key that does not exist. It suggests the same name in other sections, or a near one."""
    name = key.rpartition(".")[2]
    namesakes = sorted((known for known in KEYS if known.endswith(f".{name}")), key=len)
    hint = f" Did you mean {' or '.join(namesakes[:MAX_SUGGESTIONS])}?" if namesakes else suggest(key, KEYS)
    return InputError(f"There is no setting {key}.{hint} orarl keys lists them all.")


def explain(error: OmegaConfBaseException) -> InputError:
    """Return one of OmegaConf's errors as a message that names the key and gives its help text."""
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return unknown_key(str(error.full_key))
    help_text = KEYS[error.full_key].option.help if error.full_key in KEYS else "See orarl keys."
    first_line = str(error).splitlines()[0]
    return InputError(f"{error.full_key or 'Config'}: {first_line}. ({help_text})")


def remember_secret_variables(unresolved: Any) -> None:
    """Tell the redaction of each environment variable that these settings read with `${oc.env:NAME}`."""
    for variable in re.findall(r"\$\{oc\.env:(\w+)", str(unresolved)):
        redaction.register_variable(variable)


def _remember_secrets(composed: DictConfig) -> None:
    """Tell the redaction of the secrets in the environment and among the arguments, before any message shows one."""
    redaction.register_environment()
    for key in MAPPING_KEYS:
        arguments = OmegaConf.select(composed, key)
        if OmegaConf.is_dict(arguments):
            remember_secret_variables(OmegaConf.to_container(arguments))
            redaction.register_setting(OmegaConf.to_container(arguments, resolve=True))


def _pop_choice(values: dict[str, Any], group: str) -> str:
    """Remove the group's choice from `values` and return it. Without one, return the default."""
    choices = groups()[group]
    name_key = f"{group}.name"
    if group in values:
        choice = values.pop(group)
    elif values.get(name_key) in choices:
        choice = values.pop(name_key)
    else:
        choice = default_choices()[group]
    if choice not in choices:
        raise InputError(f"{group}={choice} is not one of {', '.join(choices)}.")
    return choice


def _as_names(key: str, value: Any) -> Any:
    """Apply `_as_name` to one value, or to each in a list."""
    if isinstance(value, list | tuple):
        return [_as_name(key, item) for item in value]
    return _as_name(key, value)


def _as_name(key: str, value: Any) -> Any:
    """Return a path as text, and a function or class as an `Inline` name. A source's mapping may hold those too."""
    if isinstance(value, Mapping) and key in SOURCE_KEYS:
        return {name: _source_setting(f"{key}: {name}", setting) for name, setting in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        return Inline(value)
    if value is None or isinstance(value, str):
        return value
    raise InputError(f"{key}={brief(value)} is neither a name nor a function or class. Give one of those.")


def _source_setting(key: str, value: Any) -> Any:
    is_plain = isinstance(value, int | float | Mapping)  # a weight, a token limit or the columns
    return value if is_plain else _as_names(key, value)
