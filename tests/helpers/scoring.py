"""Score a response with a built-in task, with no file and no model."""

import numpy as np

from orarl.tasks import get_task
from orarl.types import Record


def task_record(task, label, question="?", **fields):
    """Return a record of this task, with these further columns."""
    return Record("a line 1", question, label, task, fields)


def scores_of(task, response, label, **fields):
    """Return a response's reward with its components."""
    return get_task(task).score(response, task_record(task, label, **fields))


def reward_of(task, response, label, **fields):
    """Return a response's reward."""
    return scores_of(task, response, label, **fields)["overall"]


def encode_rle(mask):
    """Return a mask in COCO's run-length encoding, as JSON can hold it."""
    from pycocotools import mask as coco

    encoded = coco.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}
