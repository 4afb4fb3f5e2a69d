"""How many tokens a reply may have where the user has not said, in training and in validation."""

from collections.abc import Iterable, Mapping, Sequence

from orarl.data.generated import timelines
from orarl.data.settings import DataConfig
from orarl.errors import InputError
from orarl.tasks import Task, task_of
from orarl.types import Example, Record

EPISODE_TOKENS = 1024  # in an environment, whose observations count too
THOUGHT_TOKENS = 2048  # before the answer, where the model thinks


def default_limit(
    data: DataConfig,
    records: Sequence[Record],
    labels: Iterable[int],
    room: float,
    in_environment: bool,
    thinks: bool = False,
) -> int:
    """Return the largest of the tasks' limits, raised to the longest label that fits the model's `room` for a reply.

    A model that `thinks` gets more tokens for that, up to half of the room that is left.
    """
    tasks = map(task_of, {record.task: record for record in records}.values())
    by_task = max((task.max_new_tokens for task in tasks), default=Task.max_new_tokens)
    if not (data.train_files or data.val_files):
        by_task = timelines.MAX_NEW_TOKENS
    if in_environment:
        by_task = max(by_task, int(min(room, EPISODE_TOKENS)))
    most = min(room, data.max_oracle_tokens)
    limit = max([by_task, *(length for length in labels if length <= most)])
    if thinks and room > limit:
        limit += int(min(THOUGHT_TOKENS, (room - limit) / 2))
    return limit


def limit_of(example: Example, limits: Mapping[str, int]) -> int:
    return example.record.source_settings.max_new_tokens or limits[example.record.task]


def check_room(examples: Sequence[Example], limits: Mapping[str, int], positions: float) -> None:
    for example in examples:
        if example.prompt.length + (limit := limit_of(example, limits)) > positions:
            raise InputError(
                f"{example.record.where}: its prompt and a reply, {example.prompt.length} + {limit} tokens, exceed the "
                f"model's {positions} positions. Lower validation.max_new_tokens, or remove this validation record."
            )
