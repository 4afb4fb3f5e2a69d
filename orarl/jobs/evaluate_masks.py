"""Score segmentation by masks, which `validation.segmenter` makes from the boxes and points in each response."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orarl.errors import InputError
from orarl.models.hub import locate
from orarl.tasks.video.segmentation import Segmentation
from orarl.trainer.predictions import Prediction
from orarl.types import Record
from orarl.workers.group import WorkerGroup
from orarl.workers.segmenter import labelled_frames


def check_segmenter(name: str | None, records: Sequence[Record]) -> str | None:
    """Check that the segmenter can score these records, and return its folder. Return None if there is no segmenter."""
    if name is None:
        return None
    setting = f"validation.segmenter={name}"
    segmentation_records = [record for record in records if record.task == Segmentation.name]
    if not segmentation_records:
        raise InputError(f"{setting} is set, but no record has the task segmentation. Unset it.")
    for record in segmentation_records:
        try:
            labelled_frames(record)
        except ValueError as error:
            raise InputError(f"{record.where} cannot be scored by {setting}: {error}.") from error

    folder = Path(locate(name, "validation.segmenter", tokenizer=False)).absolute()
    model_config = json.loads((folder / "config.json").read_bytes())
    if model_config.get("model_type") != "sam2_video":
        raise InputError(f"{setting} is not a SAM2 model. Use one such as facebook/sam2.1-hiera-large.")
    return str(folder)


def add_mask_overlaps(predictions: Sequence[Prediction], segmenter: str, workers: WorkerGroup) -> list[Prediction]:
    """Return the predictions with `overlap` set on those of the segmentation task. `segmenter` is its folder."""
    task = Segmentation()
    indices = [index for index, prediction in enumerate(predictions) if prediction.record.task == task.name]
    jobs = [(task.parse(predictions[index].final), predictions[index].record) for index in indices]
    result = list(predictions)
    for index, overlap in zip(indices, workers.segment(jobs, segmenter), strict=True):
        result[index] = replace(predictions[index], overlap=overlap)
    return result
