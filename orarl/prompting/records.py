"""Turn a line's fields into a `Record`: resolve aliases, find its task, and refuse what is malformed."""

from pathlib import Path
from typing import Any

from orarl import components
from orarl.data import limits
from orarl.data.columns import ANSWER_KEYS, PROBLEM_KEYS, TASK_KEYS
from orarl.data.media_fields import media_files
from orarl.errors import InputError, brief, suggest
from orarl.tasks import CUSTOM, TASKS, find_task, get_task
from orarl.tasks.masks import stored_mask
from orarl.tasks.parsing import canonical
from orarl.types import Messages, Record, message_text

CATEGORIES = ("temporal", "spatial", "spatial_reasoning", "object_counting", "route_planning")  # also tasks' aliases


def first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def make_record(
    where: str, fields: dict[str, Any], default_task: str | None, own_reward: bool, media_root: Path, file: int = 0
) -> Record:
    """With `own_reward`, the user's functions do all the scoring, so a record needs neither task nor answer."""
    problem, answer = first(fields, PROBLEM_KEYS), first(fields, ANSWER_KEYS)
    if answer is None and isinstance(fields.get("reward_model"), dict):  # verl's layout
        answer = fields["reward_model"].get("ground_truth")
    if problem is None:
        raise _missing(where, fields, "prompt", PROBLEM_KEYS)
    if isinstance(problem, list):
        problem, reply = _split_messages(where, problem)
        answer = reply if answer is None else answer
    elif not isinstance(problem, str) or not problem.strip():
        raise InputError(f"{where}: the prompt is {brief(problem)}. Write text, or a list of chat messages.")
    if answer is None and isinstance(fields.get("messages"), list):
        answer = _split_messages(where, fields["messages"])[1]
    if answer is None and not own_reward and stored_mask(fields) is None:
        raise _missing(where, fields, "answer", ANSWER_KEYS)
    task = _task(where, fields, answer, default_task, own_reward)
    media, own = media_files(where, fields, problem, media_root), task if components.is_reference(task) else None
    record = Record(where, problem, answer, get_task(task).name, fields, media, file, own)
    for name, value in (("prompt", record.text), ("answer", answer), ("oracle", fields.get("oracle"))):
        limits.check_text(where, name, value)
    return record


def _missing(where: str, fields: dict[str, Any], field: str, keys: tuple[str, ...]) -> InputError:
    filled = [name for name, value in fields.items() if value is not None]
    return InputError(
        f"{where} has no {field}, only {brief(filled)}. Fill it in, name it one of {', '.join(keys)}, or point "
        f"data.columns.{field} at its column."
    )


def _split_messages(where: str, messages: list[Any]) -> tuple[Messages, str | None]:
    """The prompt's messages, and the closing assistant turn if there is one."""
    for message in messages:
        content = message.get("content", "" if "tool_calls" in message else None) if isinstance(message, dict) else None
        parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
        if not (isinstance(content, str) or parts) or not isinstance(message.get("role"), str):
            raise InputError(f'{where}: {brief(message)} is not a message. Write {{"role": ..., "content": ...}}.')
    if not any(message["role"] == "user" for message in messages):
        raise InputError(f"{where}: the messages have no user turn. Add one.")
    if messages[-1]["role"] == "assistant":
        return messages[:-1], message_text(messages[-1])
    return messages, None


def _task(where: str, fields: dict[str, Any], answer: Any, default: str | None, own_reward: bool) -> str:
    named = {key: str(fields[key]) for key in TASK_KEYS if fields.get(key) is not None}
    task = next((find_task(name) for key, name in named.items() if _decides(key, name, default)), default)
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
