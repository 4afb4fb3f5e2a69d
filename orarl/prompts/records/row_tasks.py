"""The task that a row names in its own cells, or else the one that the settings give it."""

from functools import lru_cache
from typing import Any

from orarl import plugins
from orarl.data.columns import TASK_KEYS
from orarl.data.media.fields import ALL_KEYS as MEDIA_KEYS
from orarl.tasks import TASKS, find_task
from orarl.tasks.multiple_choice import MultipleChoice
from orarl.tasks.parsing import canonical
from orarl.tasks.video.video_qa import VideoQA

CATEGORIES = ("temporal", "spatial", "spatial_reasoning", "object_counting", "route_planning")  # also tasks' aliases
_NAMING_KEYS = frozenset((*TASK_KEYS, "data_source"))


def row_task(fields: dict[str, Any], default: str | None) -> str | None:
    """Return the task that the row names, or `default`. The row's label plays no part."""
    if _NAMING_KEYS.isdisjoint(fields):
        return default
    names = tuple([(key, str(fields[key])) for key in TASK_KEYS if key in fields and fields[key] is not None])
    task = _named_task(names, default)
    if task == MultipleChoice.name != default and any(map(fields.get, MEDIA_KEYS)):
        return VideoQA.name  # as video data sets name it
    return task or claiming_task(fields, None)


def claiming_task(fields: dict[str, Any], answer: Any) -> str | None:
    return next((name for name, task in TASKS.items() if task.claims(fields, answer)), None)


@lru_cache(maxsize=1024)
def _named_task(names: tuple[tuple[str, str], ...], default: str | None) -> str | None:
    return next((find_task(name) for key, name in names if _decides(key, name, default)), default)


def _decides(key: str, name: str, default: str | None) -> bool:
    """Say whether a field gives its record's task. `data.task` beats what may be a benchmark's category."""
    if default and plugins.is_reference(default) and key != "task":
        return False
    loose = key == "question_type" or (key != "task" and canonical(name) in CATEGORIES)
    return find_task(name) is not None and not (loose and default)
