"""Add up an OpenEnv episode's step rewards, such that stopping before `done` is never better than playing on.

While no step's reward is negative, playing on can only add to the sum, so an unfinished episode keeps what it has.
Once steps can cost, it cannot: a game that costs 1 a step and is solved in two gives -2 for solving it, and 0 for
making no call. What stopping is worth there depends on the game's worst finish, which no sample reveals. So the user
must say it with `env.unfinished_reward`.

An episode's reward thus depends on that episode and the setting alone. It is the same in training, in validation, after
a resume and in the evaluation of an export.
"""

from orarl.envs.settings import SUM, EnvConfig
from orarl.errors import InputError


def episode_return(step_rewards: list[float], finished: bool, settings: EnvConfig) -> float:
    """Return an episode's reward. Raise `InputError` if the episode shows that stopping early could pay.

    A finished episode is checked too: it would otherwise be compared with unfinished ones of earlier steps.
    """
    total = 0.0
    for reward in step_rewards:  # The built-in `sum` rounds otherwise from Python 3.12 on.
        total += reward

    unfinished_reward = settings.unfinished_reward
    if unfinished_reward == SUM:
        return total
    if unfinished_reward is None:
        lowest = min(step_rewards, default=0.0)
        if lowest < 0:
            raise InputError(
                f"{settings.name} gave a step the reward {lowest:g}, so stopping early could beat finishing. Set "
                "env.unfinished_reward to a number below the reward of any finished episode. If stopping is a fair "
                "move, or the server is never done, set it to sum."
            )
        return total
    if not finished:
        return float(unfinished_reward)
    if total < unfinished_reward:
        raise InputError(
            f"An episode of {settings.name} finished with the reward {total:g}, so with "
            f"env.unfinished_reward={unfinished_reward:g} stopping early beats finishing. Set it below the reward of "
            "any finished episode."
        )
    return total
