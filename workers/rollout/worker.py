"""Answer a rank's share of a batch of requests."""

from collections.abc import Iterator, Sequence
from typing import Any

from orarl.algorithm.groups import group_rows
from orarl.workers.flops import FlopsCounter
from orarl.workers.model.head import Distribution
from orarl.workers.model.vision import MediaStore
from orarl.workers.rollout.episodes import Ended, Episodes, in_order
from orarl.workers.rollout.interface import Completion, Engine, Request, Sampling


class RolloutWorker:
    """Wakes the engine, and plays each request to its end with it."""

    def __init__(
        self,
        engine: Engine,
        episodes: Episodes,
        media: MediaStore,
        distribution: Distribution,
        eos_ids: tuple[int, ...],
        stop: Sequence[str],
        meter: FlopsCounter,
    ) -> None:
        self.engine, self.episodes, self.media, self.meter = engine, episodes, media, meter
        self.distribution, self.eos_ids, self.stop = distribution, eos_ids, tuple(stop)

    def generate(self, requests: Sequence[Request], *options: Any, **named: Any) -> list[Completion]:
        return in_order(self.stream(requests, *options, **named))

    def stream(
        self,
        requests: Sequence[Request],
        max_new_tokens: int,
        greedy: bool = False,
        for_update: bool = False,
        most_rows: int | None = None,
    ) -> Iterator[Ended]:
        """The replies as they end."""
        sampling = Sampling(max_new_tokens, self.distribution, self.eos_ids, self.stop, greedy, most_rows)
        lengths: dict[int, int] = {}
        self.meter.note_peak(self.engine.unmapped)
        with self.engine.awake(sampling, requests, for_update):
            for ended in self.episodes.play(requests, max_new_tokens, self.engine):
                lengths |= {place: len(completion.ids) for place, completion in ended}
                yield ended
        self.meter.note_peak()
        if for_update:
            for rows in group_rows(request.prompt for request in requests).values():
                self.meter.count(requests[rows[0]].prompt.length, (lengths[row] for row in rows))
        else:
            self.media.end_step()

    def close(self) -> None:
        self.episodes.close()
        self.engine.close()
