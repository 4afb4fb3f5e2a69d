"""Run the code that a run folder or an export names only if this user has named that same code, by content.

A job leaves a *receipt* for the code that it is about to run: an empty file in the user's cache, which is named by a
digest. Stored code is trusted if its receipt is there. No check here imports or runs any of that code.
"""

import json
import logging
from collections.abc import Iterable, Mapping
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

from orarl import plugins
from orarl.config.schema import Config
from orarl.errors import InputError, brief
from orarl.redaction import hide
from orarl.runtime import atomic
from orarl.runtime.cache import cache_folder
from orarl.runtime.digests import text_digest
from orarl.trainer.run.folder import RunFolder
from orarl.workers.rewards.classifier import is_classifier

logger = logging.getLogger(__name__)
# The code that these name may get reward.kwargs.
KEYS_WITH_REWARDS = ("reward.function", "validation.reward", "data.train_files", "data.val_files")
ENGINE = "orarl.rollout:engine"  # stands for vLLM, whose arguments can name code too
MAIN_FILE = ""  # the key under which `plugins.source_files` lists the file of `file.py:name`
WHOLE_SHA256 = 64  # hexadecimal digits


def remember_config(config: Config, base: str | None = None) -> None:
    """Leave receipts for all the code that a job runs. `base` holds the model in place of `model.path`."""
    for key, name in config.parts():
        remember(name)
        if key in KEYS_WITH_REWARDS:
            remember(name, config.reward.kwargs)
    for url in config.servers().values():
        remember(url)
        remember(hide(url))  # as an export holds it
    if config.rollout.engine_kwargs:
        remember(ENGINE, config.rollout.engine_kwargs)
    if config.data.release:
        remember_model(config.data.release)
    if config.model.trust_remote_code:
        for folder in _model_folders(config, base):
            remember_model(folder)


def check_stored_code(asked: Config, config: Config, run: RunFolder) -> None:
    """Check that the user trusts all the code that `config` has from `run`, and not from what they `asked` for."""
    if asked.model.trust_remote_code:
        return

    named_by_user = {name for _, name in asked.parts()}
    reward_arguments = _stored_arguments(asked, config, run, "reward.kwargs")
    for key, name in config.parts():
        is_object = name.startswith(plugins.INLINE)  # its stored name cannot be loaded
        if name in named_by_user or is_classifier(name) or is_object:
            continue
        if not is_trusted(name, reward_arguments if key in KEYS_WITH_REWARDS else None):
            raise _untrusted(run, key, name)

    engine_arguments = _stored_arguments(asked, config, run, "rollout.engine_kwargs")
    if engine_arguments and not is_trusted(ENGINE, engine_arguments):
        raise _untrusted(run, "rollout.engine_kwargs", brief(hide(engine_arguments)))

    for key, url in config.servers().items():
        if url != asked.servers().get(key) and not is_trusted(url):
            raise _untrusted(run, key, hide(url))

    release = config.data.release
    if release and release != asked.data.release and not is_model_trusted(release):
        raise _untrusted(run, "data.release", release)

    if config.model.trust_remote_code:
        for folder in _model_folders(config, run.base_copy(config.model.path)):
            if not is_model_trusted(folder):
                raise _untrusted(run, "model.trust_remote_code", "true")


def _stored_arguments(asked: Config, config: Config, run: RunFolder, key: str) -> dict[str, Any]:
    """Return the free-form arguments that the run has under `key`, or none if the user has set each that is used."""
    given = asked.settings()[key]
    added = {name: value for name, value in config.settings()[key].items() if name not in given}
    if not added:
        return {}
    stored = run.settings([key], resolve=True).get(key, {})
    return stored | added


def _model_folders(config: Config, base: str | None) -> list[str]:
    """Return the folders of the model and of any teacher."""
    from orarl.models.hub import locate  # the Hub's client is slow to import

    folders = [base or locate(config.model.path, weights=False, revision=config.model.revision)]
    if config.teacher.path and config.teacher.weight:
        folders.append(locate(config.teacher.path, "teacher.path", weights=False))
    return folders


