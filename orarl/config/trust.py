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

from orarl import atomic, components
from orarl.data.media_plan import cache_folder
from orarl.redaction import hide

logger = logging.getLogger(__name__)


def remember(reference: str, arguments: Mapping[str, Any] | None = None) -> None:
    """Record that the user has named this code, as it is now, to be called with these arguments."""
    if not components.is_reference(reference) or reference.startswith(components.INLINE):
        return
    files = components.source_files(reference)
    receipts = [_code_receipt(reference, files, arguments), *map(_file_receipt, files.values())]
    if "" in files:
        receipts.append(_receipt("folder", str(files[""].parent)))
    _write(receipts)


def is_trusted(reference: str, arguments: Mapping[str, Any] | None = None) -> bool:
    """Tell whether a stored name may be loaded and called with these arguments. A built-in name always may."""
    if not components.is_reference(reference):
        return True
    files = components.source_files(reference)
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
    name = components.short_name(reference) if "" in files else reference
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
