"""What a command starts from: an empty folder, the run that the folder holds, or a checkpoint of another run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orarl.config.schema import Config
from orarl.trainer.dataset.training_set import TrainingSet
from orarl.trainer.run import checkpoint_ref
from orarl.trainer.run.branch import Branch
from orarl.trainer.run.changes import Change, ChangeKind
from orarl.trainer.run.export import DESCRIPTION
from orarl.trainer.run.fingerprint import RunContents
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.layout import CheckpointState, Length, PinnedDefault, RunFingerprint, RunMetadata
from orarl.trainer.run.migrations.settings import pinned_defaults, stored_length, stored_sft_setting
from orarl.trainer.run.protocol import Protocol
from orarl.trainer.run.resume import state_to_resume

if TYPE_CHECKING:
    from orarl.trainer.phase import Phase

# Where these are unset, a run keeps what was chosen at its start.
PINNED_KEYS = (
    "actor.lr",
    "actor.warmup_steps",
    "trainer.sft_lr",
    "rollout.max_new_tokens",
    "data.prompts_per_step",
    "data.date",
    "data.fields",
)
MAX_WAIVED_RECORDED = 10


class RunStart:
    """The run folder as a command finds it. Only `take_up` writes to it."""

    def __init__(self, requested: Config) -> None:
        self.requested = requested
        self.run = RunFolder(Path(str(requested.trainer.output_dir)))
        self.parent: checkpoint_ref.CheckpointRef | None = None  # set only while a branch has yet to start from it
        if requested.trainer.start_from and not self.run.checkpoints.steps():
            self.parent = checkpoint_ref.start_of(requested.trainer.start_from)
        self.origin = self.parent.run if self.parent else self.run  # the run that has the checkpoint, if any does
        self.model_folder = self.origin.base_copy(requested.model.path)  # in place of `model.path`
        self.began_earlier = self.run.began_earlier()

    def choose_length(self, training: TrainingSet, length: Length) -> Length:
        """Return the length that was stored at the run's start, or else this one, which a new run would have.

        A branch has an epoch of its own records. Once its parent is past the supervised steps, it does not return
        to them.
        """
        if not self.origin.checkpoints.steps() and not self.began_earlier:
            return length
        if stored_sft_setting(self.origin) != self.requested.trainer.sft_steps:
            return length

        dropped = sum(len(rows) for rows in training.dropped.values())
        stored = stored_length(self.origin, length.records + dropped)
        if self.parent is None:
            return stored
        if self.parent.step >= stored.supervised_steps:
            return length._replace(supervised_steps=stored.supervised_steps)
        return length

    def began_in_float32(self) -> bool:
        """Tell whether the folder holds a run that computes in float32. With `model.dtype=auto`, it goes on so."""
        protocol = Protocol.read(self.run.path / DESCRIPTION) if self.run.checkpoints.steps() else None
        return protocol is not None and protocol.compute_dtype == "float32"

    def plan_branch(self, contents: RunContents, fingerprint: RunFingerprint, phases: Sequence[Phase]) -> Branch | None:
        """Check that the parent's checkpoint fits this run, and return the branch. Without a parent, return None."""
        if self.parent is None:
            return None
        return Branch(self.parent, contents, fingerprint, phases)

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
    ) -> CheckpointState | None:
        """Return the state to go on from, if there is one, and store in `run.json` what was chosen at the start.

        The folder must be locked. `config` has no value left to choose, and `waived` are the refusals that a new run
        would have met.
        """
        run = self.run
        new_metadata = RunMetadata(pinned_defaults=self._chosen_defaults(config), length=length)
        if branch and not run.checkpoints.steps():
            branch.start(run, config.settings(), new_metadata)

        state = state_to_resume(
            run, contents, fingerprint, steps=total_steps, given=self.requested.given, same_objects=same_objects
        )
        if state is None:
            run.write_metadata(replace(new_metadata, steps=total_steps))
            return None
        run.record_changes(state.step, _waived_refusals(waived))
        run.update_metadata(pinned_defaults=pinned_defaults(run), steps=total_steps, stopped_at=None, length=length)
        return state

    def _chosen_defaults(self, config: Config) -> dict[str, PinnedDefault]:
        asked = self.requested.settings()
        used = config.settings()
        return {key: PinnedDefault(asked[key], used[key]) for key in PINNED_KEYS if asked[key] != used[key]}


def _waived_refusals(messages: Sequence[str]) -> list[Change]:
    first_lines = list(dict.fromkeys(message.splitlines()[0] for message in messages))
    return [Change.of(ChangeKind.REFUSAL_WAIVED, refusal=line) for line in first_lines[:MAX_WAIVED_RECORDED]]
