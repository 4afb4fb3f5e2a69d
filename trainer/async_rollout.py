"""Off-policy rollout, for `rollout.max_staleness`: no step waits for its longest response from the first token on.

Each step has one *round* of generation, and a batch is begun some rounds before it is trained on. In its last round it
runs to its end. In the earlier ones, each response gets a slice of tokens, and is then paused. It keeps its tokens and
their log-probs, and goes on with the newer weights. With a staleness of 2, a response of 90 tokens is sampled so:

    step           1          2          3          4          5
    batch 3     30 tokens  30 tokens  the rest
    batch 4                30 tokens  30 tokens  the rest
    batch 5                           30 tokens  30 tokens  the rest

A round then takes 30 decode steps and not 90. Batches are trained on whole and in order, so a long response is as
likely to be trained on as a short one. Slices are counted in tokens and not in time, so a resumed run repeats them.

With `workers.sampler_ranks`, a round runs on those ranks while the step goes on, and finishes the next step's batch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from orarl.models.files import ModelFiles
from orarl.trainer.prompt_loader import PromptLoader
from orarl.types import Episode, Prompt
from orarl.workers.group import WorkerGroup
from orarl.workers.rollout.interface import Completion, Request
from orarl.workers.rollout.sampling import ends_in_stop

Responses = dict[str, list[Completion]]  # by the uid of their group
OnFinished = Callable[[str, Completion], None]  # called with a group's uid, and one of its responses
NOT_BEGUN = Completion(paused=True)


class Group(NamedTuple):
    """The samples of one draw of a prompt."""

    uid: str
    requests: Sequence[Request]
    rank: int | None = None  # None leaves the choice to the round

    @property
    def prompt(self) -> Prompt:
        return self.requests[0].prompt


class AsyncRollout:
    """Generates a phase's responses, and holds those of the steps to come. With a staleness of 0 there are none."""

    def __init__(self, loader: PromptLoader, max_staleness: int, files: ModelFiles, stop: Sequence[str]) -> None:
        self.loader = loader
        self.max_staleness = max_staleness
        self.files = files
        self.stop = stop
        self.responses: Responses = {}  # finished or paused
        self.expected_longest = loader.longest_response  # of a batch. It is that of the last one that was finished
        self._step_of_last_round = 0
        self._samplers_round: Future[Responses] | None = None

    def generate(
        self,
        global_step: int,
        due: Sequence[Group],
        actors: WorkerGroup,
        samplers: WorkerGroup | None,
        *,
        looks_ahead: bool,
        on_finished: OnFinished,
    ) -> list[Completion]:
        """Finish the groups that this step trains on, and return their responses in order.

        With `looks_ahead`, this also works on the loader's next batches, unless it already has in this step.
        """
        ahead: list[list[Group]] = []
        if looks_ahead and self._step_of_last_round != global_step:
            self._step_of_last_round = global_step
            ahead = self._batches_ahead(global_step)
        if ahead and samplers is not None:
            actors.send_weights(samplers)
            executor = ThreadPoolExecutor(1)
            self._samplers_round = executor.submit(self._make_round(samplers, ahead).run)
            executor.shutdown(wait=False)
            ahead = []

        self.responses |= self._make_round(actors, [due, *ahead]).run(on_finished)
        completions = [completion for group in due for completion in self.responses.pop(group.uid)]
        self.expected_longest = max(len(completion.ids) for completion in completions)
        return completions

    def end_step(self, global_step: int) -> None:
        """Wait for the samplers, so that the step's checkpoint holds their responses, and drop any that it left."""
        if self._samplers_round is not None:
            self.responses |= self._samplers_round.result()
            self._samplers_round = None
        if self._step_of_last_round != global_step:  # a user's loop has not drawn from the loader, which fell behind
            self.responses.clear()
        for draw in range(self.loader.prompts_per_step):
            self.responses.pop(self.loader.group_uid(global_step, draw), None)

    def _batches_ahead(self, global_step: int) -> list[list[Group]]:
        loader = self.loader
        batches = []
        for step, examples in enumerate(loader.peek(global_step, self.max_staleness), start=global_step + 1):
            batch = [
                Group(loader.group_uid(step, draw), loader.requests(step, draw, example.prompt, example))
                for draw, example in enumerate(examples)
            ]
            batches.append(batch)
        return batches

    def _make_round(self, workers: WorkerGroup, batches: Sequence[Sequence[Group]]) -> "_Round":
        """Plan a round that finishes the first of these batches, and gives the others a slice."""
        finishing, *later = batches
        begun = {}
        for batch in batches:
            for group in batch:
                begun[group.uid] = self.responses.get(group.uid, [NOT_BEGUN] * len(group.requests))

        # An even share gets a batch done in its rounds. If the first needs longer, the others may as well use the time.
        slice_tokens = math.ceil(self.expected_longest / len(batches))
        for group in finishing:
            for completion in begun[group.uid]:
                if completion.paused:
                    slice_tokens = max(slice_tokens, self.expected_longest - len(completion.ids))
        # An episode cannot be paused, as its environment lives in a process. It is played whole, in its last round.
        sliced = [group for batch in later for group in batch if not group.prompt.is_multi_turn]
        return _Round(self, workers, begun, finishing, sliced, slice_tokens)

    def state_dict(self) -> dict[str, Any]:
        """Leave out groups with images, an agent's prompts or an environment's objects, which are sampled anew."""
        state = {}
        for uid, group in self.responses.items():
            if all(map(_fits_json, group)):
                state[str(uid)] = [_to_json(completion) for completion in group]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.responses = {uid: list(map(_from_json, group)) for uid, group in state.items()}


