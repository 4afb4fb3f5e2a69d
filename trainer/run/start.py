"""What a command starts from: an empty folder, the run that the folder holds, or a checkpoint of another run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orarl.config.schema import Config
from orarl.trainer.dataset.training_set import TrainingSet
from orarl.trainer.phase import Phase
from orarl.trainer.run import checkpoint_ref, export, migrations
from orarl.trainer.run.branch import Branch
from orarl.trainer.run.fingerprint import RunContents, RunFingerprint
from orarl.trainer.run.folder import Length, RunFolder
from orarl.trainer.run.pinned_defaults import kept_by
from orarl.trainer.run.resume import state_to_resume

# Where these are unset, a run keeps what was chosen at its start.
PINNED_KEYS = "actor.lr", "trainer.sft_lr", "rollout.max_new_tokens", "data.date", "data.fields"
MAX_WAIVED_RECORDED = 10


class RunStart:
    """The run folder as a command finds it. Only `take_up` writes to it."""

    def __init__(self, requested: Config) -> None:
        self.requested = requested
        self.run = RunFolder(Path(str(requested.trainer.output_dir)))
        self.parent: checkpoint_ref.CheckpointRef | None = None  # where a branch has yet to start from it
        if requested.trainer.start_from and not self.run.checkpoints.steps():
            self.parent = checkpoint_ref.start_of(requested.trainer.start_from)
        self.origin = self.parent.run if self.parent else self.run
        self.model_folder = export.own_base(self.origin, requested.model.path)  # in place of `model.path`
        self.began_earlier = migrations.began_earlier(self.run)

    def choose_length(self, training: TrainingSet, sft_steps: int) -> Length:
        """Return the length that was stored at the run's start, or else the one that these values give.

        A branch does not return to supervised steps.
        """
        records = len(training.examples)
        if not self.origin.checkpoints.steps():
            return Length(sft_steps, records)
        stored_setting = self.origin.settings(["trainer.sft_steps"]).get("trainer.sft_steps", 0)
        if stored_setting != self.requested.trainer.sft_steps:
            return Length(sft_steps, records)
        dropped = sum(map(len, training.dropped.values()))
        stored = migrations.stored_length(self.origin, records + dropped)
        if not self.parent:
            return stored
        if self.parent.step >= stored.supervised_steps:
            return Length(stored.supervised_steps, records)
        return Length(sft_steps, records)

    def plan_branch(self, contents: RunContents, fingerprint: RunFingerprint, phases: Sequence[Phase]) -> Branch | None:
        """Check that the parent's checkpoint fits this run, if there is a parent."""
        if not self.parent:
            return None
        return Branch(self.parent, kept_by(self.parent.run), contents, fingerprint, phases)

    def take_up(
        self,
        *,
        config: Config,
        total_steps: int,
        length: Length,
        waived: Sequence[str],
        contents: RunContents,
        fingerprint: RunFingerprint,
        branch: Branch | None,
        same_objects: bool,
    ) -> dict[str, Any] | None:
        """Return the state to go on from, if there is one, and store in `run.json` what was chosen at the start."""
        run = self.run
        requested = self.requested.settings()
        settings = config.settings()
        chosen = {key: [requested[key], settings[key]] for key in PINNED_KEYS if requested[key] != settings[key]}
        if branch and not run.checkpoints.steps():
            branch.start(run, settings, chosen, length)
        kept = kept_by(run)
        state = state_to_resume(
            run,
            contents,
            fingerprint,
            kept=kept,
            steps=total_steps,
            given=self.requested.given,
            same_objects=same_objects,
        )
        marker: dict[str, Any] = {"kept": chosen}
        if state:
            first_lines = list(dict.fromkeys(text.splitlines()[0] for text in waived))[:MAX_WAIVED_RECORDED]
            run.record_changes(state["step"], [f"a new run would be refused: {text}" for text in first_lines])
            marker = run.marker() | {"kept": kept}
        run.write_marker(marker | {"steps": total_steps, "length": length._asdict()})
        return state
