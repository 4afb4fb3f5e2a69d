"""The `checkpoints/` folder: publish whole checkpoints, find the newest sound one, and prune."""

import json
import logging
import re
import shutil
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from orarl.errors import InputError, saving
from orarl.runtime import atomic

logger = logging.getLogger(__name__)
FORMAT = 3
STATE, CONTROLLERS, TENSORS = "state.json", "controller_state.json", "tensors"
# Two of the things that a state says it was trained with. Scores compare only where both are the same.
VALIDATION, REWARD = "the validation rows or limits", "the reward's code"


class Checkpoints:
    """A run's saved steps. One is either whole or absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step:06d}"

    def steps(self) -> list[int]:
        found = (re.fullmatch(r"step_(\d+)", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(match[1]) for match in found if match)

    def save(self, state: dict[str, Any], controllers: dict[str, Any], write_tensors: Callable[[Path], Any]) -> None:
        path = self.path(state["step"])
        with saving(path):
            if path.exists():  # the same weights; only what followed the update is new
                if not self.state(state["step"]).get("settled", True):
                    atomic.write_text(path / CONTROLLERS, atomic.to_json(controllers, indent=1))
                return self.write_state(path, state, self.state(state["step"])["checksums"])
            with atomic.new_folder(path) as partial:
                partial.mkdir(parents=True)
                write_tensors(partial / TENSORS)
                atomic.write_text(partial / CONTROLLERS, atomic.to_json(controllers, indent=1))
                self.write_state(partial, state, _checksums(partial / TENSORS))

    def write_state(self, folder: Path, state: dict[str, Any], checksums: dict[str, int]) -> None:
        atomic.write_text(
            folder / STATE, atomic.to_json({**state, "format": FORMAT, "checksums": checksums}, as_written=True)
        )

    def rewrite_states(self, upgrade: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Bring every state up to today's format, the newest last. One that is damaged stays as it is."""
        for step in self.steps():
            with suppress(ValueError, KeyError, TypeError, FileNotFoundError):
                state = self.state(step)
                self.write_state(self.path(step), upgrade(state), state["checksums"])

    def state(self, step: int) -> dict[str, Any]:
        state = json.loads((self.path(step) / STATE).read_bytes())
        if state["format"] > FORMAT:
            raise InputError(f"{self.path(step)} has format {state['format']}, from a later orarl. Upgrade to open it.")
        return state

    def controllers(self, step: int) -> dict[str, Any] | None:
        """None if the file is gone: then the config's values apply. A corrupt one raises `ValueError`."""
        path = self.path(step) / CONTROLLERS
        return dict(json.loads(path.read_bytes())) if path.exists() else None

    def damage(self, step: int) -> str | None:
        try:
            expected, found = self.state(step)["checksums"], _checksums(self.path(step) / TENSORS)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            return f"it cannot be read: {error!r}"
        return next((f"{name} is missing or changed" for name in expected if found.get(name) != expected[name]), None)

    def newest_sound(self) -> dict[str, Any] | None:
        """The state to resume from. Damaged checkpoints after it are set aside, never deleted."""
        for partial in self.folder.glob(f"step_*{atomic.PARTIAL}"):
            shutil.rmtree(partial)
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            if reason := self.damage(step):
                damaged[step] = f"{self.path(step)} is damaged: {reason}."
                continue
            for later, report in damaged.items():
                names = (self.folder / f"damaged_{later:06d}_{n}" for n in range(1, 1000))
                aside = self.path(later).rename(next(name for name in names if not name.exists()))
                logger.warning("%s It is now %s, and the run goes on from step %d.", report, aside.name, step)
            return self.state(step)
        if damaged:
            raise InputError(" ".join(damaged.values()) + " Restore a copy, or choose another trainer.output_dir.")
        return None

    def best(self, watched: Mapping[str, str] | None = None) -> tuple[int, float] | None:
        """The step and score of the best checkpoint that was validated as `watched` says, or as the newest was."""
        bests = self._bests()
        return bests.get(_yardstick(watched)) if watched else next(reversed(bests.values()), None)

    def _bests(self) -> dict[tuple, tuple[int, float]]:
        """For each reward and validation set that the run has had, in order, its best; the earliest of equals."""
        bests: dict[tuple, tuple[int, float]] = {}
        for step in self.steps():
            try:
                state = self.state(step)
                key, score = _yardstick(state.get("watched", {})), float(state["metrics"]["val/score"])
            except (OSError, ValueError, KeyError, TypeError):
                continue  # not validated, or damaged
            bests[key] = max(bests.pop(key, (step, score)), (step, score), key=lambda pair: pair[1])
        return bests

    def choose(self, which: str) -> int:
        """The step that `trainer.export` means."""
        steps, best = self.steps(), self.best()
        step = {"last": steps[-1], "best": best and best[0]}[which] if not which.isdigit() else int(which)
        if step not in steps or (step != steps[-1] and self.damage(step)):
            raise InputError(f"trainer.export={which}: there is no such sound checkpoint. The run has steps {steps}.")
        return step

    def prune(self, keep_last: int, keep_best: bool, export: str) -> None:
        """A checkpoint into which the user has put files is theirs to delete."""
        kept = {step for step, _ in self._bests().values()} if keep_best else set()
        for step in self.steps()[:-keep_last]:
            ours = {path.name.removesuffix(atomic.PARTIAL) for path in self.path(step).iterdir()} <= {
                STATE,
                CONTROLLERS,
                TENSORS,
            }
            if ours and step not in kept and str(step) != export.lstrip("0"):
                atomic.remove_folder(self.path(step))


def with_new_draws(state: dict[str, Any], method: bool = True) -> dict[str, Any]:
    """Return a state without its place in the records: that of the supervised steps, and with `method` all."""
    anew: dict[str, Any] = {"draws": None, "sampled_ahead": {}}
    earlier = [phase | anew for phase in state.get("earlier_phases", ())]
    return state | {"earlier_phases": earlier} | (anew if method else {})


def _yardstick(watched: Mapping[str, str]) -> tuple:
    return watched.get(VALIDATION), watched.get(REWARD)


def _checksums(folder: Path) -> dict[str, int]:
    def crc(path: Path) -> int:
        value = 0
        with path.open("rb") as file:
            while block := file.read(2**24):
                value = zlib.crc32(block, value)
        return value

    files = sorted(folder.iterdir())
    with ThreadPoolExecutor() as threads:
        return dict(zip((path.name for path in files), threads.map(crc, files), strict=True))
