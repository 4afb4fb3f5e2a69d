"""What can differ when a run is resumed or branched, and how each difference is worded.

Code and stored files use the identifiers. The two tables of wording can be edited freely.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any


class Identifier(str, Enum):
    """An enum whose members are stored and printed as their values. Python 3.10 has no `StrEnum`."""

    def __str__(self) -> str:
        return self.value


class Part(Identifier):
    """A key of a run's fingerprint that is not a setting."""

    MODEL_WEIGHTS = "model_weights"
    MODEL_CONFIG = "model_config"
    ADAPTER_WEIGHTS = "adapter_weights"
    TEACHER_WEIGHTS = "teacher_weights"
    TOKENIZER = "tokenizer"
    TRAINING_TOKENS = "training_tokens"
    TRAINING_TEXT = "training_text"
    SOURCE_SETTINGS = "source_settings"
    POOL = "pool"
    ORACLES = "oracles"
    VALIDATION = "validation"
    REWARD_CODE = "reward_code"
    TOOL_CODE = "tool_code"
    METHOD_CODE = "method_code"
    REWARD_OBJECT = "reward_object"
    TOOL_OBJECT = "tool_object"
    METHOD_OBJECT = "method_object"


PART_WORDING: dict[str, str] = {
    Part.MODEL_WEIGHTS: "the starting weights",
    Part.MODEL_CONFIG: "the starting model's config.json",
    Part.ADAPTER_WEIGHTS: "the starting adapter",
    Part.TEACHER_WEIGHTS: "the teacher",
    Part.TOKENIZER: "the starting model's tokenizer, chat template or generation settings",
    Part.TRAINING_TOKENS: "the training rows",
    Part.TRAINING_TEXT: "the training rows' fields, wording or media",
    Part.SOURCE_SETTINGS: "the training sources' own settings",
    Part.POOL: "the rows that are drawn from",
    Part.ORACLES: "the rows that have an oracle",
    Part.VALIDATION: "the validation rows or limits",
    Part.REWARD_CODE: "the reward's code",
    Part.TOOL_CODE: "the tools' code",
    Part.METHOD_CODE: "the method's code",
    Part.REWARD_OBJECT: "the object that holds the reward's code",
    Part.TOOL_OBJECT: "the object that holds the tools' code",
    Part.METHOD_OBJECT: "the object that holds the method's code",
}

# Validation scores can be compared only while both of these stay the same.
SCORING_PARTS = (Part.VALIDATION, Part.REWARD_CODE)


class ChangeKind(Identifier):
    """A kind of entry in `changes.jsonl`."""

    SETTING_CHANGED = "setting_changed"
    PART_CHANGED = "part_changed"
    PACKAGE_CHANGED = "package_changed"
    OBJECT_UNVERIFIED = "object_unverified"
    RETOKENIZED = "retokenized"
    DRAWS_RESTARTED = "draws_restarted"
    BRANCHED = "branched"
    CHANGED_IN_BRANCH = "changed_in_branch"
    REFERENCE_RESET = "reference_reset"
    # The rest concern a run that an earlier release began.
    SETTINGS_PINNED = "settings_pinned"
    REFUSAL_WAIVED = "refusal_waived"
    PART_DIFFERS_IN_RELEASE = "part_differs_in_release"
    RELEASE_NOTE = "release_note"


CHANGE_WORDING = {
    ChangeKind.SETTING_CHANGED: "{subject} was {before} and is now {now}",
    ChangeKind.PART_CHANGED: "{subject} changed",
    ChangeKind.PACKAGE_CHANGED: "{subject} was {before} and is now {now}",
    ChangeKind.OBJECT_UNVERIFIED: "{subject} could not be shown to be the same",
    ChangeKind.RETOKENIZED: "the same files give other tokens or labels",
    ChangeKind.DRAWS_RESTARTED: "the order of draws starts anew",
    ChangeKind.BRANCHED: "this run branched from {parent}",
    ChangeKind.CHANGED_IN_BRANCH: "in this branch, {change}",
    ChangeKind.REFERENCE_RESET: "the reference is the model of this step, as the parent kept none",
    ChangeKind.SETTINGS_PINNED: "it keeps {settings}",
    ChangeKind.REFUSAL_WAIVED: "a new run would be refused: {refusal}",
    ChangeKind.PART_DIFFERS_IN_RELEASE: "{subject} would be others in this release",
    ChangeKind.RELEASE_NOTE: "{note}",
}


@dataclass(frozen=True)
class Change:
    """A line of `changes.jsonl`."""

    kind: ChangeKind
    text: str  # for people; no code reads it
    subject: str | None = None  # the setting, `Part` or package that it concerns
    step: int = 0  # it holds after this step; `RunFolder.record_changes` fills it in

    @classmethod
    def of(cls, kind: ChangeKind, subject: str | None = None, **values: Any) -> "Change":
        """Return a change of this kind. `values` fill the other blanks of its wording."""
        name = PART_WORDING.get(subject or "", subject)
        return cls(kind=kind, text=CHANGE_WORDING[kind].format(subject=name, **values), subject=subject)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Change":
        """Read a line in today's format."""
        return cls(kind=ChangeKind(saved["kind"]), text=saved["change"], subject=saved["subject"], step=saved["step"])

    def to_json(self) -> dict[str, Any]:
        """Return the line as it is stored."""
        return {"step": self.step, "change": self.text, "kind": self.kind, "subject": self.subject}

    @property
    def breaks_scores(self) -> bool:
        """Whether the validation scores after this change cannot be compared with those before it."""
        is_part = self.kind in (ChangeKind.PART_CHANGED, ChangeKind.PART_DIFFERS_IN_RELEASE)
        return is_part and self.subject in SCORING_PARTS
