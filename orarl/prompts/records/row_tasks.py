"""Find the task of a row: the one that its cells name, or else the one that the settings give it."""

from functools import lru_cache
from typing import Any

from orarl import plugins
from orarl.data.columns import TASK_KEYS
from orarl.data.media.fields import ALL_KEYS as MEDIA_KEYS
from orarl.tasks import TASKS, find_task
from orarl.tasks.multiple_choice import MultipleChoice
from orarl.tasks.parsing import canonical_name
from orarl.tasks.video.video_qa import VideoQA

# These are aliases of tasks, but benchmarks also use them as the categories of their questions.
BENCHMARK_CATEGORIES = ("temporal", "spatial", "spatial_reasoning", "object_counting", "route_planning")
_NAMING_KEYS = frozenset((*TASK_KEYS, "data_source"))


def row_task(fields: dict[str, Any], default: str | None) -> str | None:
    """Return the task that the row names, or `default`. The row's label plays no part."""
    if _NAMING_KEYS.isdisjoint(fields):
        return default
    names = tuple([(key, str(fields[key])) for key in TASK_KEYS if key in fields and fields[key] is not None])
    task = _first_named_task(names, default)
    if task == MultipleChoice.name and task != default and any(map(fields.get, MEDIA_KEYS)):
        return VideoQA.name  # Video data sets call this task "multiple choice".
    return task or claiming_task(fields, None)


def claiming_task(fields: dict[str, Any], answer: Any) -> str | None:
    """Return the task that recognises the row or its label as unmistakably of its kind, if there is one."""
    return next((name for name, task in TASKS.items() if task.claims(fields, answer)), None)


@lru_cache(maxsize=1024)
def _first_named_task(names: tuple[tuple[str, str], ...], default: str | None) -> str | None:
    for key, name in names:
        task = find_task(name) if _beats_default(key, name, default) else None
        if task is not None:
            return task
    return default


def _beats_default(key: str, name: str, default: str | None) -> bool:
    """Say whether the task `name`, in the column `key`, takes precedence over `data.task`."""
    if not default or key == "task":
        return True
    if plugins.is_import_path(default):
        return False
    may_be_a_category = key == "question_type" or canonical_name(name) in BENCHMARK_CATEGORIES
    return not may_be_a_category
