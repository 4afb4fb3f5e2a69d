"""A run folder, as users read it."""

import os
from pathlib import Path
from typing import Any

from orarl.errors import InputError
from orarl.trainer.run.folder import RunFolder

PathLike = str | os.PathLike[str]


class Run:
    """A run folder, live or finished. Each property reads what is there now."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self._folder = RunFolder(self.path)
        if not self._folder.exists():
            raise InputError(f"{path} is not a run folder. Name a run's output_dir.")

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One dict for each step. Step 0 is the validation before training."""
        self._folder.check_format()
        return self._folder.history()

    @property
    def score(self) -> float | None:
        """The `val/score` of the exported step, or else of the last validation. None if there is no such score."""
        self._folder.check_format()
        validation = self._folder.reported_validation()
        return validation.get("val/score") if validation else None

    @property
    def model(self) -> Path:
        """The folder of the export, which is written when the run ends."""
        return self.path / "model"

    def summary(self) -> str:
        """Return what the command prints at the end."""
        from orarl.trainer.logs.summary import run_summary

        return run_summary(self._folder)

    def report(self, output: PathLike | None = None, steps: int = 20, groups: int = 8) -> Path:
        """Write the report page, by default into the run folder, and return its path."""
        from orarl.reporting.page import write_report

        return write_report([self.path], Path(output or self.path / "report.html"), steps, groups)
