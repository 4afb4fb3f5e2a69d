"""Decide whether a run learned. Record by record, its model must beat its start, and the best constant response."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from orarl.algorithm.intervals import Interval, Significance, difference_over_records
from orarl.runtime.grouping import group_rows
from orarl.trainer.run.best import best_position, export_rule, latest_tie_position
from orarl.trainer.run.folder import RunFolder, prompt_ids_of, scores_of

Chooser = Callable[[Sequence[Sequence[float]], Sequence[int]], int]  # from each step's scores, and their prompts

CHOOSERS: dict[str, Chooser] = {"auto": latest_tie_position, "best": best_position}  # by `trainer.export`
FOLDS = 10
HEADLINES = {
    Significance.BETTER: "It learned",
    Significance.WORSE: "It got worse",
    Significance.INCONCLUSIVE: "No change is shown",
}


class RunVerdict(NamedTuple):
    """How the run's model compares with its first validation, and with a constant response."""

    first_step: int
    step: int  # the exported one, or else the last that was validated
    first_score: float
    score: float  # cross-validated, if the step was chosen for its score
    choices: int  # the number of validated steps that it was chosen from
    records: int
    gain: Interval
    over_constant: Interval | None

    @property
    def is_only_constant(self) -> bool:
        """Whether the score has risen, but is not shown to beat that of a constant response."""
        has_risen = self.gain.verdict is Significance.BETTER
        return has_risen and self.over_constant is not None and self.over_constant.verdict is not Significance.BETTER

    @property
    def significance(self) -> Significance:
        return Significance.INCONCLUSIVE if self.is_only_constant else self.gain.verdict

    @property
    def headline(self) -> str:
        """Return the verdict in a few words."""
        if self.is_only_constant:
            return "It is not shown to beat a constant response"
        return HEADLINES[self.gain.verdict]

    @property
    def difference(self) -> Interval:
        """The difference that the headline is about."""
        return self.over_constant if self.over_constant and self.is_only_constant else self.gain

    def __str__(self) -> str:
        since = f"at step {self.first_step}" if self.first_step else "before training"
        text = (
            f"{self.headline}: val/score went from {self.first_score:.3f} {since} to {self.score:.3f} at step "
            f"{self.step}, which is {self.gain:+.3f} (95% interval over the {self.records} validation records)."
        )
        if self.over_constant:
            text += f" Against the best constant response it is {self.over_constant:+.3f}."
        if self.choices > 1:
            text += f" The step was chosen from {self.choices}, so its score is cross-validated."
        return text


def judge_run(run: RunFolder) -> RunVerdict | None:
    """Return the run's verdict, or None unless it has two validations that can be compared."""
    steps = [metrics["step"] for metrics in run.scores()]
    exported_step = run.exported_step()
    if len(steps) < 2 or exported_step == steps[0]:
        return None
    step = exported_step if exported_step in steps else steps[-1]
    assert step is not None
    choose = _chooser_of(run) if step == exported_step else None
    candidates = _exportable(run, steps) if choose else [step]

    first_lines = run.answers(steps[0])
    first_scores = scores_of(first_lines)
    scores_by_candidate = [scores_of(run.answers(candidate)) for candidate in candidates]
    if not first_scores or any(len(scores) != len(first_scores) for scores in scores_by_candidate):
        return None
    prompt_ids = prompt_ids_of(first_lines)
    scores = cross_validated(scores_by_candidate, prompt_ids, choose) if choose else scores_by_candidate[0]

    constant = run.constant_response()
    over_constant = None
    if constant and len(constant.scores) == len(scores):
        over_constant = difference_over_records(scores, constant.scores, prompt_ids)
    return RunVerdict(
        first_step=steps[0],
        step=step,
        first_score=fmean(first_scores),
        score=fmean(scores),
        choices=len(candidates),
        records=len(scores),
        gain=difference_over_records(scores, first_scores, prompt_ids),
        over_constant=over_constant,
    )


def _chooser_of(run: RunFolder) -> Chooser | None:
    """Return the rule by which the run chose the step to export, if it went by the scores."""
    settings = run.settings(["trainer.export", "trainer.keep_best"])
    return CHOOSERS.get(export_rule(settings["trainer.export"], settings["trainer.keep_best"]))


def _exportable(run: RunFolder, steps: Sequence[int]) -> list[int]:
    """Leave out the steps of which the run never had a checkpoint: its start, and those before it branched."""
    parent = run.metadata.parent
    first_saved = parent.step if parent else 1
    return [step for step in steps if step >= first_saved]


def cross_validated(
    scores_by_step: Sequence[Sequence[float]], prompt_ids: Sequence[int], choose: Chooser
) -> list[float]:
    """Return each record's score at the step that is chosen on the prompts of the other folds.

    The best of several noisy scores is too high on average. Here no record has a say in the step that it is scored at.
    """
    prompts = list(group_rows(prompt_ids).values())
    if len(prompts) == 1:
        return list(scores_by_step[-1])
    result = [0.0] * len(prompt_ids)
    for fold in range(min(FOLDS, len(prompts))):
        held_out = {index for indices in prompts[fold::FOLDS] for index in indices}
        others = [index for index in range(len(prompt_ids)) if index not in held_out]
        on_others = [[scores[index] for index in others] for scores in scores_by_step]
        chosen = scores_by_step[choose(on_others, [prompt_ids[index] for index in others])]
        for index in held_out:
            result[index] = chosen[index]
    return result
