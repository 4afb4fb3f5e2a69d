"""How many tokens a response may have where the user has not said, in training and in validation."""

from collections.abc import Iterable, Mapping, Sequence

from orarl.data.generated import timelines
from orarl.data.settings import DataConfig
from orarl.envs.settings import EnvConfig
from orarl.errors import InputError
from orarl.tasks import Task, task_of
from orarl.types import Example, Record

EPISODE_TOKENS = 1024  # The limit in an environment, whose observations count too.
AGENT_TOKENS = 4096  # An agent's own prompts count as well.
THOUGHT_TOKENS = 2048  # What is added for a model that thinks before it answers.


def default_limit(
    data: DataConfig,
    records: Sequence[Record],
    labels: Iterable[int],
    room: float,
    env: EnvConfig,
    thinks: bool = False,
) -> int:
    """Return the largest limit of the records' tasks, raised to the longest of `labels` that fits.

    `labels` are lengths in tokens, and `room` is what the model's context leaves beside the longest prompt. A model
    that `thinks` gets more tokens for that, up to half of the room that is left.
    """
    if data.train_files or data.val_files:
        record_of_task = {record.task: record for record in records}
        task_limits = [task_of(record).max_new_tokens for record in record_of_task.values()]
        limit = max(task_limits, default=Task.max_new_tokens)
    else:
        limit = timelines.MAX_NEW_TOKENS  # The run is on the built-in demo data.
    if env.name:
        limit = max(limit, int(min(room, AGENT_TOKENS if env.agent else EPISODE_TOKENS)))

    max_label_tokens = min(room, data.max_oracle_tokens)
    longest_label = max((length for length in labels if length <= max_label_tokens), default=0)
    limit = max(limit, longest_label)
    if thinks and room > limit:
        limit += int(min(THOUGHT_TOKENS, (room - limit) / 2))
    return limit


def limit_of(example: Example, limits: Mapping[str, int]) -> int:
    """Return an example's token limit: that of its source, or else the one that `limits` has for its task."""
    return example.record.source_settings.max_new_tokens or limits[example.record.task]


def check_room(examples: Sequence[Example], limits: Mapping[str, int], positions: float) -> None:
    """Check that each validation prompt and a response of its limit fit in the model's context."""
    for example in examples:
        limit = limit_of(example, limits)
        if example.prompt.length + limit > positions:
            raise InputError(
                f"{example.record.where}: its prompt and a response, {example.prompt.length} + {limit} tokens, exceed "
                f"the model's {positions} positions. Lower validation.max_new_tokens, or remove this validation record."
            )
