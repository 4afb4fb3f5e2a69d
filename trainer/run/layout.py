"""What a run folder holds: the names of its files, and the types of `run.json` and of a checkpoint's `state.json`.

    run.json                      `RunMetadata`. A folder that has it is a run folder
    config.yaml                   every setting, without secrets, as a recipe that repeats the run
    metrics.jsonl                 a line for each step
    changes.jsonl                 a `changes.Change` for each thing that differed when the run went on
    dropped_rows.jsonl            the training records that were left out, and why
    rows_without_oracle.jsonl     those that have no oracle, and why
    samples/, rich_completions/   responses of training steps and of validations
    checkpoints/step_N/
        state.json                `CheckpointState`
        controller_state.json     the values that MaxEnt's controllers steer, which a user may edit or delete
        tensors/                  the trainable weights and the optimiser, in torch's distributed format
    model/, adapter/              the export, each with its `protocol.Protocol`
    base/                         links to the export that the run started from, if it did
    setup/                        package versions, digests of the user's code, schemas, and the protocol
        constant_response.json    `ConstantResponse`
    compared.json                 in a finished run of a comparison: what it was trained and scored with
    trackers.json                 the run's id in each tracker

The fields of the types below are the keys in the files. To change one, raise `FORMAT` and add a migration.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

FORMAT = 3
MALFORMED = (ValueError, KeyError, TypeError, AttributeError)  # what reading JSON of the wrong shape raises

METADATA_FILE = "run.json"
CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
CHANGES_FILE = "changes.jsonl"
DROPPED_ROWS_FILE = "dropped_rows.jsonl"
ROWS_WITHOUT_ORACLE_FILE = "rows_without_oracle.jsonl"
TRACKERS_FILE = "trackers.json"
SAMPLES_FOLDER = "samples"
SIDECAR_FOLDER = "rich_completions"
CHECKPOINTS_FOLDER = "checkpoints"
MODEL_FOLDER = "model"
ADAPTER_FOLDER = "adapter"
BASE_FOLDER = "base"
SETUP_FOLDER = "setup"
CONSTANT_FILE = "setup/constant_response.json"
COMPARED_FILE = "compared.json"

# A run would overwrite these, so it does not start in a folder of the user's that has one.
RESERVED_NAMES = (
    CONFIG_FILE,
    METRICS_FILE,
    SAMPLES_FOLDER,
    CHECKPOINTS_FOLDER,
    MODEL_FOLDER,
    ADAPTER_FOLDER,
    BASE_FOLDER,
    SIDECAR_FOLDER,
    DROPPED_ROWS_FILE,
    ROWS_WITHOUT_ORACLE_FILE,
    CHANGES_FILE,
    TRACKERS_FILE,
    SETUP_FOLDER,
)


class PinnedDefault(NamedTuple):
    """A value that a run keeps from its start, although the same command might now choose another.

    For example, `actor.lr` is `PinnedDefault(asked=None, used=3e-5)` where the command left the rate unset.
    """

    asked: Any
    used: Any


PinnedDefaults = Mapping[str, PinnedDefault]  # by dotted key


class Length(NamedTuple):
    """What a run's steps are planned from. It is chosen at the start, and stays if other records pass later."""

    supervised_steps: int  # in an adaptive run the most, until they have ended
    records: int  # in an epoch
    adaptive: bool = False  # whether a phase ends once `val/score` has levelled off


class ConstantResponse(NamedTuple):
    """The label that scores best as the response to every validation record."""

    response: str
    scores: list[float]  # on each of those records


@dataclass(frozen=True)
class Parent:
    """The checkpoint that a branch started from."""

    run: str  # the parent's folder, which may be gone by now
    step: int
    changes: list[str]  # what the branch does differently, in words
    rescored: bool  # whether the reward or the validation differs, so that the parent's scores were left out


