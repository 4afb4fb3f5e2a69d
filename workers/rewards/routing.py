"""Give each answer to the reward functions of its record's source."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from orarl.errors import InputError
from orarl.runtime import redaction
from orarl.types import Episode, Record
from orarl.workers.rewards.functions import BROKEN, UNSTARTED, Failure, Response, RewardFunction
from orarl.workers.rewards.pool import Outcome, RewardPool
from orarl.workers.rewards.settings import RewardConfig
from orarl.workers.rewards.unfinished import UnfinishedEpisodes


class Rewards:
    """One pool for the run's reward, and one for each that a source has in its place."""

    def __init__(self, config: RewardConfig, of_sources: Iterable[tuple[str, ...]] = ()) -> None:
        self.config, self.pools = config, {tuple[str, ...](): RewardPool(config)}
        self.unfinished = UnfinishedEpisodes()
        for references in dict.fromkeys(filter(None, of_sources)):
            self.pools[references] = RewardPool(replace(config, function=list(references), weights=[], verdict=None))
        for name in config.kwargs:
            if not any(function.takes_all or name in function.names for function in self.functions):
                raise InputError(f"reward.kwargs.{name}: no reward function takes that argument. Remove or rename it.")

    @property
    def functions(self) -> list[RewardFunction]:
        return [function for pool in self.pools.values() for function in pool.functions]

    def of(self, record: Record) -> RewardPool:
        return self.pools[record.source_settings.reward]

    def task_scores(self, record: Record) -> bool:
        return "task" in self.of(record).config.function

    def shares(self, records: Iterable[Record]) -> Iterator[tuple[RewardPool, list[int]]]:
        """Each pool that scores some of these records, with their positions."""
        found: dict[RewardPool, list[int]] = {}
        for place, record in enumerate(records):
            found.setdefault(self.of(record), []).append(place)
        return iter(found.items())

    def check(self, records: Sequence[Record]) -> None:
        for pool, places in self.shares(records):
            pool.check([records[place] for place in places])

    def begin(self, answer: Response) -> None:
        """Start on an answer early, unless its episode broke, or its reward depends on the other episodes."""
        episode = answer.episode
        if episode is None or not (episode.failure or episode.finished is False):
            self.of(answer.record).begin(answer)

    def score(self, answers: Sequence[Response], retry: bool = True) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        for place, answer in enumerate(answers):
            if answer.episode:
                _learn_secrets(answer.episode)
                if failure := _failure(answer.episode):
                    outcomes[place] = failure
        answers = self.unfinished.rank_last(answers)
        for pool, places in self.shares(answer.record for answer in answers):
            whole = [place for place in places if place not in outcomes]
            outcomes |= zip(whole, pool.score([answers[place] for place in whole], retry), strict=True)
        return [outcomes[place] for place in range(len(answers))]

    def is_down(self, records: Iterable[Record]) -> bool:
        return any(pool.is_down() for pool, _ in self.shares(records))

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()


def _failure(episode: Episode) -> Failure | None:
    if not episode.failure:
        return None
    if not episode.started:
        return Failure(UNSTARTED, f"the environment could not start: {episode.failure}")
    return Failure(BROKEN, f"the environment broke: {episode.failure}")


def _learn_secrets(episode: Episode) -> None:
    """The model reads a tool's error as it is. A key that the error names must still stay out of `samples/`."""
    for call in episode.calls:
        if call.failed and call.result:
            redaction.learn_from_message(call.result)
