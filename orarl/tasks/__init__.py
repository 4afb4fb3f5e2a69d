"""Tasks, one file each: instruction, parser, score, oracle and evaluation metrics."""

from functools import lru_cache

from orarl.tasks.base import Task
from orarl.tasks.extractive_qa import ExtractiveQA
from orarl.tasks.linear_algebra import LinearAlgebra
from orarl.tasks.math import Math
from orarl.tasks.parsing import canonical
from orarl.tasks.segmentation import Segmentation
from orarl.tasks.spatial_grounding import SpatialGrounding
from orarl.tasks.spatial_intelligence import SpatialIntelligence
from orarl.tasks.spatial_temporal_grounding import SpatialTemporalGrounding
from orarl.tasks.temporal_grounding import TemporalGrounding
from orarl.tasks.tracking import Tracking
from orarl.tasks.video_qa import VideoQA

CUSTOM = Task.name  # rows that only the user's own reward function understands
TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        ExtractiveQA(),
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
    return SpatialIntelligence.name if key.startswith("object_rel_direction") else _NAMES.get(key)


def get_task(name: str) -> Task:
    return Task() if name == CUSTOM else TASKS[name]
