"""Score a model on labelled records, or have it reply to a list of prompts."""

import logging
from pathlib import Path
from typing import Any

from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.jobs.inference.evaluation import write_evaluation
from orarl.jobs.inference.model import opened
from orarl.jobs.inference.responses import UNSCORED, Responder
from orarl.prompts.records.schema import describe_schemas, source_schemas
from orarl.trainer import build
from orarl.trainer.masks import check_segmenter, with_masks
from orarl.trainer.validation import Validator, validation_set

logger = logging.getLogger(__name__)


def evaluate(asked: Config) -> dict[str, Any]:
    """Write `evaluation.json` and `predictions.jsonl`, and return the first."""
    folder = Path(str(asked.trainer.output_dir))
    with opened(asked) as model:
        model.config, records = build.survey_records(model.config, build.read_split(model.config, "val"))
        if not records:
            raise InputError("data.val_files is not set. Name the file to evaluate on.")
        logger.info(describe_schemas(source_schemas(records)))
        with build.scoring(model.config, records) as (rewards, model.files):
            builder = build.example_builder(model.config, model.files, rewards)
            records = model.fit_labels(records, builder.label_lengths)
            validation = validation_set(model.protocol, builder, records)
            segmenter = check_segmenter(asked.validation.segmenter, records)
            if asked.trainer.dry_run:
                raise InputError(
                    "trainer.dry_run is for orarl.main. The records passed their checks; unset it to evaluate."
                )
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"trainer.output_dir={folder} cannot be written: {error}. Choose another.") from error
            with model.answering(validation) as answerer:
                predictions, metrics = Validator(answerer, rewards)()
                if segmenter is not None:
                    predictions = with_masks(predictions, segmenter, answerer.workers)
    settings = model.config.settings() | {"model.path": model.name}
    return write_evaluation(folder, settings, validation.limits, predictions, metrics)


def generate(asked: Config, bare: bool = False) -> list[list[str]]:
    """Return the responses to each record of `data.val_files`. `bare` prompts have no columns to map."""
    with opened(asked, (*UNSCORED, "data.columns") if bare else UNSCORED) as model:
        return [[response.text for response in responses] for chunk in Responder(model)() for responses in chunk]
