"""The built-in tasks, one file each, and the lookup of a record's task.

A task gives a record its instruction, its oracle, its reward and its benchmark metrics; see `Task`. Importing this
package is fast, because a task imports slow libraries only when it scores.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from orarl import plugins
from orarl.tasks.base import Task
from orarl.tasks.classification import Classification
from orarl.tasks.entities import Entities
from orarl.tasks.extractive_qa import ExtractiveQA
from orarl.tasks.json_fields import JsonFields
from orarl.tasks.linear_algebra import LinearAlgebra
from orarl.tasks.math.task import Math
from orarl.tasks.multiple_choice import MultipleChoice
from orarl.tasks.parsing import canonical_name
from orarl.tasks.sql import Sql
from orarl.tasks.text import Text
from orarl.tasks.video.segmentation import Segmentation
from orarl.tasks.video.spatial_grounding import SpatialGrounding
from orarl.tasks.video.spatial_intelligence import SpatialIntelligence, find_subtype
from orarl.tasks.video.spatial_temporal_grounding import SpatialTemporalGrounding
from orarl.tasks.video.temporal_grounding import TemporalGrounding
from orarl.tasks.video.tracking import Tracking
from orarl.tasks.video.video_qa import VideoQA
from orarl.types import Record

__all__ = ["Task"]

CUSTOM = Task.name  # The task of records that only the user's reward function understands.
TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        ExtractiveQA(),
        Classification(),
        MultipleChoice(),
        Text(),
        Entities(),
        JsonFields(),
        Sql(),
        Math(),
        LinearAlgebra(),
        TemporalGrounding(),
        SpatialGrounding(),
        SpatialTemporalGrounding(),
        Tracking(),
        Segmentation(),
        VideoQA(),
        SpatialIntelligence(),
    )
}


@lru_cache(maxsize=1024)
def find_task(name: str) -> str | None:
    """Return the name of the built-in task that a name or an alias stands for, however it is spelled."""
    key = canonical_name(name)
    if find_subtype(key):
        return SpatialIntelligence.name
    for task in TASKS.values():
        if key == task.name or key in task.aliases:
            return task.name
    return None


def task_of(record: Record) -> Task:
    """Return a record's task."""
    return get_task(record.custom_task or record.task)


def get_task(name: str) -> Task:
    """Return a built-in task by its name, or a user's task by its import path."""
    if plugins.is_import_path(name):
        return _load_user_task(name)
    if name == CUSTOM:
        return Task()
    return TASKS[name]


def survey(records: Sequence[Record]) -> dict[str, Any]:
    """Return the fields that the records' tasks derive from all of them together, such as the classes."""
    records_by_task: dict[str, list[Record]] = {}
    for record in records:
        records_by_task.setdefault(record.custom_task or record.task, []).append(record)
    fields: dict[str, Any] = {}
    for name, task_records in records_by_task.items():
        fields |= get_task(name).survey(task_records)
    return fields


@plugins.cache_user_code
def _load_user_task(import_path: str) -> Task:
    task_class = plugins.load_subclass(import_path, "data.task", Task)
    task = task_class()
    if task_class.name in (*TASKS, CUSTOM):
        # The class has only inherited its name, so it is named after its import path.
        task.name = canonical_name(plugins.short_name(import_path))
    return task
