"""Send each response to the reward functions of its record's source."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from orarl import redaction
from orarl.errors import InputError
from orarl.types import Episode, Record
from orarl.workers.rewards.conventions import RewardFunction
from orarl.workers.rewards.functions import BROKEN, RESET_FAILED, Failure, Outcome, Response
from orarl.workers.rewards.pool import RewardPool
from orarl.workers.rewards.settings import RewardConfig


class Rewards:
    """All of a run's rewards: one pool for `reward.function`, and one for each that a source names in its place."""

    def __init__(self, config: RewardConfig, source_rewards: Iterable[tuple[str, ...]] = ()) -> None:
        self.config = config
        # A key is what `SourceSettings.reward` holds, which is empty for a source that names no reward.
        self.pools: dict[tuple[str, ...], RewardPool] = {(): RewardPool(config)}
        for import_paths in source_rewards:
            if import_paths and import_paths not in self.pools:
                source_config = replace(config, function=list(import_paths), weights=[], verdict=None)
                self.pools[import_paths] = RewardPool(source_config)
        for name in config.kwargs:
            if not any(function.takes_all or name in function.names for function in self.functions):
                raise InputError(f"reward.kwargs.{name}: no reward function takes that argument. Remove or rename it.")

    @property
    def functions(self) -> list[RewardFunction]:
        """Return the functions of all pools."""
        return [function for pool in self.pools.values() for function in pool.functions]

    def of(self, record: Record) -> RewardPool:
        """Return the pool that scores a record."""
        return self.pools[record.source_settings.reward]

    def task_scores(self, record: Record) -> bool:
        """Tell whether a record's task is among its rewards."""
        return "task" in self.of(record).config.function

    def split_by_pool(self, records: Iterable[Record]) -> list[tuple[RewardPool, list[int]]]:
        """Return each pool that scores some of these records, with the indices of those records."""
        indices: dict[RewardPool, list[int]] = {}
        for index, record in enumerate(records):
            indices.setdefault(self.of(record), []).append(index)
        return list(indices.items())

    def check(self, records: Sequence[Record]) -> None:
        """Check that each record's reward functions can be called on it."""
        for pool, indices in self.split_by_pool(records):
            pool.check([records[index] for index in indices])

    def start_scoring(self, response: Response) -> None:
        """Start to score a response that the next `score` will get, while others are still being sampled."""
        if _environment_failure(response.episode) is None:
            self.of(response.record).start_scoring(response)

    def score(self, responses: Sequence[Response], retry: bool = True) -> list[Outcome]:
        """Return an outcome for each response. No function is called for an episode whose environment failed."""
        outcomes: dict[int, Outcome] = {}
        for index, response in enumerate(responses):
            if response.episode:
                _learn_secrets(response.episode)
            failure = _environment_failure(response.episode)
            if failure is not None:
                outcomes[index] = failure
        for pool, indices in self.split_by_pool(response.record for response in responses):
            pending = [index for index in indices if index not in outcomes]
            scored = pool.score([responses[index] for index in pending], retry)
            outcomes.update(zip(pending, scored, strict=True))
        return [outcomes[index] for index in range(len(responses))]

    def ranks(self, record: Record) -> bool:
        """Tell whether one of a record's rewards only compares the responses of a group."""
        return any(function.ranks for function in self.of(record).functions)

    def take_usage(self) -> dict[str, int]:
        """Return what the functions' calls have cost since this was last asked, as metrics."""
        usage: Counter[str] = Counter()
        for function in self.functions:
            usage.update(function.take_usage())
        return dict(usage)

    def is_down(self, records: Iterable[Record]) -> bool:
        """Tell whether a reward of these records fails whatever the response is."""
        return any(pool.is_down() for pool, _ in self.split_by_pool(records))

    def close(self) -> None:
        """End the processes and event loops of all pools."""
        for pool in self.pools.values():
            pool.close()


def _environment_failure(episode: Episode | None) -> Failure | None:
    if episode is None or not episode.failure:
        return None
    if not episode.started:
        return Failure(RESET_FAILED, f"the environment could not start: {episode.failure}")
    return Failure(BROKEN, f"the environment broke: {episode.failure}")


def _learn_secrets(episode: Episode) -> None:
    """Note the keys that the tools' errors name. The model reads those errors as they are, but `samples/` must not."""
    for call in episode.calls:
        if call.failed and call.result:
            redaction.register_message(call.result)
