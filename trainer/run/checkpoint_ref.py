"""Find the checkpoint that a user names as RUN:STEP, RUN:last or RUN:best, or by the checkpoint's folder."""

from pathlib import Path
from typing import NamedTuple

from orarl.errors import InputError
from orarl.trainer.run.checkpoints import step_of_folder
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.layout import CHECKPOINTS_FOLDER, CheckpointState


class CheckpointRef(NamedTuple):
    """A checkpoint that exists."""

    run: RunFolder
    step: int

    def __str__(self) -> str:
        return f"{self.run.path}:{self.step}"

    @property
    def folder(self) -> Path:
        """The checkpoint's folder."""
        return self.run.checkpoints.path(self.step)

    def state(self) -> CheckpointState:
        """Check the tensors against their checksums, and return the checkpoint's state."""
        damage = self.run.checkpoints.damage(self.step)
        if damage and not self.folder.exists():
            raise InputError(f"{self.folder} was pruned by its run just now. Choose another step.")
        if damage:
            raise InputError(f"{self.folder} is damaged: {damage}. Choose another step.")
        return self.run.checkpoints.state(self.step)

    def started_from(self, folder: Path) -> bool:
        """Tell whether this checkpoint builds on the weights in that folder."""
        from orarl.trainer.run.migrations.fingerprints import started_from  # resolving a config must stay light

        return started_from(self.run.checkpoints.state(self.step), folder)


def split(name: str) -> tuple[Path, str | None]:
    """Split a name into the run's folder and `last`, `best` or a step. A name of a run alone gives None for that."""
    path = Path(name).expanduser().absolute()
    step = step_of_folder(path)
    if step is not None and path.parent.name == CHECKPOINTS_FOLDER:
        return path.parents[1], str(step)
    folder, _, which = str(path).rpartition(":")
    if folder and "/" not in which and not path.exists():  # a folder's name may have a colon too
        return Path(folder), which
    return path, None


def find(folder: Path, which: str, key: str) -> CheckpointRef:
    """Return the run's checkpoint `last`, `best` or of a step. `key` is how the user named it, for messages."""
    run = RunFolder(folder)
    if not run.exists():
        raise InputError(f"{key}: {folder} is not a run folder. Name a run's trainer.output_dir.")
    run.check_format()
    steps = run.checkpoints.steps()
    if not steps:
        raise InputError(f"{key}: {folder} has no checkpoint yet. Wait for one, or stop the run, which saves.")

    named_steps = {"last": steps[-1]}
    if best := run.checkpoints.best():
        named_steps["best"] = best.step
    step = int(which) if which.isdecimal() else named_steps.get(which)
    if step is None or step not in steps:
        choices = ", ".join(str(choice) for choice in [*steps, *named_steps])
        raise InputError(f"{key}: {folder} has no such checkpoint. Use one of {choices}.")
    return CheckpointRef(run, step)


def start_of(name: str) -> CheckpointRef:
    """Return the checkpoint that `trainer.start_from` names. A run alone stands for its last checkpoint."""
    folder, which = split(name)
    return find(folder, which or "last", f"trainer.start_from={name}")
