"""The result of checking the training records: the examples, and why some records are dropped or have no oracle."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from orarl.types import Example

# The reasons that code tells apart. They are printed, and saved in the run's lists of unused rows.
EMPTY_PROMPT = "empty prompt"
WRONG_UNITS = "label in the wrong units"
UNUSABLE_LABEL = "unusable label"
NO_LABEL = "no label to write an oracle from"
UNBUILDABLE = "oracle cannot be built"
STALE_DEMONSTRATION = "the demonstration no longer succeeds"
BARE_LABEL = "the label is only a final answer, and the response should reason"
NO_TOOL_CALLS = "tools are offered, and the record has no tool_calls"
UNSCORED = "oracle cannot be scored"
NO_REWARD = "oracle earns nothing"

HINTS = {
    BARE_LABEL: "Give worked solutions. To train on the labels all the same, set data.imitate_answers=true.",
    NO_TOOL_CALLS: "List the teacher's calls; an empty list says that none is needed.",
}
ROWS_SHOWN = 3  # for each reason, in the report


class Problem(NamedTuple):
    """Why a record is dropped, or has no oracle. Records are counted by `reason`, and `detail` is about one of them."""

    reason: str
    detail: str


@dataclass
class TrainingSet:
    """The examples that train, and an account of the records that do not train as they were written.

    `written`, `problems` and `read` are filled in by `ExampleBuilder.write`, and the rest by `ExampleBuilder.finish`.
    """

    examples: list[Example] = field(default_factory=list)
    # The examples with their oracles as first written, before any was checked against a reward or a token limit.
    written: list[Example] = field(default_factory=list)
    # Both map a reason to its rows, each as "file line 3: detail".
    dropped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    without_oracle: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # Why an oracle could not be written, by index in `written`.
    problems: dict[int, Problem] = field(default_factory=dict)
    # The number of records in each file.
    read: Counter[str] = field(default_factory=Counter)
    # Further remarks for the report, each with the number of records that it applies to.
    notes: dict[str, int] = field(default_factory=dict)
    max_new_tokens: int = 0
    held_out: int = 0  # the number of usable records that were taken out of `examples` for validation

    def report(self) -> str:
        """Return a summary for the user, with a few rows for each reason."""
        num_kept = len(self.examples) + self.held_out
        num_dropped = sum(len(rows) for rows in self.dropped.values())
        num_without_oracle = sum(len(rows) for rows in self.without_oracle.values())

        lines = [f"Training records: {num_kept} of {num_kept + num_dropped} kept."]
        lines += _describe_reasons("dropped", self.dropped)
        if num_without_oracle or any(example.oracle for example in self.examples):
            summary = f"Oracles: {num_kept - num_without_oracle} of {num_kept} records have one."
            if num_without_oracle:
                summary += " The others train as plain GRPO groups."
            lines.append(summary)
            lines += _describe_reasons("without", self.without_oracle)
        for note, count in self.notes.items():
            if count:
                lines.append(f"{count} records {note}.")
        if self.held_out:
            lines.append(f"{self.held_out} of them are held out for validation. data.val_share sets how many.")
        return "\n".join(lines)


def _describe_reasons(outcome: str, rows_by_reason: dict[str, list[str]]) -> list[str]:
    lines = []
    for reason, rows in rows_by_reason.items():
        heading = f"  {len(rows)} {outcome}: {reason}"
        if reason in HINTS:
            heading += f". {HINTS[reason]}"
        lines.append(heading)
        lines += [f"    {row}" for row in rows[:ROWS_SHOWN]]
        if len(rows) > ROWS_SHOWN:
            lines.append("    ...")
    return lines
