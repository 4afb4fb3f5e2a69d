"""The run folder: its lock, its format, its config and its log."""

import dataclasses
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from orarl import atomic
from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.trainer.checkpoints import Checkpoints

FORMAT = 1
OURS = ("config.yaml", "metrics.jsonl", "samples", "checkpoints", "model", "adapter")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.metrics_file = path / "metrics.jsonl"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder. The lock goes with the process, however that ends."""
        key, marker = f"trainer.output_dir={self.path}", self.path / "run.json"
        try:
            if not marker.exists() and (found := [name for name in OURS if (self.path / name).exists()]):
                raise InputError(
                    f"{key} is not a run folder, and a run would overwrite its {found[0]}. Choose another."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise InputError(f"{key} is in use by another run. Stop that one, or choose another folder.") from error
        except OSError as error:
            raise InputError(f"{key} cannot be written: {error}. Choose another folder.") from error
        with lock:
            if not marker.exists():
                atomic.write_text(marker, atomic.to_json({"format": FORMAT}))
            self.check_format()
            yield

    def check_format(self) -> None:
        marker = self.path / "run.json"
        try:
            later = json.loads(marker.read_bytes())["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f'{marker} is damaged. Restore it, or write {{"format": {FORMAT}}} in it.') from error
        if later:
            raise InputError(f"{self.path} was made by a later orarl. Upgrade to open it.")

    def write_config(self, config: Config) -> None:
        atomic.write_text(self.path / "config.yaml", OmegaConf.to_yaml(dataclasses.asdict(config)))

    def history(self) -> list[dict[str, Any]]:
        """The logged steps. A last line that a kill cut short is not one."""
        lines = self.metrics_file.read_bytes().split(b"\n")[:-1] if self.metrics_file.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise InputError(f"{self.metrics_file} has a line that is not JSON ({error}). Remove it.") from error

    def samples(self, split: str, step: int) -> Path:
        return self.path / "samples" / f"{split}_step_{step:06d}.jsonl"

    def rewind(self, step: int) -> None:
        """Forget the work after `step`, which will be done again, and its own line, which its checkpoint holds."""
        atomic.write_lines(self.metrics_file, [row for row in self.history() if row["step"] < step])
        for path in (*self.path.glob("samples/*"), *self.path.glob("rich_completions/*")):
            if (match := re.search(r"step_(\d+)\.", path.name)) and int(match[1]) > step:
                path.unlink()

    def log(self, metrics: dict[str, Any]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(atomic.to_json({"step": metrics["step"], **dict(sorted(metrics.items()))}) + "\n")
            file.flush()
            os.fsync(file.fileno())
