"""Write an evaluation's result and predictions. An earlier result in the same folder is kept."""

import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orarl.errors import RunError
from orarl.runtime import atomic
from orarl.runtime.redaction import hide
from orarl.trainer.predictions import Prediction, benchmark_metrics, by_source, split_by, summarise

FORMAT = 1
SECTIONS = "model", "data", "media", "rollout", "reward", "tools", "env", "validation"  # the settings that it reads


def write_evaluation(
    folder: Path,
    settings: Mapping[str, Any],
    limits: Mapping[str, int],
    predictions: Sequence[Prediction],
    metrics: Mapping[str, float],
) -> dict[str, Any]:
    rows = [prediction.as_json() for prediction in predictions]
    if "val/score" not in metrics:
        atomic.write_lines(folder / "unscored_predictions.jsonl", rows)
        raise RunError(
            f"The reward failed on {metrics['val/failures']} answers, so there is no score. Mend it, and evaluate "
            f"again. The answers are in {folder / 'unscored_predictions.jsonl'}."
        )

    def table(part: Sequence[Prediction]) -> dict[str, Any]:
        return {**summarise(part), "benchmark": benchmark_metrics(part)}

    result = {
        "format": FORMAT,
        "model": settings["model.path"],
        **table(predictions),
        "failures": metrics["val/failures"],
    }
    result["tasks"] = {task: table(part) for task, part in split_by(predictions, "task").items()}
    result["sources"] = {source: table(part) for source, part in by_source(predictions).items()}
    result["files"] = {file: table(part) for file, part in split_by(predictions, "origin").items()}
    result["max_new_tokens_by_task"] = dict(limits)
    result["settings"] = {key: hide(value, key) for key, value in settings.items() if key.partition(".")[0] in SECTIONS}
    result["settings"]["trainer.seed"] = settings["trainer.seed"]
    text = atomic.to_json(result, indent=1)
    with atomic.writing(folder, "Free some space, or choose another trainer.output_dir, and evaluate again."):
        _set_aside(folder, text)
        atomic.write_lines(folder / "predictions.jsonl", rows)
        atomic.write_text(folder / "evaluation.json", text)
    return json.loads(text)


def _set_aside(folder: Path, new_result: str) -> None:
    paths = [path for path in (folder / "evaluation.json", folder / "predictions.jsonl") if path.exists()]
    if paths and paths[0].read_bytes() != new_result.encode(errors="backslashreplace"):
        number = next(n for n in itertools.count(1) if not any(folder.glob(f"*.{n}.json*")))
        for path in paths:
            path.rename(path.with_suffix(f".{number}{path.suffix}"))
