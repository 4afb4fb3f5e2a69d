"""One-step off-policy RL, for `workers.sampler_ranks`.

Rollout workers generate batch t+1 while the actor trains on batch t.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Any

from orarl.types import Episode
from orarl.workers.group import WorkerGroup
from orarl.workers.rollout.interface import Completion, Request

Groups = Mapping[str, Sequence[Request]]  # by uid


class AsyncRollout:
    """The responses of the next step, which are either under way or ready."""

    def __init__(self) -> None:
        self.ready: dict[str, list[Completion]] = {}  # by uid
        self._job: Future[dict[str, list[Completion]]] | None = None

    def start(self, actors: WorkerGroup, samplers: WorkerGroup, groups: Groups, max_new_tokens: int) -> None:
        """Send the actor's weights to the samplers, and let them generate in the background."""
        actors.send_weights(samplers)
        executor = ThreadPoolExecutor(1)
        self._job = executor.submit(_generate, samplers, groups, max_new_tokens)
        executor.shutdown(wait=False)

    def wait(self) -> None:
        """Wait for the responses, so that the step's checkpoint holds them and a resumed run trains on the same."""
        self.ready = self._job.result() if self._job else {}
        self._job = None

    def state_dict(self) -> dict[str, Any]:
        """Leave out the groups that hold images or an environment's objects. A resumed run samples those anew."""
        state = {}
        for uid, group in self.ready.items():
            if all(map(_fits_json, group)):
                state[str(uid)] = [_to_json(completion) for completion in group]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ready = {uid: list(map(_from_json, group)) for uid, group in state.items()}


def _generate(samplers: WorkerGroup, groups: Groups, max_new_tokens: int) -> dict[str, list[Completion]]:
    prompts = [group[0].prompt for group in groups.values()]
    group_ranks = samplers.assign_ranks(prompts)
    broken_media = samplers.load_media(prompts, group_ranks)

    uids = []
    requests: list[Request] = []
    ranks: list[int] = []
    for uid, prompt, rank in zip(groups, prompts, group_ranks, strict=True):
        if any(media in broken_media for media in prompt.media):
            continue  # its own step finds the broken file again, and counts the failure
        uids.append(uid)
        requests += groups[uid]
        ranks += [rank] * len(groups[uid])

    completions = iter(samplers.generate(requests, ranks, max_new_tokens))
    return {uid: list(islice(completions, len(groups[uid]))) for uid in uids}


def _fits_json(completion: Completion) -> bool:
    has_environment = completion.episode is not None and completion.episode.environment
    return not completion.media and not has_environment


def _to_json(completion: Completion) -> dict[str, Any]:
    episode = completion.episode.as_json() if completion.episode else None
    return vars(completion) | {"episode": episode}


def _from_json(saved: dict[str, Any]) -> Completion:
    episode = Episode.from_json(saved["episode"]) if saved["episode"] else None
    return replace(Completion(**saved), episode=episode, media=())
