"""`workers.sampler_ranks`: other ranks sample the next batch during the update, with the weights from before it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from orarl.types import Episode
from orarl.workers.group import WorkerGroup
from orarl.workers.rollout.interface import Completion, Request


class AsyncRollout:
    """The samples of the next step: under way, or ready."""

    def __init__(self) -> None:
        self.samplers: WorkerGroup | None = None  # set once such ranks have started
        self.ready: dict[str, list[Completion]] = {}  # by uid
        self._job: Future[dict[str, list[Completion]]] | None = None

    def start(self, actors: WorkerGroup, groups: Mapping[str, Sequence[Request]], max_new_tokens: int) -> None:
        actors.send_weights(self.samplers)
        thread = ThreadPoolExecutor(1)
        self._job = thread.submit(self._sample, groups, max_new_tokens)
        thread.shutdown(wait=False)

    def _sample(self, groups: Mapping[str, Sequence[Request]], max_new_tokens: int) -> dict[str, list[Completion]]:
        samplers = self.samplers
        assert samplers is not None
        prompts = {uid: group[0].prompt for uid, group in groups.items()}
        ranks = dict(zip(groups, samplers.spread(list(prompts.values())), strict=True))
        broken = samplers.load_media(list(prompts.values()), list(ranks.values()))
        # A group with a broken file is left to its step, which counts the failure.
        sound = [uid for uid, prompt in prompts.items() if not broken.keys() & set(prompt.media)]
        requests = [request for uid in sound for request in groups[uid]]
        done = iter(samplers.generate(requests, [ranks[uid] for uid in sound for _ in groups[uid]], max_new_tokens))
        return {uid: [next(done) for _ in groups[uid]] for uid in sound}

    def finish(self) -> None:
        """The step waits for this, so that its checkpoint holds the samples and a resumed run trains on the same."""
        if self._job is not None:
            self.ready, self._job = self._job.result(), None

    def state_dict(self) -> dict[str, Any]:
        """Without the groups that hold images or an environment's objects. A resumed run samples those anew."""
        return {
            str(uid): [vars(done) | {"episode": done.episode and done.episode.as_json()} for done in group]
            for uid, group in self.ready.items()
            if not any(done.media or (done.episode and done.episode.environment) for done in group)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def completion(saved: dict[str, Any]) -> Completion:
            episode = saved["episode"] and Episode.from_json(saved["episode"])
            return replace(Completion(**saved), episode=episode, media=())

        self.ready = {uid: list(map(completion, group)) for uid, group in state.items()}
