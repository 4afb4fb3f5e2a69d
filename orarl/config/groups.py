"""The packaged config groups, such as `algorithm=grpo`. Each choice is a YAML file that holds only what it changes."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.options import section

CONFIG_FOLDER = Path(__file__).parent
GROUPS = ("algorithm", "rollout", "workers", "sampler")


def _unfrozen(schema: type) -> type:
    """Return a dataclass with the same keys that is not frozen, as OmegaConf refuses to merge into a frozen one."""
    fields: list[Any] = []
    for field in dataclasses.fields(schema):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            inner = _unfrozen(field.type)
            fields.append((field.name, inner, section(inner)))
        elif "option" in field.metadata:
            fields.append((field.name, field.type, copy.copy(field)))
    return dataclasses.make_dataclass(schema.__name__, fields)


SCHEMA = _unfrozen(Config)  # the structured config that everything is merged into


@cache
def groups() -> dict[str, list[str]]:
    """Return the choices of each group."""
    return {group: sorted(path.stem for path in (CONFIG_FOLDER / group).glob("*.yaml")) for group in GROUPS}


@cache
def default_choices() -> dict[str, str]:
    """Return the choice of each group that config.yaml makes."""
    tree: Any = OmegaConf.to_container(OmegaConf.load(CONFIG_FOLDER / "config.yaml"))
    entries = [entry for entry in tree["defaults"] if isinstance(entry, dict)]
    return {group: entry[group] for entry in entries for group in GROUPS if group in entry}


def group_settings(group: str, choice: str) -> Any:
    """Return what a choice sets, as a tree that starts at the config's root."""
    tree = OmegaConf.load(CONFIG_FOLDER / group / f"{choice}.yaml")
    is_global = group in tree  # the file has `@package _global_`, and so may set other sections too
    return tree if is_global else OmegaConf.create({group: tree})


def dotted_keys(tree: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of each leaf of nested mappings."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from dotted_keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def method_settings(method: str) -> dict[str, Any]:
    """Return a built-in method's value for each key that any built-in method sets."""
    keys: set[str] = set()
    for choice in groups()["algorithm"]:
        keys.update(dotted_keys(group_settings("algorithm", choice)))
    keys.discard("algorithm.name")

    merged = OmegaConf.merge(SCHEMA, group_settings("algorithm", method))
    settings = {}
    for key in sorted(keys):
        value = OmegaConf.select(merged, key)
        settings[key] = list(value) if OmegaConf.is_list(value) else value
    return settings


def sft_phase_config(config: Config) -> Config:
    """Return the config of a run's supervised first steps: `algorithm=sft`, without the method's other loss terms."""
    defaults = Config()
    method_sections = ("algorithm", "maxent", "entropy", "reference", "teacher", "sampler")
    config = config.with_settings({name: getattr(defaults, name) for name in method_sections})

    settings = {key: value for key, value in method_settings("sft").items() if key.startswith("algorithm.")}
    settings |= {
        "algorithm.name": "sft",
        "actor.lr": config.trainer.sft_lr,
        "actor.schedule_steps": None,
        "actor.importance_cap": None,
        "actor.importance_bounds": [],
        "data.train_files": config.data.paths("train") or None,  # without the sources' weights
        "data.file_weights": [],
        "data.group_by_task": False,
        "rollout.max_staleness": None,
        "workers.sampler_ranks": 0,
    }
    return config.with_settings(settings)


def as_choices(overrides: Sequence[str]) -> list[str]:
    """Rewrite `algorithm.name=sft` as `algorithm=sft`, and likewise for the other groups.

    A name that is not built in stays as it is, since it only labels the user's method.
    """
    rewritten = []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        group, _, name = key.partition(".")
        is_built_in = set(value.split(",")) <= set(groups().get(group, ()))  # a sweep lists several
        if name != "name" or not is_built_in:
            rewritten.append(override)
            continue
        choice = f"{group}={value}"
        for other in overrides:
            if other.startswith(f"{group}=") and other != choice:
                raise InputError(f"{override} and {other} each choose the {group}. Remove one.")
        rewritten.append(choice)
    return rewritten
