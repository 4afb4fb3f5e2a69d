"""Evaluation with `validation.segmenter`: check that it can run, then let the ranks make the masks."""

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
from orarl.workers.segmenter import labelled_frames, segment_all


def check_segmenter(name: str | None, records: Sequence[Record]) -> str | None:
    """Its folder, if one is asked for."""
    if name is None:
        return None
    key, rows = f"validation.segmenter={name}", [record for record in records if record.task == Segmentation.name]
    if not rows:
        raise InputError(f"{key} is set, but no record has the task segmentation. Unset it.")
    for record in rows:
        try:
            labelled_frames(record)
        except ValueError as error:
            raise InputError(f"{record.where} cannot be scored by {key}: {error}.") from error
    folder = Path(locate(name, "validation.segmenter", tokenizer=False)).absolute()
    if json.loads((folder / "config.json").read_bytes()).get("model_type") != "sam2_video":
        raise InputError(f"{key} is not a SAM2 model. Use one such as facebook/sam2.1-hiera-large.")
    return str(folder)


def with_masks(predictions: Sequence[Prediction], folder: str, workers: WorkerGroup) -> list[Prediction]:
    rows = [row for row, prediction in enumerate(predictions) if prediction.record.task == Segmentation.name]
    owned = [rows[rank :: workers.world_size] for rank in range(workers.world_size)]
    shares = [[(Segmentation().parse(predictions[r].final), predictions[r].record) for r in own] for own in owned]
    result = list(predictions)
    for own, overlaps in zip(owned, workers.scatter(segment_all, shares, folder), strict=True):
        for row, overlap in zip(own, overlaps, strict=True):
            result[row] = replace(result[row], overlap=overlap)
    return result
