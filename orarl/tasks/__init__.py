"""Tasks, one file each: instruction, parser, score, oracle and evaluation metrics."""

from functools import lru_cache

from orarl import plugins
from orarl.tasks.base import Task
from orarl.tasks.classification import Classification
from orarl.tasks.extractive_qa import ExtractiveQA
from orarl.tasks.json_fields import JsonFields
from orarl.tasks.linear_algebra import LinearAlgebra
from orarl.tasks.math.task import Math
from orarl.tasks.multiple_choice import MultipleChoice
from orarl.tasks.parsing import canonical
from orarl.tasks.sql import Sql
from orarl.tasks.video.segmentation import Segmentation
from orarl.tasks.video.spatial_grounding import SpatialGrounding
from orarl.tasks.video.spatial_intelligence import SpatialIntelligence, stem_of
from orarl.tasks.video.spatial_temporal_grounding import SpatialTemporalGrounding
from orarl.tasks.video.temporal_grounding import TemporalGrounding
from orarl.tasks.video.tracking import Tracking
from orarl.tasks.video.video_qa import VideoQA
from orarl.types import Record

__all__ = ["Task"]
CUSTOM = Task.name  # records that only the user's own reward function understands
TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        ExtractiveQA(),
        Classification(),
        MultipleChoice(),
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
_NAMES = {alias: task.name for task in TASKS.values() for alias in (task.name, *task.aliases)}


@lru_cache(maxsize=1024)
def find_task(name: str) -> str | None:
    """The task that a name or alias stands for, however it is spelled."""
    key = canonical(name)
    return SpatialIntelligence.name if stem_of(key) else _NAMES.get(key)


def task_of(record: Record) -> Task:
    return get_task(record.custom_task or record.task)


def get_task(name: str) -> Task:
    """By its name, or by the reference of one of the user's."""
    if plugins.is_reference(name):
        return custom_task(name)
    return Task() if name == CUSTOM else TASKS[name]


@lru_cache(maxsize=64)
def custom_task(reference: str) -> Task:
    task = plugins.load_subclass(reference, "data.task", Task)()
    if type(task).name in (*TASKS, CUSTOM):  # it took the name over from the class that it extends
        task.name = canonical(plugins.short_name(reference))
    return task