class _Round(NamedTuple):
    """One call of the workers, which continues the paused responses of some groups. It may run in another thread."""

    rollout: AsyncRollout
    workers: WorkerGroup
    begun: Mapping[str, list[Completion]]
    finishing: Sequence[Group]
    sliced: Sequence[Group]
    slice_tokens: int

    def run(self, on_finished: OnFinished | None = None) -> Responses:
        """Return the groups' responses after the round. `on_finished` says that `finishing` is trained on next."""
        finishing_uids = {group.uid for group in self.finishing}
        responses = {uid: list(completions) for uid, completions in self.begun.items()}
        rows: list[tuple[Group, int]] = []
        requests = []
        ranks = []
        for group, rank in self._placed_groups():
            for sample, begun in enumerate(self.begun[group.uid]):
                if begun.paused:
                    rows.append((group, sample))
                    requests.append(self._continuation(group.requests[sample], begun, group.uid in finishing_uids))
                    ranks.append(rank)

        def on_completion(index: int, new: Completion) -> None:
            group, sample = rows[index]
            joined = self._join(group.requests[sample], self.begun[group.uid][sample], requests[index], new)
            responses[group.uid][sample] = joined
            if on_finished and group.uid in finishing_uids:
                on_finished(group.uid, joined)

        if requests:
            limit = self.rollout.loader.longest_response
            self.workers.generate(requests, ranks, limit, for_update=bool(on_finished), on_completion=on_completion)
        return {uid: group for uid, group in responses.items() if group[0] is not NOT_BEGUN}

    def _placed_groups(self) -> list[tuple[Group, int]]:
        """Give a rank to each group that has work left, and leave out those whose media have broken."""
        groups = [group for group in (*self.finishing, *self.sliced) if any(r.paused for r in self.begun[group.uid])]
        placed = [(group, group.rank) for group in groups if group.rank is not None]
        unplaced = [group for group in groups if group.rank is None]
        if not unplaced:
            return placed

        # Paused responses are the long ones, and keep a rank busy for the whole round. So they are spread by
        # themselves, and the new groups are spread from the other end.
        paused = [group for group in unplaced if self.begun[group.uid][0] is not NOT_BEGUN]
        new = [group for group in unplaced if self.begun[group.uid][0] is NOT_BEGUN]
        last_rank = self.workers.world_size - 1
        ranks = self.workers.assign_ranks([group.prompt for group in paused])
        ranks += [last_rank - rank for rank in self.workers.assign_ranks([group.prompt for group in new])]
        broken = self.workers.load_media([group.prompt for group in paused + new], ranks)
        for group, rank in zip(paused + new, ranks, strict=True):
            # A group that is left out here finds its broken file again in its step, which counts the failure.
            if not any(media in broken for media in group.prompt.media):
                placed.append((group, rank))
        return placed

    def _continuation(self, whole: Request, begun: Completion, finishes: bool) -> Request:
        """Return the request for a response's next tokens."""
        assert whole.max_new_tokens is not None
        remaining = whole.max_new_tokens - len(begun.ids)
        return replace(
            whole,
            seed=(*whole.seed, len(begun.ids)) if begun.ids else whole.seed,  # the same seed would repeat its noise
            response_ids=tuple(begun.ids),
            max_new_tokens=remaining if finishes else min(remaining, self.slice_tokens),
            trains_next=finishes,
        )

    def _join(self, whole: Request, begun: Completion, request: Request, new: Completion) -> Completion:
        """Append new tokens to a response, and mark it as paused if only its slice has ended."""
        files = self.rollout.files
        ids = begun.ids + new.ids
        length = len(ids)
        truncated = new.truncated
        # The engine has seen only the new tokens, so it misses a stop string that began before them.
        if begun.ids and self.rollout.stop:
            for end in range(len(begun.ids) + 1, len(ids) + 1):
                if ends_in_stop(ids[:end], self.rollout.stop, files.tokenizer.decode):
                    length = end
                    truncated = False
                    break

        assert whole.max_new_tokens is not None
        has_room = length < min(whole.max_new_tokens, files.context - whole.prompt.length)
        return replace(
            new,
            ids=ids[:length],
            log_probs=(begun.log_probs + new.log_probs)[:length],
            mask=(begun.mask + new.mask)[:length],
            truncated=truncated,
            paused=truncated and has_room and not request.trains_next,
        )


def _fits_json(completion: Completion) -> bool:
    has_environment = completion.episode is not None and completion.episode.environment
    return not completion.media and not has_environment and completion.prompt is None


def _to_json(completion: Completion) -> dict[str, Any]:
    episode = completion.episode.as_json() if completion.episode else None
    return vars(completion) | {"episode": episode}


def _from_json(saved: dict[str, Any]) -> Completion:
    episode = Episode.from_json(saved["episode"]) if saved["episode"] else None
    return replace(Completion(**saved), episode=episode, media=(), further_rows=())
