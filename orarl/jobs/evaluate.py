"""Score a model on labelled records, and write `evaluation.json` and `predictions.jsonl`."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orarl.config.schema import Config
from orarl.errors import InputError, RunError
from orarl.jobs.evaluate_masks import add_mask_overlaps, check_segmenter
from orarl.jobs.evaluate_records import describe_records
from orarl.jobs.inference_model import InferenceModel, open_model
from orarl.prompts.records.schema import describe_schemas, source_schemas
from orarl.redaction import hide
from orarl.runtime import atomic
from orarl.trainer.inputs import load_model_files, make_example_builder, open_rewards, read_split, survey_records
from orarl.trainer.predictions import Prediction, benchmark_metrics, by_source, split_by, summarise
from orarl.trainer.validation import Validator, build_validation_set
from orarl.workers.rewards.functions import UNPLAYED

logger = logging.getLogger(__name__)

FORMAT = 1
RESULT_FILE = "evaluation.json"
PREDICTIONS_FILE = "predictions.jsonl"
UNSCORED_FILE = "unscored_predictions.jsonl"
# The result records these sections of the config, which are those that an evaluation reads.
SECTIONS = ("model", "data", "media", "rollout", "reward", "tools", "env", "validation")


def evaluate(config: Config) -> dict[str, Any]:
    """Evaluate on `data.val_files`, write the files into `trainer.output_dir`, and return `evaluation.json`."""
    folder = Path(str(config.trainer.output_dir))
    with open_model(config) as model:
        if model.config.validates_by_rank:
            raise InputError(
                "The judge ranks responses against each other, so one model alone has no score. Set "
                "reward.judge.mode=score, or name another reward as validation.reward."
            )
        fields, records = survey_records(model.config, read_split(model.config, "val"))
        model.config = model.config.with_settings({"data.fields": fields})
        if not records:
            raise InputError("data.val_files is not set. Name the file to evaluate on.")
        logger.info(describe_schemas(source_schemas(records)))

        with open_rewards(model.config, records) as rewards:
            model.files = load_model_files(model.config)
            builder = make_example_builder(model.config, model.files, rewards)
            records = model.fit_limits_to_labels(records, builder.label_lengths)
            validation = build_validation_set(model.protocol, builder, records)
            segmenter = check_segmenter(config.validation.segmenter, records)
            if config.trainer.dry_run:
                raise InputError(
                    "trainer.dry_run is for orarl train. The records passed their checks; unset it to evaluate."
                )
            _make_output_dir(folder)

            settings = model.config.validation
            responses = len(records) * (1 if settings.greedy_only else 1 + settings.k)
            with model.start(validation, responses) as generator:
                predictions, metrics = Validator(generator, rewards)()
                if segmenter is not None:
                    predictions = add_mask_overlaps(predictions, segmenter, generator.workers)

    if "val/score" not in metrics:
        atomic.write_lines(folder / UNSCORED_FILE, [prediction.as_json() for prediction in predictions])
        raise RunError(f"{_why_unscored(metrics)} The responses are in {folder / UNSCORED_FILE}.")
    result = _build_result(model, predictions, metrics["val/failures"], validation.limits)
    return _write_files(folder, result, predictions)


def _why_unscored(metrics: Mapping[str, Any]) -> str:
    if metrics.get(f"val/failures/{UNPLAYED}"):
        return "No episode took a step, so there is no score. Set env.unfinished_reward, and evaluate again."
    failures = metrics["val/failures"]
    return f"The reward failed on {failures} responses, so there is no score. Mend it, and evaluate again."


def _make_output_dir(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"trainer.output_dir={folder} cannot be written: {error}. Choose another.") from error


def _build_result(
    model: InferenceModel, predictions: Sequence[Prediction], failures: float, token_limits: Mapping[str, int]
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "model": model.name,
        **_scores(predictions),
        "failures": failures,
        "tasks": {task: _scores(part) for task, part in split_by(predictions, "task").items()},
        "sources": {source: _scores(part) for source, part in by_source(predictions).items()},
        "files": {file: _scores(part) for file, part in split_by(predictions, "origin").items()},
        **describe_records(predictions),
        "max_new_tokens_by_task": dict(token_limits),
        "settings": _recorded_settings(model),
    }


def _scores(predictions: Sequence[Prediction]) -> dict[str, Any]:
    return {**summarise(predictions), "benchmark": benchmark_metrics(predictions)}


def _recorded_settings(model: InferenceModel) -> dict[str, Any]:
    settings = model.config.settings()
    settings["model.path"] = model.name  # The config of a checkpoint has a temporary folder here.
    recorded = {key: hide(value, key) for key, value in settings.items() if key.partition(".")[0] in SECTIONS}
    recorded["trainer.seed"] = settings["trainer.seed"]
    return recorded


def _write_files(folder: Path, result: dict[str, Any], predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Write both files, and return the result as a reader of its file would get it."""
    text = atomic.to_json(result, indent=1)
    with atomic.reporting_write_errors(
        folder, "Free some space, or choose another trainer.output_dir, and evaluate again."
    ):
        _keep_earlier_result(folder, text)
        atomic.write_lines(folder / PREDICTIONS_FILE, [prediction.as_json() for prediction in predictions])
        atomic.write_text(folder / RESULT_FILE, text)
    return json.loads(text)


def _keep_earlier_result(folder: Path, new_result: str) -> None:
    """If the folder has a different result, rename its files to `evaluation.N.json` and `predictions.N.jsonl`."""
    paths = [path for path in (folder / RESULT_FILE, folder / PREDICTIONS_FILE) if path.exists()]
    if not paths or paths[0].read_bytes() == new_result.encode(errors="backslashreplace"):
        return
    version = 1
    while any(folder.glob(f"*.{version}.json*")):
        version += 1
    for path in paths:
        path.rename(path.with_suffix(f".{version}{path.suffix}"))
