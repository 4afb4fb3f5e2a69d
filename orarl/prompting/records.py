"""Turn a line's fields into a `Record`: resolve aliases, find its task, and refuse what is malformed."""

from pathlib import Path
from typing import Any

from orarl import components
from orarl.data import limits
from orarl.data.columns import ANSWER_KEYS, METADATA_KEYS, PROBLEM_KEYS, TASK_KEYS
from orarl.data.media_fields import KEYS as MEDIA_KEYS
from orarl.data.media_fields import media_files
from orarl.errors import InputError, brief, suggest
from orarl.prompting.layouts import read_layout
from orarl.tasks import CUSTOM, TASKS, find_task, get_task
from orarl.tasks.masks import stored_mask
from orarl.tasks.multiple_choice import MultipleChoice
from orarl.tasks.parsing import canonical
from orarl.tasks.video_qa import VideoQA
from orarl.types import Own, Record

NOTHING_OWN = Own()
CATEGORIES = ("temporal", "spatial", "spatial_reasoning", "object_counting", "route_planning")  # also tasks' aliases


def make_record(
    where: str,
    fields: dict[str, Any],
    default_task: str | None,
    own_reward: bool,
    media_root: Path,
    file: int = 0,
    own: Own = NOTHING_OWN,
    in_environment: bool = False,
) -> Record:
    """With `own_reward`, the user's functions do all the scoring, so a record needs neither task nor answer."""
    if isinstance(metadata := fields.get("metadata"), dict):
        fields = fields | {key: metadata[key] for key in METADATA_KEYS if key in metadata and fields.get(key) is None}
    likely = get_task(default_task or find_task(str(fields.get("task"))) or CUSTOM)
    layout = read_layout(where, fields, likely.question_in, likely.label_in)
    problem, answer = layout.problem, layout.answer
    if problem is None and in_environment:  # which then speaks first
        problem = ""
    if problem is None:
        raise _missing(where, fields, "prompt", (*PROBLEM_KEYS, "instruction"))
    if not isinstance(problem, list) and not (isinstance(problem, str) and (problem.strip() or in_environment)):
        raise InputError(f"{where}: the prompt is {brief(problem)}. Write text, or a list of chat messages.")
    if isinstance(problem, list) and not any(message["role"] == "user" for message in problem):
        raise InputError(f"{where}: no user turn comes before its reply. Add one.")
    if answer is None and not own_reward and stored_mask(fields) is None:
        raise _missing(where, fields, "answer", ANSWER_KEYS)
    task = _task(where, fields, answer, default_task, own_reward)
    if isinstance(fields.get("database"), str) and "database" in get_task(task).reads:
        fields = fields | {"database": str((media_root / fields["database"]).absolute())}
    media, users = media_files(where, fields, problem, media_root), task if components.is_reference(task) else None
    record = Record(where, problem, answer, get_task(task).name, fields, media, file, users, layout.ending, own=own)
    for name, value in (("prompt", record.text), ("answer", answer), ("oracle", fields.get("oracle"))):
        limits.check_text(where, name, value)
    return record


def _missing(where: str, fields: dict[str, Any], field: str, keys: tuple[str, ...]) -> InputError:
    filled = [name for name, value in fields.items() if value is not None]
    return InputError(
        f"{where} has no {field}, only {brief(filled)}. Fill it in, name it one of {', '.join(keys)}, or point "
        f"data.columns.{field} at its column."
    )


def _task(where: str, fields: dict[str, Any], answer: Any, default: str | None, own_reward: bool) -> str:
    named = {key: str(fields[key]) for key in TASK_KEYS if fields.get(key) is not None}
    task = next((find_task(name) for key, name in named.items() if _decides(key, name, default)), default)
    if task == MultipleChoice.name != default and any(fields.get(key) for keys in MEDIA_KEYS.values() for key in keys):
        task = VideoQA.name  # as video data sets name it
    task = task or next((name for name, candidate in TASKS.items() if candidate.claims(fields, answer)), None)
    if task is None and own_reward:
        return CUSTOM
    if task is None:
        name = next(iter(named.values()), None)
        found = f"names the unknown task {name!r}.{suggest(name, TASKS)}" if name else "names no task."
        raise InputError(f"{where} {found} Set data.task to one of {', '.join(TASKS)}, or set reward.function.")
    return task


def _decides(key: str, name: str, default: str | None) -> bool:
    """Whether a field gives its record's task. `data.task` beats what may be a benchmark's own category."""
    if default and components.is_reference(default) and key != "task":
        return False
    loose = key == "question_type" or (key != "task" and canonical(name) in CATEGORIES)
    return find_task(name) is not None and not (loose and default)
