"""From what Hydra composed to a checked `Config` whose paths hold from any working directory."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from orarl import plugins
from orarl.config.checks import check
from orarl.config.options import walk
from orarl.config.schema import Config
from orarl.errors import InputError, brief, suggest
from orarl.tasks import TASKS, find_task

ConfigStore.instance().store("schema", Config)
KEYS = {key: (value, limits) for key, value, limits in walk(Config())}


def load_config(overrides: Sequence[str] = (), train: bool = True) -> Config:
    """The config that these command-line overrides give."""
    with initialize_config_module("orarl.config", version_base="1.3"):
        return finalize(compose("config", list(overrides)), train)


def finalize(composed: DictConfig, train: bool = True, swept: Sequence[str] | None = None) -> Config:
    """`swept` are the keys that a multirun varies; each of its jobs gets a folder of its own."""
    try:  # merging again catches the keys that Hydra's + let in
        config = OmegaConf.to_object(OmegaConf.merge(Config, OmegaConf.to_container(composed, resolve=True)))
    except OmegaConfBaseException as error:
        raise explain(error) from error
    assert isinstance(config, Config)
    _normalise(config)
    check(config, train)
    parent = config.trainer.output_dir
    if parent is None or swept is not None:
        parent = str(Path(parent or "runs") / _run_name(config, train, swept or ()))
    config.trainer.output_dir = _absolute(parent)
    return config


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


def _run_name(config: Config, train: bool, swept: Sequence[str]) -> str:
    """The same settings give the same name, so the same command resumes; other settings get another folder."""
    named = {"data.train_files", *swept, *(f"{group}.name" for group in swept), *(() if train else ["data.val_files"])}
    changed = [
        (key, value)
        for key, value, limits in walk(config)
        if value != KEYS[key][0] and (key in named or not limits["free"])
    ]
    digest = hashlib.sha256(repr(sorted(changed)).encode()).hexdigest()[:8]
    method = re.sub(r"\W+", "_", config.algorithm.name)
    return f"{method}-seed{config.trainer.seed}-{digest}" if train else f"evaluation-{digest}"
