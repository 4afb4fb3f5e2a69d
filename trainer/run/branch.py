"""Start a run from another's checkpoint. The new folder gets that as its first one, and is then simply resumed."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from orarl.errors import InputError, saving
from orarl.runtime import atomic
from orarl.trainer.run.changes import SCORING_PARTS, Change, ChangeKind, Part
from orarl.trainer.run.checkpoint_ref import CheckpointRef
from orarl.trainer.run.checkpoints import CONTROLLERS, TENSORS, write_state
from orarl.trainer.run.export import link
from orarl.trainer.run.fingerprint import WEIGHT_KEYS, RunContents, differences, is_setting
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.layout import (
    MODEL_FOLDER,
    SAMPLES_FOLDER,
    CheckpointState,
    Parent,
    PhaseState,
    RunFingerprint,
    RunMetadata,
)
from orarl.trainer.run.migrations.fingerprints import upgraded_state
from orarl.trainer.run.migrations.settings import stored_length
from orarl.trainer.run.state import capture_phases

if TYPE_CHECKING:
    from orarl.trainer.phase import Phase

# With any of these changed, the parent's position in its order of draws means nothing to the branch.
DRAW_KEYS = (
    Part.TRAINING_TOKENS,
    Part.POOL,
    Part.ORACLES,
    Part.SOURCE_SETTINGS,
    "sampler.",
    "trainer.seed",
    "trainer.sft_steps",
    "data.shuffle",
    "data.draw_together",
    "data.file_weights",
    "data.group_by_task",
    "data.prompts_per_step",
)
# With any of these changed, the parent's validation scores cannot be compared with the branch's.
SCORE_KEYS = (
    *SCORING_PARTS,
    Part.REWARD_OBJECT,
    "reward.function",
    "reward.weights",
    "reward.kwargs",
    "reward.judge.",
    "validation.reward",
)


class Branch:
    """A branch that has yet to start. Making one checks that the checkpoint fits. The parent's folder is only read."""

    def __init__(
        self, parent: CheckpointRef, contents: RunContents, fingerprint: RunFingerprint, phases: Sequence[Phase]
    ) -> None:
        self.parent = parent
        self.fingerprint = fingerprint
        self.phases = phases
        self.records = len(contents.training.examples)
        self.parent_state, self.upgrades = upgraded_state(parent.run, parent.state(), contents, fingerprint)
        self.changes = differences(self.parent_state.fingerprint.entries, fingerprint.entries)
        self.rescored = self._changes_any(SCORE_KEYS)

        for change in self.changes:
            if change.subject in WEIGHT_KEYS:
                raise InputError(
                    f"trainer.start_from={parent} builds on its run's model, but {change.text}. Undo that. For other "
                    "adapters or frozen parts, export the step with orarl export, and name the result as model.path."
                )
        total_steps = phases[-1].last_step
        if parent.step >= total_steps:
            raise InputError(
                f"trainer.start_from={parent} leaves none of the run's {total_steps} steps to take. They count from "
                f"the parent's start, so set trainer.steps above {parent.step}."
            )

    def _changes_any(self, keys: Iterable[str]) -> bool:
        """Tell whether the branch changes one of these. Each is a `Part`, or a prefix of the keys of settings."""
        subjects = [str(change.subject) for change in self.changes]
        for key in keys:
            if key in subjects:
                return True
            if not isinstance(key, Part) and any(is_setting(name) and name.startswith(key) for name in subjects):
                return True
        return False

    def start(self, run: RunFolder, settings: dict[str, Any], metadata: RunMetadata) -> None:
        """Fill the branch's folder. `metadata` is what a new run would have, and the parent is added to it.

        The checkpoint is written last, so a start that is cut short is made again.
        """
        holds_a_run = run.history() or (run.path / MODEL_FOLDER).exists()
        if holds_a_run and run.metadata.parent is None:
            raise InputError(f"trainer.output_dir={run.path} holds another run. Choose a new folder for the branch.")
        parent = Parent(
            run=str(self.parent.run.path),
            step=self.parent.step,
            changes=[change.text for change in self.changes],
            rescored=self.rescored,
        )
        with saving(run.path):
            run.write_config(settings)
            run.write_metadata(replace(metadata, parent=parent, reference_moved=self._has_reference_moved()))
            self._copy_history(run)
            self._copy_changes(run)
            self._copy_samples(run)
            self._copy_checkpoint(run)

    def _has_reference_moved(self) -> bool:
        """Tell whether the parent's KL reference has left the starting model: by its EMA, or by supervised steps."""
        parent_run = self.parent.run
        has_ema = self.parent_state.fingerprint.must_match.get("reference.ema") == "true"
        has_supervised_steps = stored_length(parent_run, self.records).supervised_steps > 0
        return has_ema or has_supervised_steps or parent_run.metadata.reference_moved

    def _valid_metrics(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Return the parent's metrics of a step, without its validation if the branch scores in another way."""
        if not self.rescored:
            return metrics
        return {key: value for key, value in metrics.items() if not key.startswith("val/")}

    def _copy_history(self, run: RunFolder) -> None:
        """Copy the lines before the checkpoint's step. Its own line is logged from its state, on resuming."""
        rows = [self._valid_metrics(row) for row in self.parent.run.history() if row["step"] < self.parent.step]
        atomic.write_lines(run.metrics_file, [row for row in rows if row.keys() != {"step"}])

    def _copy_changes(self, run: RunFolder) -> None:
        parent_run, step = self.parent
        run.write_changes(change for change in parent_run.changes() if change.step < step)
        changes = [Change.of(ChangeKind.BRANCHED, parent=parent_run.path), *self.upgrades]
        for change in self.changes:
            changes.append(Change.of(ChangeKind.CHANGED_IN_BRANCH, change.subject, change=change.text))
        run.record_changes(step, changes)

    def _copy_samples(self, run: RunFolder) -> None:
        splits = ["train"] if self.rescored else ["train", "val"]
        with atomic.new_folder(run.path / SAMPLES_FOLDER) as folder:
            folder.mkdir()
            for split in splits:
                for step in range(self.parent.step + 1):
                    path = self.parent.run.samples(split, step)
                    if path.exists():
                        link(path, folder / path.name)

    def _copy_checkpoint(self, run: RunFolder) -> None:
        source = self.parent.folder
        controllers = [stage for stage in self.phases[-1].stages if stage.is_controller]
        resets_controllers = any(self._changes_any(stage.reset_by) for stage in controllers)
        with atomic.new_folder(run.checkpoints.folder) as checkpoints:
            target = checkpoints / source.name
            shutil.copytree(source / TENSORS, target / TENSORS, copy_function=link)
            if (source / CONTROLLERS).exists() and not resets_controllers:
                shutil.copyfile(source / CONTROLLERS, target / CONTROLLERS)
            write_state(target, self._first_state())

    def _first_state(self) -> CheckpointState:
        """Return the parent's state, without all that the branch's changes make invalid."""
        state = self.parent_state
        phases = self._phases_with_new_draws() if self._changes_any(DRAW_KEYS) else list(state.phases)

        reset_stages = {stage.name for stage in self.phases[-1].stages if self._changes_any(stage.reset_by)}
        stages = {name: saved for name, saved in state.phases[-1].stages.items() if name not in reset_stages}
        phases[-1] = replace(phases[-1], stages=stages)
        if self.changes:  # these responses were sampled with the parent's settings
            phases[-1] = replace(phases[-1], sampled_ahead={})

        return replace(
            state,
            fingerprint=self.fingerprint,
            metrics=self._valid_metrics(state.metrics),
            hooks_ran=state.hooks_ran or bool(self.changes),  # other stages could not make sense of those metrics
            phases=phases,
        )

    def _phases_with_new_draws(self) -> list[PhaseState]:
        """Start a new order of draws. Within a phase, it begins with the records that the parent drew least."""
        phase = next(phase for phase in self.phases if self.parent.step <= phase.last_step)
        if self.parent.step != phase.last_step:
            counts = (saved.times_drawn for saved in reversed(self.parent_state.phases) if saved.times_drawn)
            phase.loader.continue_from(next(counts, {}))
        return capture_phases(self.phases)