@dataclass(frozen=True)
class RunMetadata:
    """The contents of `run.json`."""

    format: int = FORMAT  # of the file that this was read from
    began_in_format: int = FORMAT
    pinned_defaults: PinnedDefaults = field(default_factory=dict)
    steps: int | None = None  # as last planned, or the step at which the run's scores ended it
    stopped_at: int | None = None  # the step at which `Trainer.stop` ended it
    exported_at: int | None = None  # the run's last step when `model/` was written
    length: Length | None = None
    parent: Parent | None = None
    reference_moved: bool = False  # whether a branch's KL reference is no longer the starting model
    base: str | None = None  # the `model.path` of which `base/` is a copy

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "RunMetadata":
        """Read the file's contents. Only `format` is required."""
        values = {"began_in_format": saved["format"], **saved}
        pinned = saved.get("pinned_defaults", {})
        values["pinned_defaults"] = {key: PinnedDefault(**pair) for key, pair in pinned.items()}
        if saved.get("length"):
            values["length"] = Length(**saved["length"])
        if saved.get("parent"):
            values["parent"] = Parent(**saved["parent"])
        return cls(**values)

    def to_json(self) -> dict[str, Any]:
        """Return the file's contents, which are always in today's format."""
        saved = asdict(self)
        saved["format"] = FORMAT
        saved["pinned_defaults"] = {key: pinned._asdict() for key, pinned in self.pinned_defaults.items()}
        saved["length"] = self.length._asdict() if self.length else None
        return saved


@dataclass(frozen=True)
class RunFingerprint:
    """What a run is made of, as text that can be compared. A key is a setting's dotted key, or a `changes.Part`."""

    must_match: dict[str, str]  # with another value it is another run
    may_change: dict[str, str]  # an unfinished run goes on, and records the change
    inputs: str  # of the data files and how they are read; while it stays, other tokens are the work of other code

    @property
    def entries(self) -> dict[str, str]:
        """All that is compared, of both kinds."""
        return self.must_match | self.may_change

    def to_json(self) -> dict[str, Any]:
        """Return the fingerprint as it is stored."""
        return asdict(self)


@dataclass(frozen=True)
class PhaseState:
    """Where a phase of a run stands: its supervised steps, or its method's."""

    draws: dict[str, Any] | None  # the sampler's state; None if the order of draws starts anew
    sampled_ahead: dict[str, Any]  # responses that were generated for later steps
    times_drawn: dict[str, int]  # by a digest of each record, so that a new order begins with the least drawn
    stages: dict[str, Any]  # each stage's `state_dict`, by its name

    def with_new_draws(self) -> "PhaseState":
        """Return the state without its position in the order of draws."""
        return replace(self, draws=None, sampled_ahead={})


@dataclass(frozen=True)
class CheckpointState:
    """The contents of a checkpoint's `state.json`: all that the controller needs to go on after `step`."""

    step: int
    metrics: dict[str, Any]  # of that step, with its validation if that had ended
    hooks_ran: bool  # whether the stages' `after_update` has run for that step
    fingerprint: RunFingerprint
    phases: list[PhaseState]  # the method's is the last
    checksums: dict[str, int] = field(default_factory=dict)  # CRC-32 of each file in `tensors/`
    format: int = FORMAT  # of the file that this was read from; it says how the fingerprint's digests were taken

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "CheckpointState":
        """Read the file's contents."""
        return cls(
            step=saved["step"],
            metrics=saved["metrics"],
            hooks_ran=saved["hooks_ran"],
            fingerprint=RunFingerprint(**saved["fingerprint"]),
            phases=[PhaseState(**phase) for phase in saved["phases"]],
            checksums=saved["checksums"],
            format=saved["format"],
        )

    def to_json(self) -> dict[str, Any]:
        """Return the file's contents. They share their values with this state, as a sampler's can be large."""
        return vars(self) | {
            "fingerprint": self.fingerprint.to_json(),
            "phases": [vars(phase) for phase in self.phases],
        }

    def with_new_draws(self, supervised_only: bool = False) -> "CheckpointState":
        """Return the state with the order of draws starting anew: in every phase, or in all but the method's."""
        phases = [phase.with_new_draws() for phase in self.phases]
        if supervised_only:
            phases[-1] = self.phases[-1]
        return replace(self, phases=phases)
