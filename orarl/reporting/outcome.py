"""What the page says first of a run: whether it learned, what went wrong, and which answers are still wrong."""

from typing import Any

from orarl.reporting.runs import Run
from orarl.trainer.logs.alerts import HealthMonitor
from orarl.trainer.logs.verdict import verdict_of
from orarl.trainer.run.folder import RunFolder

MOST_ANSWERS = 100


def outcome(run: Run) -> dict[str, Any]:
    folder = RunFolder(run.path)
    marker, scores, verdict = folder.marker(), folder.scores(), verdict_of(folder)
    done, planned = run.history[-1]["step"] if run.history else 0, marker.get("steps")
    finished = done >= planned if planned else (run.path / "model").exists()
    if verdict:
        words = str(verdict)
    elif scores:
        words = "No verdict, which takes two validations. "
        words += f"val/score was {scores[-1]['val/score']:.3f} at step {scores[-1]['step']}."
    else:
        words = "No verdict, as there has been no validation."
    best = max(scores, key=lambda row: row["val/score"], default=None)
    return {
        "verdict": words,
        "kind": verdict.gain.verdict.split()[0] if verdict else "no",
        "steps": f"{done}" if finished else f"{done} of {planned or 'more'}, unfinished",
        "finished": finished,
        "scores": [scores[0], scores[-1], best] if scores else [None] * 3,
        "findings": list(HealthMonitor(run.history).findings.values()),
        "changes": folder.changes(),
    }


def wrong_answers(run: Run) -> dict[str, Any]:
    """Of the last validation, the lowest rewards first, each with its answer in the first validation."""
    folder = RunFolder(run.path)
    steps = [row["step"] for row in folder.scores()]
    if not (after := folder.answers(steps[-1]) if steps else []):
        return {}
    before = folder.answers(steps[0]) if len(steps) > 1 else []
    full = max(1.0, *map(_reward, after))
    wrong = [
        n for n, row in enumerate(after) if (_reward(row) < full if row.get("right") is None else not row["right"])
    ]
    wrong.sort(key=lambda number: _reward(after[number]))
    shown = [after[n] | {"before": before[n] if len(before) == len(after) else None} for n in wrong[:MOST_ANSWERS]]
    return {"first": steps[0], "last": steps[-1], "count": len(after), "wrong": len(wrong), "answers": shown}


def _reward(row: dict[str, Any]) -> float:
    return (row["reward"] or {}).get("overall", 0.0)
