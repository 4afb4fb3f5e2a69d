"""What the page says first about a run: whether it learned, what went wrong, and which responses are still wrong."""

import math
from statistics import fmean
from typing import Any

from orarl.algorithm.intervals import Significance
from orarl.reporting.runs import RunLog
from orarl.trainer.logs.alerts import HealthMonitor
from orarl.trainer.logs.verdict import judge_run
from orarl.trainer.run.folder import RunFolder


def describe_outcome(run: RunLog) -> dict[str, Any]:
    """Return the run's verdict, progress, scores, alerts and recorded changes, for the page's template."""
    folder = RunFolder(run.path)
    scores = folder.scores()
    verdict = judge_run(folder)
    significance = verdict.significance if verdict else Significance.INCONCLUSIVE
    progress, ended_as_planned = _describe_progress(run, folder)
    return {
        "verdict": str(verdict) if verdict else _explain_missing_verdict(scores),
        "css_class": significance.name.lower(),
        "milestones": _milestones(run, folder, scores),
        "progress": progress,
        "ended_as_planned": ended_as_planned,
        "first": scores[0] if scores else None,
        "last": scores[-1] if scores else None,
        "best": max(reversed(scores), key=lambda metrics: metrics["val/score"], default=None),
        "alerts": [alert._asdict() for alert in HealthMonitor(run.history).alerts.values()],
        "changes": [{"step": change.step, "text": change.text} for change in folder.changes()],
    }


def _milestones(run: RunLog, folder: RunFolder, scores: list[dict[str, Any]]) -> dict[str, float | None]:
    """Return the four scores that open the page. One that the run has not measured is None."""
    constant = folder.constant_response()

    def last_score(after_step: float, up_to_step: float) -> float | None:
        values = [row["val/score"] for row in scores if after_step < row["step"] <= up_to_step]
        return values[-1] if values else None

    return {
        "Best constant response": fmean(constant.scores) if constant else None,
        "Before training": last_score(-1, 0),
        "After SFT": last_score(0, run.last_supervised_step),
        "After RL": last_score(run.last_supervised_step, math.inf),
    }


def _explain_missing_verdict(scores: list[dict[str, Any]]) -> str:
    if not scores:
        return "No verdict, as there has been no validation."
    last = scores[-1]
    return f"No verdict, which takes two validations. val/score was {last['val/score']:.3f} at step {last['step']}."


def _describe_progress(run: RunLog, folder: RunFolder) -> tuple[str, bool]:
    """Return the run's steps in words, and whether it ended at the step that was planned."""
    step = run.history[-1]["step"] if run.history else 0
    metadata = folder.metadata
    planned = metadata.steps
    if not planned:  # An old run did not store its length.
        if (run.path / "model").exists():
            return str(step), True
        return f"{step} of more, unfinished", False
    if step == planned:
        return str(step), True
    if step > planned:  # A user's loop decides for itself when to end, so it may or may not still be running.
        return f"{step}, past the {planned} that were planned", False
    if metadata.stopped_at == step:
        return f"{step} of {planned}, stopped early", False
    return f"{step} of {planned}, unfinished", False


def wrong_responses(run: RunLog) -> dict[str, Any]:
    """Return the run's wrong responses, lowest reward first, each beside that of the first validation."""
    folder = RunFolder(run.path)
    steps = [metrics["step"] for metrics in folder.scores()]
    exported_step = folder.exported_step()
    if exported_step in steps:
        steps = steps[: steps.index(exported_step) + 1]
    last_predictions = folder.answers(steps[-1]) if steps else []
    if not last_predictions:
        return {"is_missing": bool(steps)}  # The run has validated, and its samples/ has been removed.
    first_predictions = folder.answers(steps[0]) if len(steps) > 1 else []
    has_same_records = len(first_predictions) == len(last_predictions)

    full_reward = max(1.0, *map(_reward, last_predictions))
    wrong = []
    for index, prediction in enumerate(last_predictions):
        if _is_wrong(prediction, full_reward):
            before = first_predictions[index] if has_same_records else None
            wrong.append(prediction | {"before": before})
    wrong.sort(key=_reward)
    return {
        "first_step": steps[0],
        "last_step": steps[-1],
        "record_count": len(last_predictions),
        "predictions": wrong,
    }


def _is_wrong(prediction: dict[str, Any], full_reward: float) -> bool:
    """Go by the reward's verdict. Where it gives none, anything below the full reward is wrong."""
    if prediction.get("right") is None:
        return _reward(prediction) < full_reward
    return not prediction["right"]


def _reward(prediction: dict[str, Any]) -> float:
    components = prediction["reward"] or {}
    return components.get("overall", 0.0)
