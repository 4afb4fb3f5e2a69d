"""From what Hydra composed to a checked `Config` whose paths hold from any working directory."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from orarl import plugins, redaction
from orarl.config.checks import check
from orarl.config.kept import keep_settings, read_marker
from orarl.config.options import walk
from orarl.config.recipes import as_choices, store_recipe
from orarl.config.schema import Config
from orarl.errors import InputError, brief, suggest
from orarl.tasks import TASKS, find_task

ConfigStore.instance().store("schema", Config)
KEYS = {key: (value, limits) for key, value, limits in walk(Config())}


def load_config(overrides: Sequence[str] = (), train: bool = True, recipe: Path | None = None) -> Config:
    """The config that these command-line overrides give."""
    name, given = store_recipe(recipe)
    with initialize_config_module("orarl.config", version_base="1.3"):
        return finalize(compose(name, as_choices(overrides)), given | keys_of(overrides), train)


def keys_of(overrides: Sequence[str]) -> set[str]:
    return {word.partition("=")[0].lstrip("+~") for word in overrides}


def finalize(composed: DictConfig, given: set[str], train: bool = True, swept: Sequence[str] | None = None) -> Config:
    """`given` are the keys that the user set, and `swept` those that a multirun varies, each job in its own folder."""
    try:  # merging again catches the keys that Hydra's + let in
        _learn_secrets(composed)
        config = OmegaConf.to_object(OmegaConf.merge(Config, composed))
    except OmegaConfBaseException as error:
        raise explain(error) from error
    assert isinstance(config, Config)
    config.given = frozenset(given)
    _normalise(config)
    parent = config.trainer.output_dir
    if parent is None or swept is not None:
        parent = str(_default_folder(Path(parent or "runs"), config, train, swept or ()))
    config.trainer.output_dir = _absolute(parent)
    if train:
        keep_settings(config)
    check(config, train)
    return config


def _learn_secrets(composed: DictConfig) -> None:
    redaction.learn_environment()
    for key, (default, _) in KEYS.items():
        if isinstance(default, dict) and OmegaConf.is_dict(arguments := OmegaConf.select(composed, key)):
            for variable in re.findall(r"\$\{oc\.env:(\w+)", str(OmegaConf.to_container(arguments))):
                redaction.learn(os.environ.get(variable), "key")  # whatever it is called, that is where keys are kept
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
    return name if name.startswith(("generated:", "hf:")) else _absolute(name)


def _as_list(value: Any, key: str) -> list[str]:
    values = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) and item for item in values):
        raise InputError(f"{key}={brief(value)} must be a name, or a list of names such as [a,b].")
    return values


def _normalise(config: Config) -> None:
    data, algorithm = config.data, config.algorithm
    if data.train_files == []:
        raise InputError("data.train_files=[] names no file. Name one, or use null for the generated timelines.")
    data.train_files = [_source(path) for path in _as_list(data.train_files, "data.train_files")] or None
    data.val_files = [_source(path) for path in _as_list(data.val_files, "data.val_files")] or None
    data.format_prompt = data.format_prompt and _absolute(data.format_prompt)
    data.media_root = data.media_root and _absolute(data.media_root)
    if data.task is not None:
        if find_task(data.task) is None:
            raise InputError(f"data.task={data.task} is not one of {', '.join(TASKS)}.{suggest(data.task, TASKS)}")
        data.task = find_task(data.task)
    if Path(config.model.path).expanduser().is_dir():
        config.model.path = _absolute(config.model.path)
    config.reward.function = [plugins.absolute(name) for name in _as_list(config.reward.function, "reward.function")]
    config.tools.functions = [plugins.absolute(name) for name in _as_list(config.tools.functions, "tools.functions")]
    algorithm.collect, algorithm.stages = (
        list(map(plugins.absolute, s)) for s in (algorithm.collect, algorithm.stages)
    )
    algorithm.estimator, algorithm.loss = plugins.absolute(algorithm.estimator), plugins.absolute(algorithm.loss)


def _default_folder(parent: Path, config: Config, train: bool, swept: Sequence[str]) -> Path:
    """The same settings give the same name, so the same command resumes; other settings get another folder."""
    named = {"data.train_files", *swept, *(f"{group}.name" for group in swept)}
    changed = [
        (key, value)
        for key, value, limits in walk(config)
        if value != KEYS[key][0] and (key in named or not limits["free"] or not train)
    ]

    def folder(settings: list[tuple[str, Any]]) -> Path:
        digest = hashlib.sha256(repr(sorted(settings)).encode()).hexdigest()[:8]
        method = re.sub(r"\W+", "_", config.algorithm.name)
        return parent / (f"{method}-seed{config.trainer.seed}-{digest}" if train else f"evaluation-{digest}")

    # Format 1 named a run after its secrets too, and had these two defaults.
    earlier = folder([pair for pair in changed if pair not in (("actor.lr", 3e-5), ("data.min_oracle_reward", 1e-6))])
    if read_marker(earlier).get("began_in_format") == 1:
        return earlier
    return folder([(key, redaction.hide(value)) for key, value in changed])
