"""Code that a run folder or an export names may run only if this user has named that same code, by content.

A job remembers the code that it is about to run, as empty files in the user's cache. No check here runs any code.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

from orarl import plugins
from orarl.config.schema import Config
from orarl.data.media.plan import cache_folder
from orarl.errors import InputError, brief
from orarl.models.hub import locate
from orarl.runtime import atomic
from orarl.runtime.redaction import hide
from orarl.trainer.run import export
from orarl.trainer.run.folder import RunFolder
from orarl.workers.rewards.classifier import is_classifier

logger = logging.getLogger(__name__)
REWARD_KEYS = "reward.function", "data.train_files", "data.val_files"  # their code may get reward.kwargs
ENGINE = "orarl.rollout:engine"  # stands for vLLM, whose arguments can name code too


def remember_config(config: Config, base: str | None = None) -> None:
    """Record all the code that a job with these settings runs. `base` holds the model in place of `model.path`."""
    for key, name in config.parts():
        remember(name)
        if key in REWARD_KEYS:
            remember(name, config.reward.kwargs)
    if config.env.url:
        remember(hide(config.env.url))  # as an export holds it
        remember(config.env.url)
    if config.rollout.engine_kwargs:
        remember(ENGINE, config.rollout.engine_kwargs)
    if config.data.release:
        remember_model(config.data.release)
    if config.model.trust_remote_code:
        for folder in _model_folders(config, base):
            remember_model(folder)


def check_stored_code(asked: Config, config: Config, run: RunFolder) -> None:
    """Refuse the code that `run` has added to the settings which the user `asked` for, unless it is trusted."""
    if asked.model.trust_remote_code:
        return
    named = {name for _, name in asked.parts()}
    arguments = _stored_arguments(asked, config, run, "reward.kwargs")
    for key, name in config.parts():
        if name in named or is_classifier(name) or name.startswith(plugins.INLINE):  # the last cannot be loaded
            continue
        if not is_trusted(name, arguments if key in REWARD_KEYS else None):
            raise _not_run_unasked(run, key, name)
    engine_arguments = _stored_arguments(asked, config, run, "rollout.engine_kwargs")
    if engine_arguments and not is_trusted(ENGINE, engine_arguments):
        raise _not_run_unasked(run, "rollout.engine_kwargs", brief(hide(engine_arguments)))
    if (url := config.env.url) and url != asked.env.url and not is_trusted(url):  # it would be sent the user's records
        raise _not_run_unasked(run, "env.url", hide(url))
    if (release := config.data.release) and release != asked.data.release and not is_model_trusted(release):
        raise _not_run_unasked(run, "data.release", release)
    if config.model.trust_remote_code:
        folders = _model_folders(config, export.own_base(run, config.model.path))
        if not all(map(is_model_trusted, folders)):
            raise _not_run_unasked(run, "model.trust_remote_code", "true")


def _stored_arguments(asked: Config, config: Config, run: RunFolder, key: str) -> dict[str, Any]:
    """Return the free-form arguments that the run has under `key`, or none if the user has set each that is used."""
    given = asked.settings()[key]
    added = {name: value for name, value in config.settings()[key].items() if name not in given}
    return run.settings([key], resolve=True).get(key, {}) | added if added else {}


def _model_folders(config: Config, base: str | None) -> list[str]:
    model, teacher = config.model, config.teacher
    folders = [base or locate(model.path, weights=False, revision=model.revision)]
    return (
        [*folders, locate(teacher.path, "teacher.path", weights=False)] if teacher.path and teacher.weight else folders
    )


def _not_run_unasked(run: RunFolder, key: str, value: str) -> InputError:
    return InputError(
        f"{run.path} has {key}={value}. You have not named that code as it is now, so it is not run unasked. Read it, "
        f"and then set {key} yourself. model.trust_remote_code=true allows all the code that the run names."
    )


def remember(reference: str, arguments: Mapping[str, Any] | None = None) -> None:
    """Record that the user has named this code, as it is now, to be called with these arguments."""
    if not plugins.is_reference(reference) or reference.startswith(plugins.INLINE):
        return
    files = plugins.source_files(reference)
    receipts = [_code_receipt(reference, files, arguments), *map(_file_receipt, files.values())]
    if "" in files:
        receipts.append(_receipt("folder", str(files[""].parent)))
    _write(receipts)


def is_trusted(reference: str, arguments: Mapping[str, Any] | None = None) -> bool:
    """Tell whether a stored name may be loaded and called with these arguments. A built-in name always may."""
    if not plugins.is_reference(reference):
        return True
    files = plugins.source_files(reference)
    if not _code_receipt(reference, files, arguments).exists():
        return False
    if "" not in files or _receipt("folder", str(files[""].parent)).exists():
        return True
    # Loading a file puts its folder on the import path, where any library's optional import could find a module.
    modules = (path for path in files[""].parent.rglob("*") if path.name.endswith(tuple(all_suffixes())))
    return all(path.is_file() and _file_receipt(path).exists() for path in modules)


def remember_model(folder: str | Path) -> None:
    """Record that the user has allowed the code that comes with this model."""
    _write([_model_receipt(Path(folder))])


def is_model_trusted(folder: str | Path) -> bool:
    """Tell whether the model in this folder may be opened with `trust_remote_code`."""
    return _model_receipt(Path(folder)).exists()


def _code_receipt(reference: str, files: Mapping[str, Path], arguments: Mapping[str, Any] | None) -> Path:
    name = plugins.short_name(reference) if "" in files else reference
    contents = {module: _content(path) for module, path in files.items()}
    return _receipt("code", name, contents, atomic.plain(hide(dict(arguments or {}))))


def _file_receipt(path: Path) -> Path:
    return _receipt("file", _content(path))


def _model_receipt(folder: Path) -> Path:
    """Cover the model's Python files, and each `auto_map`, which may name the code of another repository."""
    contents = {str(path.relative_to(folder)): _content(path) for path in folder.rglob("*.py")}
    maps = {path.name: _auto_maps(path) for path in folder.glob("*config.json")}
    return _receipt("model", contents, {name: found for name, found in maps.items() if found})


def _auto_maps(path: Path) -> list[Any]:
    found: list[Any] = []

    def collect(section: dict[str, Any]) -> dict[str, Any]:
        found.extend(section[key] for key in ("auto_map", "configuration_files") if key in section)
        return section

    try:
        json.loads(path.read_bytes(), object_hook=collect)
    except ValueError:
        return [_content(path)]
    return found


def _content(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _receipt(*parts: Any) -> Path:
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
    return cache_folder() / "trusted" / digest


def _write(receipts: Iterable[Path]) -> None:
    try:
        for receipt in receipts:
            receipt.parent.mkdir(0o700, parents=True, exist_ok=True)
            receipt.touch(0o600)
    except OSError as error:
        logger.warning("Cannot write to %s (%s), so later jobs must name this code again.", cache_folder(), error)
