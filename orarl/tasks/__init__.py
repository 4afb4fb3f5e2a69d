"""Tasks, one file each: instruction, parser, score, oracle and evaluation metrics."""

import re
from functools import lru_cache

from orarl.tasks.base import Task
from orarl.tasks.extractive_qa import ExtractiveQA
from orarl.tasks.math import Math
from orarl.tasks.temporal_grounding import TemporalGrounding

CUSTOM = Task.name  # rows that only the user's own reward function understands
TASKS: dict[str, Task] = {task.name: task for task in (ExtractiveQA(), Math(), TemporalGrounding())}
_NAMES = {alias: task.name for task in TASKS.values() for alias in (task.name, *task.aliases)}


@lru_cache(maxsize=1024)
def find_task(name: str) -> str | None:
    """The task that a name or alias stands for, however it is spelled."""
    return _NAMES.get(re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_"))


def get_task(name: str) -> Task:
    return Task() if name == CUSTOM else TASKS[name]
