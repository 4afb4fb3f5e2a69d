"""Score a model on labelled records, or have it reply to a list of prompts."""

from pathlib import Path
from typing import Any

from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.inference.evaluation import write_evaluation
from orarl.inference.model import opened
from orarl.prompting.prompts import PromptBuilder
from orarl.prompting.reading import read_records
from orarl.trainer import build
from orarl.trainer.masks import check_segmenter, with_masks
from orarl.trainer.reply_limits import check_room
from orarl.trainer.validation import ValidationSet, Validator


def evaluate(asked: Config) -> dict[str, Any]:
    """Write `evaluation.json` and `predictions.jsonl`, and return the first."""
    folder = Path(str(asked.trainer.output_dir))
    with opened(asked) as model:
        model.config, records = build.surveyed(model.config, build.records_of(model.config, "val"))
        if not records:
            raise InputError("data.val_files is not set. Name the file to evaluate on.")
        with build.scoring(model.config, records) as (rewards, model.files):
            builder = build.example_builder(model.config, model.files, rewards)
            usual = [record for record in records if not record.own.max_new_tokens]
            model.choose_limit(usual, builder.label_lengths(usual))
            validation = build.validation_set(model.config, builder, records, model.trained)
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


def generate(asked: Config) -> list[str]:
    """The greedy reply to each record of `data.val_files`, which needs no label."""
    with opened(asked, scores=False) as model:
        model.choose_limit(records := read_records(model.config.data, "val", None, bool(model.config.env.name)))
        config = model.config
        prompts = PromptBuilder(model.files, config.data, config.tools.functions, config.env)
        examples = prompts.examples(records, config.validation.media_limits(config.media))
        questions = ValidationSet(examples, build.reply_limits(config, examples, model.trained))
        check_room(examples, questions.limits, model.files.context)
        with model.answering(questions) as answerer:
            return [greedy.text for (greedy,) in answerer(k=0)]
