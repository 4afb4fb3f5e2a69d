"""What a run folder records of its surroundings: the versions of packages, and the user's code and templates."""

import importlib.metadata
import inspect
import json
import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from orarl import atomic, components
from orarl.components import Inline
from orarl.errors import saving
from orarl.redaction import redact
from orarl.trainer.identity import code_files
from orarl.trainer.run_folder import RunFolder

PACKAGES, CODE = "setup/packages.json", "setup/code"
DECISIVE = "python", "orarl", "torch", "transformers", "tokenizers", "peft", "vllm", "verl"


@cache
def packages() -> dict[str, str]:
    found = (package.metadata for package in importlib.metadata.distributions())
    versions = {own["Name"].lower(): own["Version"] for own in found if "Name" in own}
    return dict(sorted(versions.items())) | {"python": platform.python_version()}


def record(run: RunFolder, step: int, references: Sequence[str], templates: Iterable[str]) -> None:
    """`step` is where the run goes on. A file is kept under its whole path, without the keys in it."""
    with saving(path := run.path / PACKAGES):
        before, now = json.loads(path.read_bytes()) if path.exists() and step else {}, packages()
        changed = (name for name in DECISIVE if name in before and before[name] != now.get(name))
        run.record_changes(step, [f"{name} was {before[name]} and is now {now.get(name)}" for name in changed])
        _keep(path, atomic.to_json(now, indent=1), step)
        for file in (*code_files(references), *map(Path, templates)):
            if not file.is_relative_to(run.path):
                _keep(_copy_of(file, run), file.read_bytes().decode(errors="backslashreplace"), step)
        for reference in references:
            with suppress(OSError, TypeError):  # not every object has a source
                if isinstance(reference, Inline):
                    _keep(
                        run.path / CODE / f"{components.short_name(reference)}.py",
                        inspect.getsource(reference.part),
                        step,
                    )


def _keep(path: Path, text: str, step: int) -> None:
    """What the earlier steps ran with stays beside it."""
    text = redact(text, guess=True)
    earlier = path.with_name(f"{path.name}.until_step_{step}")
    if step and path.exists() and not earlier.exists() and path.read_bytes() != text.encode(errors="backslashreplace"):
        path.rename(earlier)
    atomic.write_text(path, text)


def _copy_of(file: Path, run: RunFolder) -> Path:
    return run.path.joinpath(CODE, *(part.replace("..", "__") for part in file.absolute().parts[1:]))


def with_recorded_files(value: Any, run: RunFolder) -> Any:
    """Settings in which the run's copies stand for the files that are gone."""
    if isinstance(value, dict):
        return {key: with_recorded_files(item, run) for key, item in value.items()}
    if isinstance(value, list):
        return [with_recorded_files(item, run) for item in value]
    if isinstance(value, str) and value.startswith("/"):
        file = value.rpartition(":")[0] if ".py:" in value else value
        with suppress(OSError, ValueError):  # text that is no path
            if not Path(file).exists() and (copy := _copy_of(Path(file), run)).is_file():
                return f"{copy}{value.removeprefix(file)}"
    return value
