"""What a reward function is given, what comes of a call, and the two functions that are built in."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from orarl.envs.settings import REWARD as ENV_REWARD
from orarl.tasks import task_of
from orarl.types import Episode, Record

# The kinds of failure. Each is also the end of a metric's name, as in `reward/failures/timeout`.
ERROR = "error"  # The function raised, or its process died.
TIMEOUT = "timeout"
INVALID = "invalid"  # The function returned something other than a finite number.
BROKEN = "environment"  # The environment hung or died during the episode.
RESET_FAILED = "reset"  # The environment could not start the episode, which is not the model's doing.
NO_VERDICT = "judge"  # The judge was down, or gave no verdict. That says nothing of the response, so it has no score.
UNPLAYED = "unplayed"  # No episode of a validation took a step. See unfinished.py.

Components = dict[str, float]  # The reward is under "overall", and the others are only logged.


class Response(NamedTuple):
    """A response that is to be scored, with its record."""

    text: str  # of the last turn, if there are several
    ids: Sequence[int]
    record: Record
    episode: Episode | None = None  # if the prompt offers tools or an environment
    truncated: bool = False  # whether the token limit ended it
    group: Hashable = None  # responses with the same value are compared with each other. With None, it is alone


class Failure(NamedTuple):
    """Why a response has no score."""

    kind: str
    detail: str
    parsing: bool = False  # whether unexpected text could have caused it, so that the response may be to blame


Outcome = Components | Failure


def task_reward(response: str, record: Record, episode: Episode | None, truncated: bool) -> Components:
    """Score a response with its record's task. This is `reward.function=task`."""
    task = task_of(record)
    if episode is not None:
        return task.score_episode(episode, record)
    if truncated:
        return task.score_cut_off(record.final(response), record)
    return task.score(record.final(response), record)


def env_reward(completions: Sequence[Any], episodes: Sequence[Episode | None]) -> list[Components | float | None]:
    """Return the reward that the environment gave each episode. This is `reward.function=env`.

    It follows TRL's convention, in which None leaves a function out of the sum.
    """
    rewards: list[Components | float | None] = []
    for episode in episodes:
        if episode is None:
            rewards.append(None)
        elif episode.finished is None or episode.reward is None:
            rewards.append(episode.reward)
        else:
            rewards.append({"overall": episode.reward, "finished_share": float(episode.finished)})
    return rewards


BUILT_IN: dict[str, Callable[..., Any]] = {"task": task_reward, ENV_REWARD: env_reward}
