"""Answer a rank's share of a batch of requests."""

from collections.abc import Sequence

from orarl.workers.model.head import Distribution
from orarl.workers.model.vision import MediaStore
from orarl.workers.rollout.episodes import Episodes
from orarl.workers.rollout.interface import Completion, Engine, Request, Sampling


class Replier:
    """Wakes the engine, and plays each request to its end with it."""

    def __init__(
        self,
        engine: Engine,
        episodes: Episodes,
        media: MediaStore,
        distribution: Distribution,
        eos_ids: tuple[int, ...],
        stop: Sequence[str],
    ) -> None:
        self.engine, self.episodes, self.media = engine, episodes, media
        self.distribution, self.eos_ids, self.stop = distribution, eos_ids, tuple(stop)

    def generate(
        self, requests: Sequence[Request], max_new_tokens: int, greedy: bool = False, for_update: bool = False
    ) -> list[Completion]:
        sampling = Sampling(max_new_tokens, self.distribution, self.eos_ids, self.stop, greedy)
        with self.engine.awake(sampling, requests, for_update):
            completions = self.episodes.play(requests, max_new_tokens, self.engine)
        if not for_update:
            self.media.end_step()
        return completions

    def close(self) -> None:
        self.episodes.toolbox.close()
        self.engine.close()
