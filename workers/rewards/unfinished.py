"""Withhold the score of a validation that says nothing about what the steps of an OpenEnv game cost.

`orarl.envs.episode_return` refuses a game whose steps cost, unless `env.unfinished_reward` is set. But it can only see
the rewards of steps that were taken. A model that takes none would score 0, which may be above any model that plays.
"""

from collections.abc import Sequence

from orarl.envs.settings import EnvConfig
from orarl.types import Example
from orarl.workers.rewards.functions import UNPLAYED, Failure, Outcome, Response


def withhold_unplayed(
    outcomes: list[Outcome], responses: Sequence[Response], examples: Sequence[Example], env: EnvConfig
) -> list[Outcome]:
    """Return a validation's outcomes, or failures in their place if none of its episodes took a step."""
    env_reset = examples[0].prompt.env_reset if examples else None
    if env_reset is None or not env.url or env.unfinished_reward is not None:
        return outcomes
    actions = {schema["name"] for schema in env_reset.schemas}
    if any(_took_a_step(response, actions) for response in responses):
        return outcomes
    unplayed = Failure(
        UNPLAYED,
        f"no episode took a step in {env.name}, so it is unknown whether their reward of 0 beats finishing. Set "
        "env.unfinished_reward to sum if the game has no negative rewards, or else to a number below the reward of "
        "any finished episode",
    )
    return [outcome if isinstance(outcome, Failure) else unplayed for outcome in outcomes]


def _took_a_step(response: Response, actions: set[str]) -> bool:
    episode = response.episode
    if episode is None:
        return False
    return bool(episode.finished) or any(call.tool in actions and not call.failed for call in episode.calls)
