"""Start a run from another's checkpoint. The new folder gets that as its own first one, and is then simply resumed."""

import shutil
from collections.abc import Sequence
from typing import Any

from orarl.errors import InputError, saving
from orarl.runtime import atomic
from orarl.trainer.phase import Phase, phase_at
from orarl.trainer.run import migrations
from orarl.trainer.run.checkpoint_ref import CheckpointRef
from orarl.trainer.run.checkpoints import CONTROLLERS, REWARD, TENSORS, VALIDATION
from orarl.trainer.run.export import link
from orarl.trainer.run.fingerprint import (
    DATA,
    OBJECT,
    ORACLES,
    POOL,
    SOURCES,
    WEIGHTS,
    RunContents,
    RunFingerprint,
    changed_keys,
    differences,
)
from orarl.trainer.run.folder import Length, RunFolder

# With any of these changed, the parent's place in its order of draws means nothing here.
DRAWS = (
    *(DATA, POOL, ORACLES, SOURCES, "sampler.", "trainer.seed", "trainer.sft_steps"),
    *("data.shuffle", "data.draw_together", "data.file_weights", "data.group_by_task", "data.prompts_per_step"),
)


class Branch:
    """Making one checks that the checkpoint fits the new run. The parent's folder is only read."""

    def __init__(
        self,
        parent: CheckpointRef,
        kept: migrations.Kept,
        contents: RunContents,
        identity: RunFingerprint,
        phases: Sequence[Phase],
    ) -> None:
        """`kept` are the settings that the parent keeps."""
        self.parent, self.identity, self.phases = parent, identity, phases
        self.saved, self.upgrades = migrations.upgraded_state(parent.run, parent.state(), contents, identity, kept)
        self.before = before = self.saved["identity"] | self.saved["watched"]
        now = identity.fixed | identity.watched
        self.changed, self.changes = changed_keys(before, now), differences(before, now)
        if other := differences(before, {key: now[key] for key in WEIGHTS}):
            raise InputError(
                f"trainer.start_from={parent} builds on its run's model, but {other[0]}. Undo that. For other adapters "
                "or frozen parts, export the step with orarl.export, and name the result as model.path."
            )
        if parent.step >= (steps := phases[-1].last_step):
            raise InputError(
                f"trainer.start_from={parent} leaves none of the run's {steps} steps to take. They count from the "
                f"parent's start, so set trainer.steps above {parent.step}."
            )
        self.rescored = self._changes(
            VALIDATION, REWARD, OBJECT + REWARD, "reward.function", "reward.weights", "reward.kwargs"
        )

    def _changes(self, *keys: str) -> bool:
        return any(key.startswith(keys) for key in self.changed)

    def start(self, run: RunFolder, settings: dict[str, Any], kept: migrations.Kept, length: Length) -> None:
        """The checkpoint comes last, so that a start that is cut short is made again."""
        parent, step = self.parent
        if "parent" not in run.marker() and (run.history() or (run.path / "model").exists()):
            raise InputError(f"trainer.output_dir={run.path} holds another run. Choose a new folder for the branch.")
        supervised = migrations.stored_length(parent, length.records).supervised_steps
        moved = self.before.get("reference.ema") == "true" or supervised > 0
        origin = {"run": str(parent.path), "step": step, "changes": self.changes, "rescored": self.rescored}
        with saving(run.path):
            run.write_config(settings)
            run.write_marker(
                {
                    "kept": kept,
                    "length": length._asdict(),
                    "parent": origin,
                    "reference_moved": moved or bool(parent.marker().get("reference_moved")),
                }
            )
            atomic.write_lines(
                run.metrics_file,
                [self._own(row) for row in parent.history() if row["step"] < step and len(self._own(row)) > 1],
            )
            atomic.write_lines(
                run.path / "changes.jsonl", [entry for entry in parent.changes() if entry["step"] < step]
            )
            changes = [f"in this branch, {text}" for text in self.changes]
            run.record_changes(step, [f"this run branched from {parent.path}", *self.upgrades, *changes])
            with atomic.new_folder(run.path / "samples") as samples:
                samples.mkdir()
                for split in ("train", *["val"] * (not self.rescored)):
                    for path in filter(lambda path: path.exists(), (parent.samples(split, n) for n in range(step + 1))):
                        link(path, samples / path.name)
            with atomic.new_folder(run.checkpoints.folder) as folder:
                shutil.copytree(
                    self.parent.folder / TENSORS,
                    (own := folder / self.parent.folder.name) / TENSORS,
                    copy_function=link,
                )
                steered = [stage for stage in self.phases[-1].stages if stage.is_controller]
                if (self.parent.folder / CONTROLLERS).exists() and not any(self._changes(*s.reset_by) for s in steered):
                    shutil.copyfile(self.parent.folder / CONTROLLERS, own / CONTROLLERS)
                run.checkpoints.write_state(own, self._state(), self.saved["checksums"])

    def _own(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in metrics.items() if not (self.rescored and key.startswith("val/"))}

    def _state(self) -> dict[str, Any]:
        saved: dict[str, Any] = self.saved | self.identity.as_state()
        saved |= {"metrics": self._own(saved["metrics"]), "settled": saved["settled"] or bool(self.changed)}
        if self.changed:
            saved["sampled_ahead"] = {}
        if self._changes(*DRAWS):
            times: dict[str, int] = next(
                filter(None, (own.get("times_drawn") for own in (saved, *saved.get("earlier_phases", ())))), {}
            )
            phase = phase_at(self.phases, self.parent.step)
            if self.parent.step != phase.last_step:
                phase.loader.continue_from(times)
            saved |= {key: value for key, value in capture(self.phases).parts.items() if key != "stages"}
        anew = [stage.name for stage in self.phases[-1].stages if self._changes(*stage.reset_by)]
        return saved | {"stages": {name: own for name, own in saved["stages"].items() if name not in anew}}
