"""A point of a run: one of its checkpoints, named as RUN:STEP, RUN:last, RUN:best or by the checkpoint's own folder."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from orarl.errors import InputError
from orarl.trainer.run import migrations
from orarl.trainer.run.folder import RunFolder


class CheckpointRef(NamedTuple):
    """A checkpoint that is there."""

    run: RunFolder
    step: int

    def __str__(self) -> str:
        return f"{self.run.path}:{self.step}"

    @property
    def folder(self) -> Path:
        return self.run.checkpoints.path(self.step)

    def state(self) -> dict[str, Any]:
        """Once the tensors have passed their checksums."""
        if reason := self.run.checkpoints.damage(self.step):
            gone = "was pruned by its run just now" if not self.folder.exists() else f"is damaged: {reason}"
            raise InputError(f"{self.folder} {gone}. Choose another step.")
        return self.run.checkpoints.state(self.step)

    def started_from(self, folder: Path) -> bool:
        """Tell whether this checkpoint builds on the weights in that folder."""
        return migrations.started_from(self.run.checkpoints.state(self.step), folder)


def split(name: str) -> tuple[Path, str | None]:
    """The run's folder, and which of its checkpoints, if the name says."""
    path = Path(name).expanduser().absolute()
    if (step := re.fullmatch(r"step_(\d+)", path.name)) and path.parent.name == "checkpoints":
        return path.parents[1], str(int(step[1]))
    folder, _, which = str(path).rpartition(":")
    return (Path(folder), which) if folder and "/" not in which and not path.exists() else (path, None)


def find(folder: Path, which: str, key: str) -> CheckpointRef:
    """`key` is how the user named it, for messages."""
    if not (folder / "run.json").is_file():
        raise InputError(f"{key}: {folder} is not a run folder. Name a run's trainer.output_dir.")
    run = RunFolder(folder)
    run.check_format()
    if not (steps := run.checkpoints.steps()):
        raise InputError(f"{key}: {folder} has no checkpoint yet. Wait for one, or stop the run, which saves.")
    named = {"last": steps[-1]} | ({"best": best[0]} if (best := run.checkpoints.best()) else {})
    if (step := int(which) if which.isdecimal() else named.get(which)) not in steps:
        raise InputError(f"{key}: {folder} has no such checkpoint. Use one of {', '.join(map(str, [*steps, *named]))}.")
    return CheckpointRef(run, int(step or 0))


def start_of(name: str) -> CheckpointRef:
    """What `trainer.start_from` names. A run alone stands for its last checkpoint."""
    folder, which = split(name)
    return find(folder, which or "last", f"trainer.start_from={name}")
