"""Keep an episode that stops before its OpenEnv server is done from beating one that finishes.

A server's reward is a sum over steps. Where steps cost, making no call would otherwise be the best policy.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from orarl.workers.rewards.functions import Response


def _a_little_less(reward: float) -> float:
    return reward - 0.1 * max(1.0, abs(reward))


class UnfinishedEpisodes:
    """Lowers the environment's reward of unfinished episodes, among the answers that are scored together."""

    def __init__(self) -> None:
        self.worst_ever = math.inf  # the lowest reward of any finished episode so far

    def rank_last(self, answers: Sequence[Response]) -> Sequence[Response]:
        """Return the answers, with no unfinished episode above a finished one of the same record.

        Where finishing has earned less than 0, the other records count too, as validation plays each only once.
        """
        worst: dict[int, float] = {}  # by record
        unfinished = []
        for place, answer in enumerate(answers):
            episode = answer.episode
            if episode is None or episode.finished is None or episode.reward is None:
                continue
            if episode.finished:
                worst[id(answer.record)] = min(episode.reward, worst.get(id(answer.record), math.inf))
            else:
                unfinished.append((place, episode, episode.reward))
        worst_here = min(worst.values(), default=math.inf)
        self.worst_ever = min(self.worst_ever, worst_here)
        if not unfinished:
            return answers

        ranked = list(answers)
        for place, episode, reward in unfinished:
            ceiling = worst.get(id(answers[place].record), worst_here if worst_here < 0 else math.inf)
            if reward > ceiling:
                reward = _a_little_less(ceiling)
            elif not worst and self.worst_ever < 0:
                reward += _a_little_less(self.worst_ever)  # the same for all, so it changes no advantage
            ranked[place] = answers[place]._replace(episode=replace(episode, reward=reward))
        return ranked
