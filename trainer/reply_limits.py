"""How many tokens a reply may have where the user has not said, in training and in validation."""

from collections.abc import Iterable, Mapping, Sequence

from orarl.config.schema import Config
from orarl.data.generated import timelines
from orarl.data.types import Example, Record
from orarl.errors import InputError
from orarl.tasks import get_task


def default_limit(config: Config, records: Sequence[Record], labels: Iterable[int], room: float) -> int:
    """The largest of the tasks' own limits, raised to the longest label that fits the model's `room` for a reply."""
    if not (config.data.train_files or config.data.val_files):
        return timelines.MAX_NEW_TOKENS
    by_task = max(get_task(task).max_new_tokens for task in {record.task for record in records})
    most = min(room, config.data.max_oracle_tokens)
    return max([by_task, *(length for length in labels if length <= most)])


def validation_limits(config: Config, examples: Sequence[Example], trained: Mapping[str, int]) -> dict[str, int]:
    """By task. `trained` holds the limits with which an exported model was validated."""
    tasks = sorted({example.record.task for example in examples})
    return {task: config.validation.max_new_tokens or trained.get(task) or config.max_new_tokens for task in tasks}


def check_room(examples: Sequence[Example], limits: Mapping[str, int], positions: float) -> None:
    for example in examples:
        if example.prompt.length + (limit := limits[example.record.task]) > positions:
            raise InputError(
                f"{example.record.where}: its prompt and a reply, {example.prompt.length} + {limit} tokens, exceed the "
                f"model's {positions} positions. Lower validation.max_new_tokens, or remove this validation row."
            )
