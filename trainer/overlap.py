"""`workers.sampler_ranks`: other ranks sample the next batch during the update, with the weights from before it."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from orarl.data.types import Episode, Turn
from orarl.workers.group import WorkerGroup
from orarl.workers.rollout.interface import Completion, Request


class Overlap:
    samplers: WorkerGroup  # set once the ranks have started

    def __init__(self) -> None:
        self.ready: dict[Hashable, list[Completion]] = {}  # by uid
        self._job: Future[dict[Hashable, list[Completion]]] | None = None

    def start(self, actors: WorkerGroup, groups: Sequence[Sequence[Request]], max_new_tokens: int) -> None:
        weights = actors.broadcast("share_weights")[0]
        thread = ThreadPoolExecutor(1)
        self._job = thread.submit(self._sample, weights, groups, max_new_tokens)
        thread.shutdown(wait=False)

    def _sample(
        self, weights: dict[str, Any], groups: Sequence[Sequence[Request]], max_new_tokens: int
    ) -> dict[Hashable, list[Completion]]:
        samplers, prompts = self.samplers, [group[0].prompt for group in groups]
        samplers.scatter("take_weights", [weights, *[{}] * (samplers.world_size - 1)])
        ranks = samplers.assign([prompt.length for prompt in prompts])
        broken = samplers.load_media(prompts, ranks)  # such a group is left to its step, which counts the failure
        sound = [(g, rank) for g, rank in zip(groups, ranks, strict=True) if not broken.keys() & set(g[0].prompt.media)]
        requests, owners = [r for group, _ in sound for r in group], [rank for group, rank in sound for _ in group]
        done = iter(samplers.generate(requests, owners, max_new_tokens))
        return {group[0].uid: [next(done) for _ in group] for group, _ in sound}

    def finish(self) -> None:
        """The step waits for this, so that its checkpoint holds the samples and a resumed run trains on the same."""
        if self._job is not None:
            self.ready, self._job = self._job.result(), None

    def state_dict(self) -> dict[str, Any]:
        return {str(uid): list(map(asdict, group)) for uid, group in self.ready.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def episode(saved: Any) -> Episode | None:
            return saved and Episode(tuple(Turn(**turn) for turn in saved["turns"]), saved["stopped"])

        self.ready = {
            uid: [Completion(**done | {"episode": episode(done["episode"])}) for done in group]
            for uid, group in state.items()
        }
