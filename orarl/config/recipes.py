"""Hand a user's recipe to Hydra. A recipe is a YAML file that holds only what it changes.

Hydra composes the recipe's `defaults` list. This module adds what Hydra lacks: the packaged defaults always lie
underneath, a file may end in .yml or be called config.yaml as ours is, and `algorithm: sft` chooses a group.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from orarl.config.groups import GROUPS, SCHEMA, dotted_keys, groups, method_settings
from orarl.errors import InputError

# The names under which Hydra finds the schema, the packaged config.yaml and the user's recipe.
SCHEMA_NAME = "schema"
PACKAGED_NAME = "config"
RECIPE_NAME = "orarl_recipe"

ConfigStore.instance().store(SCHEMA_NAME, SCHEMA)


def find_recipe(folder: str | None, name: str | None) -> Path | None:
    """Return the file that --config-dir and --config-name mean, or None for the packaged defaults alone."""
    directory = Path(folder or "").expanduser()
    if not directory.is_dir():
        raise InputError(f"--config-dir {folder}: there is no such folder. Check the path.")
    if name in (None, PACKAGED_NAME):
        return _find_file(directory, PACKAGED_NAME) if folder else None
    path = _find_file(directory, name or PACKAGED_NAME)
    if path is None:
        raise InputError(f"--config-name {name}: there is no such .yaml or .yml file in {directory.absolute()}.")
    return path


def user_groups(folder: str | None, overrides: Sequence[str]) -> dict[str, set[str]]:
    """Map each override that chooses from a user's config group, such as `+experiment=small`, to the keys it sets."""
    if not folder:
        return {}
    keys_by_override = {}
    for override in overrides:
        group, _, choices = override.lstrip("+~").partition("=")
        group_folder = Path(folder, group.partition("@")[0]).expanduser()
        if not choices or not group or group in GROUPS or not group_folder.is_dir():
            continue
        keys: set[str] = set()
        for choice in choices.strip("[]").split(","):
            if path := _find_file(group_folder, choice):
                keys.update(dotted_keys(OmegaConf.to_container(OmegaConf.load(path))))
        keys_by_override[override] = keys - {"defaults"}
    return keys_by_override


def store_recipe(path: Path | None) -> tuple[str, set[str]]:
    """Put a recipe into Hydra's config store. Return its name there, and the keys and groups that it sets."""
    if path is None:
        return PACKAGED_NAME, set()
    return RECIPE_NAME, _store(path, RECIPE_NAME, included_by=())


def _store(path: Path, name: str, included_by: tuple[Path, ...]) -> set[str]:
    """Store a recipe and the recipes that it includes, and return the keys and groups that they set."""
    if path in included_by:
        raise InputError(f"{path} includes itself under defaults. Remove that entry.")
    recipe = _read(path)
    listed: Any = OmegaConf.to_container(OmegaConf.create(recipe.pop("defaults", None) or []))

    given: set[str] = set()
    defaults: list[Any] = [] if included_by else [PACKAGED_NAME]
    overrides = []  # Hydra wants these last
    choices = {}
    for index, entry in enumerate(listed):
        if isinstance(entry, dict):
            key, choice = next(iter(entry.items()))
            group = str(key).removeprefix("override ")
            if group in GROUPS:
                choices[group] = choice
            elif group != key:
                overrides.append(entry)
            else:
                defaults.append(entry)
        elif entry in (PACKAGED_NAME, SCHEMA_NAME):
            continue
        elif isinstance(entry, str) and "/" not in entry and (included := _find_file(path.parent, entry)):
            defaults.append(f"{name}_{index}")
            given |= _store(included, defaults[-1], (*included_by, path))
        else:
            defaults.append(entry)
    if "_self_" not in defaults:
        defaults.append("_self_")

    for group, choice in _pop_choices(recipe).items():
        if choices.setdefault(group, choice) != choice:
            raise InputError(f"{path} chooses both {choices[group]} and {choice} as its {group}. Remove one.")
    overrides += [{f"override {group}": choice} for group, choice in choices.items()]

    given |= {*dotted_keys(OmegaConf.to_container(recipe)), *choices}
    recipe.defaults = [*defaults, *overrides]
    ConfigStore.instance().store(name, recipe)
    return given


def _find_file(folder: Path, name: str) -> Path | None:
    for suffix in (".yaml", ".yml", ""):
        path = folder / f"{name}{suffix}"
        if path.is_file():
            return path
    return None


def _read(path: Path) -> DictConfig:
    try:
        with path.open(encoding="utf-8-sig") as file:
            recipe = OmegaConf.load(file)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 text: {error}") from error
    if not isinstance(recipe, DictConfig):
        raise InputError(f"{path} is not a recipe. Write sections, as in actor: {{lr: 1e-5}}.")
    return recipe


def _pop_choices(recipe: DictConfig) -> dict[str, str]:
    """Remove and return the choices in a recipe's body: `algorithm: sft` or `algorithm: {name: sft}`, and so on."""
    choices = {}
    for group, built_in in groups().items():
        section = recipe.get(group)
        if isinstance(section, str):
            choices[group] = recipe.pop(group)
        elif isinstance(section, DictConfig) and section.get("name") in built_in:
            choices[group] = section.pop("name")
            if group == "algorithm":
                _drop_method_settings(recipe, choices[group])
    return choices


def _drop_method_settings(recipe: DictConfig, method: str) -> None:
    """Remove the values that only repeat the method's.

    A run's config.yaml spells its method out. Left in, those values would overrule another method on the command line.
    """
    for key, value in method_settings(method).items():
        if OmegaConf.select(recipe, key, default=...) == value:
            section, _, name = key.partition(".")
            del recipe[section][name]
