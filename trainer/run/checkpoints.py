"""The `checkpoints/` folder: save whole checkpoints, find the newest sound one and the best one, and prune."""

import itertools
import json
import logging
import re
import shutil
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from orarl.errors import InputError, saving
from orarl.runtime import atomic
from orarl.runtime.digests import READ_BLOCK_BYTES
from orarl.trainer.run.best import Best
from orarl.trainer.run.changes import SCORING_PARTS
from orarl.trainer.run.layout import FORMAT, MALFORMED, CheckpointState, RunFingerprint
from orarl.trainer.run.migrations.files import upgrade_state

logger = logging.getLogger(__name__)
STATE = "state.json"
CONTROLLERS = "controller_state.json"
TENSORS = "tensors"


class Checkpoints:
    """A run's saved steps. Each is written under a temporary name and then renamed, so it is whole or absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        """Return the folder of a step's checkpoint."""
        return self.folder / f"step_{step:06d}"

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in order."""
        steps = (step_of_folder(path) for path in self.folder.glob("step_*"))
        return sorted(step for step in steps if step is not None)

    # Writing

    def save(self, state: CheckpointState, controllers: dict[str, Any], write_tensors: Callable[[Path], Any]) -> None:
        """Save a step. If it is saved already, the weights are the same, and only the state is replaced."""
        path = self.path(state.step)
        with saving(path):
            if path.exists():
                stored = self.state(state.step)
                if not stored.hooks_ran:  # otherwise the controllers are up to date, or the user has edited them
                    _write_controllers(path, controllers)
                write_state(path, replace(state, checksums=stored.checksums))
                return
            with atomic.new_folder(path) as partial:
                partial.mkdir(parents=True)
                write_tensors(partial / TENSORS)
                _write_controllers(partial, controllers)
                write_state(partial, replace(state, checksums=checksums(partial / TENSORS)))

    def replace_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """Replace the metrics of a step that is saved, as after a later validation of it."""
        with saving(self.path(step)):
            write_state(self.path(step), replace(self.state(step), metrics=metrics))

    def rewrite_states(self, rewrite: Callable[[CheckpointState], CheckpointState]) -> None:
        """Pass every state through a function, the newest last. One that is damaged stays as it is."""
        for step in self.steps():
            with suppress(FileNotFoundError, *MALFORMED):
                write_state(self.path(step), rewrite(self.state(step)))

    def prune(self, keep_last: int, keep_best: bool, export: str) -> None:
        """Delete all but the last checkpoints, the best ones, and the one that `trainer.export` names.

        A checkpoint into which the user has put files is theirs to delete.
        """
        bests = self._best_by_scoring().values() if keep_best else []
        kept_steps = {step for best in bests for step in (best.step, best.latest_tie)}
        if export.isdecimal():
            kept_steps.add(int(export))
        for step in self.steps()[:-keep_last]:
            names = {path.name.removesuffix(atomic.PARTIAL) for path in self.path(step).iterdir()}
            has_users_files = bool(names - {STATE, CONTROLLERS, TENSORS})
            if step not in kept_steps and not has_users_files:
                atomic.remove_folder(self.path(step))

    # Reading

    def state(self, step: int) -> CheckpointState:
        """Return a step's state. The tensors are not checked."""
        saved = json.loads((self.path(step) / STATE).read_bytes())
        if saved["format"] > FORMAT:
            raise InputError(f"{self.path(step)} has format {saved['format']}, from a later orarl. Upgrade to open it.")
        return CheckpointState.from_json(upgrade_state(saved))

    def controllers(self, step: int) -> dict[str, Any] | None:
        """Return the controllers' values, or None if their file is gone. A corrupt file raises `ValueError`."""
        path = self.path(step) / CONTROLLERS
        return dict(json.loads(path.read_bytes())) if path.exists() else None

    def damage(self, step: int) -> str | None:
        """Say what is wrong with a checkpoint, or return None if its tensors match their checksums."""
        try:
            expected = self.state(step).checksums
            found = checksums(self.path(step) / TENSORS)
        except InputError:
            raise
        except (OSError, *MALFORMED) as error:
            return f"it cannot be read: {error!r}"
        for name, checksum in expected.items():
            if found.get(name) != checksum:
                return f"{name} is missing or changed"
        return None

    def newest_sound(self) -> CheckpointState | None:
        """Return the state to resume from, if there is one. Damaged later checkpoints are renamed, never deleted."""
        for partial in self.folder.glob(f"step_*{atomic.PARTIAL}"):
            shutil.rmtree(partial)
        reports: dict[int, str] = {}
        for step in reversed(self.steps()):
            if damage := self.damage(step):
                reports[step] = f"{self.path(step)} is damaged: {damage}."
                continue
            for damaged_step, report in reports.items():
                new_name = self._set_aside(damaged_step)
                logger.warning("%s It is now %s, and the run goes on from step %d.", report, new_name, step)
            return self.state(step)
        if reports:
            raise InputError(" ".join(reports.values()) + " Restore a copy, or choose another trainer.output_dir.")
        return None

    def _set_aside(self, step: int) -> str:
        names = (f"damaged_{step:06d}_{count}" for count in itertools.count(1))
        name = next(name for name in names if not (self.folder / name).exists())
        self.path(step).rename(self.folder / name)
        return name

    # Choosing

    def best(self, fingerprint: RunFingerprint | None = None) -> Best | None:
        """Return the best checkpoint of those that were scored as `fingerprint` says, or else as the newest was."""
        bests = self._best_by_scoring()
        if fingerprint is not None:
            return bests.get(_scoring(fingerprint))
        return next(reversed(bests.values()), None)

    def _best_by_scoring(self) -> dict[tuple[str | None, ...], Best]:
        """Return the best checkpoint under each reward and validation set that the run has had, the newest last."""
        bests: dict[tuple[str | None, ...], Best] = {}
        for step in self.steps():
            try:
                state = self.state(step)
                score = float(state.metrics["val/score"])
            except (OSError, *MALFORMED):
                continue  # it was not validated, or is damaged
            scoring = _scoring(state.fingerprint)
            best = bests.pop(scoring, None)
            if best is None or score >= best.score:
                best = Best(step, score, latest_tie=step)
            elif best.is_tied_by(state.metrics):
                best = best._replace(latest_tie=step)
            bests[scoring] = best
        return bests

    def choose(self, which: str) -> int:
        """Return the step that a value of `trainer.export` means: `auto`, `last`, `best` or a number."""
        steps = self.steps()
        step: int | None
        if which == "auto":
            last_score = self.state(steps[-1]).metrics.get("val/score")
            best = self.best()
            step = best.latest_tie if best and last_score is not None else steps[-1]
        elif which == "last":
            step = steps[-1]
        elif which == "best":
            best = self.best()
            step = best.step if best else None
        else:
            step = int(which)
        # The last one has just been written, or was checked when the run resumed.
        if step is None or step not in steps or (step != steps[-1] and self.damage(step)):
            raise InputError(f"trainer.export={which}: there is no such sound checkpoint. The run has steps {steps}.")
        return step


def step_of_folder(path: Path) -> int | None:
    """Return the step in the name of a checkpoint's folder, or None if it is no such name."""
    match = re.fullmatch(r"step_(\d+)", path.name)
    return int(match[1]) if match else None


def write_state(folder: Path, state: CheckpointState) -> None:
    """Write `state.json`. It is not redacted, as a resumed run needs every value as it was."""
    atomic.write_text(folder / STATE, atomic.to_json(state.to_json(), as_written=True))


def checksums(folder: Path) -> dict[str, int]:
    """Return the CRC-32 of each file in a folder, by its name."""
    files = sorted(folder.iterdir())
    with ThreadPoolExecutor() as threads:
        return {path.name: crc for path, crc in zip(files, threads.map(_crc32, files), strict=True)}


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(READ_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


def _write_controllers(folder: Path, controllers: dict[str, Any]) -> None:
    atomic.write_text(folder / CONTROLLERS, atomic.to_json(controllers, indent=1))


def _scoring(fingerprint: RunFingerprint) -> tuple[str | None, ...]:
    """Return what must be equal for two validation scores to be comparable."""
    return tuple(fingerprint.may_change.get(part) for part in SCORING_PARTS)
