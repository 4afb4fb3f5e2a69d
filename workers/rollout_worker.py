"""Generate the responses to a rank's share of a batch of requests."""

from collections.abc import Iterator, Sequence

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
        flops_counter: FlopsCounter,
    ) -> None:
        self.engine = engine
        self.episodes = episodes
        self.media = media
        self.distribution = distribution
        self.eos_ids = eos_ids
        self.stop = tuple(stop)
        self.flops_counter = flops_counter

    def generate(
        self,
        requests: Sequence[Request],
        max_new_tokens: int,
        greedy: bool = False,
        for_update: bool = False,
        max_rows: int | None = None,
    ) -> list[Completion]:
        """Return the responses in the order of their requests."""
        return in_order(self.stream(requests, max_new_tokens, greedy, for_update, max_rows))

    def stream(
        self,
        requests: Sequence[Request],
        max_new_tokens: int,
        greedy: bool = False,
        for_update: bool = False,
        max_rows: int | None = None,
    ) -> Iterator[Ended]:
        """Yield the responses as they end, each with the index of its request.

        `for_update` says that the actor will train on them, so what it can reuse is kept: prefills and media features.
        """
        sampling = Sampling(
            max_new_tokens=max_new_tokens,
            distribution=self.distribution,
            eos_ids=self.eos_ids,
            stop=self.stop,
            greedy=greedy,
            max_batch_rows=max_rows,
        )
        response_lengths = [0] * len(requests)
        self.flops_counter.note_peak(self.engine.released_bytes)
        with self.engine.awake(sampling, requests, for_update):
            for ended in self.episodes.play(requests, max_new_tokens, self.engine):
                for index, completion in ended:
                    response_lengths[index] = len(completion.ids)
                yield ended
        self.flops_counter.note_peak()
        if for_update:
            self.flops_counter.count([request.prompt for request in requests], response_lengths, trained=False)
        else:
            self.media.end_step()

    def close(self) -> None:
        """Close the tools, the environments and the engine."""
        self.episodes.close()
        self.engine.close()
