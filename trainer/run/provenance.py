"""What a run folder records of its surroundings: the versions of packages, and the user's code and templates."""

import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from orarl import plugins
from orarl.data.media.plan import cache_folder
from orarl.errors import saving
from orarl.runtime import atomic
from orarl.trainer.run.fingerprint import code_references, digest
from orarl.trainer.run.folder import RunFolder

PACKAGES, DIGESTS, COPIES = "setup/packages.json", "setup/code.json", "setup/code"
DECISIVE = "python", "orarl", "torch", "transformers", "tokenizers", "peft", "vllm", "verl"


@cache
def packages() -> dict[str, str]:
    found = (package.metadata for package in importlib.metadata.distributions())
    versions = {own["Name"].lower(): own["Version"] for own in found if "Name" in own}
    return dict(sorted(versions.items())) | {"python": platform.python_version()}


def record(run: RunFolder, step: int, names: Iterable[str], templates: Iterable[str]) -> None:
    """Record the packages, the code of these parts and the templates. `step` is where the run goes on.

    Code may hold a key, and a run folder gets shared. So it holds digests, and the copies are in the user's own cache.
    """
    with saving(path := run.path / PACKAGES):
        before, now = json.loads(path.read_bytes()) if path.exists() and step else {}, packages()
        changed = (name for name in DECISIVE if name in before and before[name] != now.get(name))
        run.record_changes(step, [f"{name} was {before[name]} and is now {now.get(name)}" for name in changed])
        _keep(path, atomic.to_json(now, indent=1).encode(), step)
        for file in map(Path, templates):
            if not file.is_relative_to(run.path):
                _keep(_copy_of(file, run.path / COPIES), file.read_bytes(), step)
        files = {file for name in code_references(names) for file in plugins.source_files(name).values()}
        sources = {str(file): file.read_bytes() for file in sorted(files)}
        digests = {file: hashlib.sha256(source).hexdigest() for file, source in sources.items()}
        _keep(run.path / DIGESTS, json.dumps(digests, indent=1).encode(), step)
    with suppress(OSError):  # without the copies, only a run whose code is gone cannot be resumed
        for name, source in sources.items():
            (cache_folder() / "code").mkdir(0o700, parents=True, exist_ok=True)
            _keep(_copy_of(Path(name), _private_copies(digests)), source, 0)


def _keep(path: Path, content: bytes, step: int) -> None:
    """Write a file. What the earlier steps ran with stays beside it."""
    if path.exists() and path.read_bytes() == content:
        return
    earlier = path.with_name(f"{path.name}.until_step_{step}")
    if step and path.exists() and not earlier.exists():
        path.rename(earlier)
    with atomic.new_file(path) as partial:
        partial.write_bytes(content)


def _private_copies(digests: dict[str, str]) -> Path:
    return cache_folder() / "code" / digest(digests)


def _copy_of(file: Path, folder: Path) -> Path:
    return folder.joinpath(*(part.replace("..", "__") for part in file.absolute().parts[1:]))


def with_recorded_files(value: Any, run: RunFolder) -> Any:
    """Settings in which the recorded copies stand for the files that are gone."""
    if isinstance(value, dict):
        return {key: with_recorded_files(item, run) for key, item in value.items()}
    if isinstance(value, list):
        return [with_recorded_files(item, run) for item in value]
    if isinstance(value, str) and value.startswith("/"):
        file = value.rpartition(":")[0] if ".py:" in value else value
        with suppress(OSError, ValueError):  # text that is no path
            if not Path(file).exists():
                path = run.path / DIGESTS
                digests = json.loads(path.read_bytes()) if path.exists() else {}
                for folder in (_private_copies(digests), run.path / COPIES):
                    if (copy := _copy_of(Path(file), folder)).is_file():
                        return f"{copy}{value.removeprefix(file)}"
    return value
