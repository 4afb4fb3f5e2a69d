"""Record what a run ran with: the versions of packages, and the user's code and prompt templates.

Code may hold a key, and a run folder gets shared. So the folder holds only digests of the code, and the copies lie in
the user's private cache.
"""

import importlib.metadata
import json
import platform
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from orarl.errors import saving
from orarl.runtime import atomic
from orarl.runtime.cache import cache_folder
from orarl.runtime.digests import digest, text_digest
from orarl.trainer.run.changes import Change, ChangeKind
from orarl.trainer.run.fingerprint import code_files
from orarl.trainer.run.folder import RunFolder

PACKAGES_FILE = "setup/packages.json"
CODE_DIGESTS_FILE = "setup/code.json"
COPIES_FOLDER = "setup/code"
# A change of version is recorded for these, as they can change a result.
TRACKED_PACKAGES = ("python", "orarl", "torch", "transformers", "tokenizers", "peft", "vllm", "verl")
WHOLE_SHA256 = 64  # hexadecimal digits


@cache
def packages() -> dict[str, str]:
    """Return the version of each installed package, and of Python."""
    versions = {}
    for distribution in importlib.metadata.distributions():
        metadata = distribution.metadata
        if "Name" in metadata:
            versions[metadata["Name"].lower()] = metadata["Version"]
    return dict(sorted(versions.items())) | {"python": platform.python_version()}


def record(run: RunFolder, step: int, names: Iterable[str], templates: Iterable[str]) -> None:
    """Record the packages, the templates, and the code of the parts with these names. The run goes on after `step`."""
    with saving(run.path / PACKAGES_FILE):
        _record_packages(run, step)
        for template in map(Path, templates):
            if not template.is_relative_to(run.path):  # otherwise it is the copy already
                _write(_copy_path(template, run.path / COPIES_FOLDER), template.read_bytes(), step)
        _record_code(run, step, names)


def _record_packages(run: RunFolder, step: int) -> None:
    path = run.path / PACKAGES_FILE
    before = json.loads(path.read_bytes()) if step and path.exists() else {}
    now = packages()
    changes = [
        Change.of(ChangeKind.PACKAGE_CHANGED, name, before=before[name], now=now.get(name))
        for name in TRACKED_PACKAGES
        if name in before and before[name] != now.get(name)
    ]
    run.record_changes(step, changes)
    _write(path, atomic.to_json(now, indent=1).encode(), step)


def _record_code(run: RunFolder, step: int, names: Iterable[str]) -> None:
    sources = {file: file.read_bytes() for file in sorted(set(code_files(names)))}
    digests = {str(file): text_digest(source, WHOLE_SHA256) for file, source in sources.items()}
    _write(run.path / CODE_DIGESTS_FILE, json.dumps(digests, indent=1).encode(), step)

    private_folder = _private_copies_folder(digests)
    with suppress(OSError):  # the copies are needed only to resume a run whose code is gone
        for file, source in sources.items():
            private_folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            _write(_copy_path(file, private_folder), source, step=0)


def _write(path: Path, content: bytes, step: int) -> None:
    """Write a file. If the steps up to `step` ran with other content, that stays beside it."""
    if path.exists() and path.read_bytes() == content:
        return
    earlier = path.with_name(f"{path.name}.until_step_{step}")
    if step and path.exists() and not earlier.exists():
        path.rename(earlier)
    with atomic.new_file(path) as partial:
        partial.write_bytes(content)


def _private_copies_folder(digests: dict[str, str]) -> Path:
    return cache_folder() / "code" / digest(digests)


def _copy_path(file: Path, folder: Path) -> Path:
    """Return the file's whole path beneath `folder`, so that copies of neighbouring modules can import each other."""
    _root, *names = file.absolute().parts
    return folder.joinpath(*(name.replace("..", "__") for name in names))


def with_recorded_files(value: Any, run: RunFolder) -> Any:
    """Return settings in which each template or file of code that is gone is replaced by the run's copy of it."""
    if isinstance(value, dict):
        return {key: with_recorded_files(item, run) for key, item in value.items()}
    if isinstance(value, list):
        return [with_recorded_files(item, run) for item in value]
    if isinstance(value, str) and value.startswith("/"):
        file = value.rpartition(":")[0] if ".py:" in value else value
        with suppress(OSError, ValueError):  # the text may not be a path at all
            copy = None if Path(file).exists() else _find_copy(Path(file), run)
            if copy:
                return str(copy) + value.removeprefix(file)
    return value


def _find_copy(file: Path, run: RunFolder) -> Path | None:
    digests_file = run.path / CODE_DIGESTS_FILE
    digests = json.loads(digests_file.read_bytes()) if digests_file.exists() else {}
    for folder in (_private_copies_folder(digests), run.path / COPIES_FOLDER):
        copy = _copy_path(file, folder)
        if copy.is_file():
            return copy
    return None