def _untrusted(run: RunFolder, key: str, value: str) -> InputError:
    return InputError(
        f"{run.path} has {key}={value}. You have not named that code as it is now, so it is not run unasked. Read it, "
        f"and then set {key} yourself. model.trust_remote_code=true allows all the code that the run names."
    )


def remember(import_path: str, arguments: Mapping[str, Any] | None = None) -> None:
    """Record that the user has named this code, as it is now, to be called with these arguments."""
    if not plugins.is_import_path(import_path) or import_path.startswith(plugins.INLINE):
        return
    files = plugins.source_files(import_path)
    receipts = [_code_receipt(import_path, files, arguments)]
    receipts += [_file_receipt(path) for path in files.values()]
    if MAIN_FILE in files:
        receipts.append(_folder_receipt(files[MAIN_FILE].parent))
    _write(receipts)


def is_trusted(import_path: str, arguments: Mapping[str, Any] | None = None) -> bool:
    """Tell whether a stored name may be loaded and called with these arguments. A built-in name always may."""
    if not plugins.is_import_path(import_path):
        return True
    files = plugins.source_files(import_path)
    if not _code_receipt(import_path, files, arguments).exists():
        return False
    return MAIN_FILE not in files or _is_folder_trusted(files[MAIN_FILE].parent)


def _is_folder_trusted(folder: Path) -> bool:
    """Tell whether a folder may join the import path, as it does when a file in it is loaded.

    Any library's optional import could then find a module there. So either the user has run code from this folder, or
    they have run every module in it.
    """
    if _folder_receipt(folder).exists():
        return True
    modules = (path for path in folder.rglob("*") if path.name.endswith(tuple(all_suffixes())))
    return all(path.is_file() and _file_receipt(path).exists() for path in modules)


def remember_model(folder: str | Path) -> None:
    """Record that the user has allowed the code that comes with this model."""
    _write([_model_receipt(Path(folder))])


def is_model_trusted(folder: str | Path) -> bool:
    """Tell whether the model in this folder may be opened with `trust_remote_code`."""
    return _model_receipt(Path(folder)).exists()


def _code_receipt(import_path: str, files: Mapping[str, Path], arguments: Mapping[str, Any] | None) -> Path:
    name = plugins.short_name(import_path) if MAIN_FILE in files else import_path  # a file may move
    contents = {module: _content_digest(path) for module, path in files.items()}
    return _receipt("code", name, contents, atomic.to_plain(hide(dict(arguments or {}))))


def _file_receipt(path: Path) -> Path:
    return _receipt("file", _content_digest(path))


def _folder_receipt(folder: Path) -> Path:
    return _receipt("folder", str(folder))


def _model_receipt(folder: Path) -> Path:
    """Cover the model's Python files, and each `auto_map`, which may name the code of another repository."""
    contents = {str(path.relative_to(folder)): _content_digest(path) for path in folder.rglob("*.py")}
    auto_maps = {path.name: _auto_maps(path) for path in folder.glob("*config.json")}
    return _receipt("model", contents, {name: found for name, found in auto_maps.items() if found})


def _auto_maps(path: Path) -> list[Any]:
    """Return the entries of a config file that can name code, at any depth. A file that is not JSON counts whole."""
    found: list[Any] = []

    def collect(section: dict[str, Any]) -> dict[str, Any]:
        found.extend(section[key] for key in ("auto_map", "configuration_files") if key in section)
        return section

    try:
        json.loads(path.read_bytes(), object_hook=collect)
    except ValueError:
        return [_content_digest(path)]
    return found


def _content_digest(path: Path) -> str:
    """Hash a file with SHA-256, as the faster `file_digest` would not resist a forgery."""
    return text_digest(path.read_bytes(), WHOLE_SHA256)


def _receipt(*facts: Any) -> Path:
    name = text_digest(json.dumps(facts, sort_keys=True, default=str), WHOLE_SHA256)
    return cache_folder() / "trusted" / name


def _write(receipts: Iterable[Path]) -> None:
    try:
        for receipt in receipts:
            receipt.parent.mkdir(0o700, parents=True, exist_ok=True)
            receipt.touch(0o600)
    except OSError as error:
        logger.warning("Cannot write to %s (%s), so later jobs must name this code again.", cache_folder(), error)
