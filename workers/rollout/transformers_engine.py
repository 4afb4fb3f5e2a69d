"""`rollout=transformers`: sample from the actor's own module, with one prefill per prompt."""

import time
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast
from weakref import WeakValueDictionary

import torch

from orarl.algorithm.groups import group_rows
from orarl.algorithm.prefix_groups import families
from orarl.types import Prompt
from orarl.workers.microbatches import plan, savings
from orarl.workers.model.packing import Segment
from orarl.workers.model.padded import PaddedPolicy
from orarl.workers.model.policy import Decoder, SharedPrefixPolicy
from orarl.workers.prefills import Pass
from orarl.workers.rollout.interface import Completion, Engine, Request, Sampling
from orarl.workers.rollout.sampling import Sample, sample

LEAST_GRACE_S = 0.05


class TransformersEngine(Engine):
    """Our own engine. Rows leave its batch as they end. Greedy ones that wait join it once half have left."""

    is_actor = True

    @contextmanager
    def awake(self, sampling: Sampling, requests: Sequence[Request] = (), for_update: bool = False) -> Iterator[None]:
        self.sampling = sampling
        self.waiting: dict[int, Request] = {}
        self.running: Iterator[list[tuple[int, Completion]]] | None = None
        self.encoded = WeakValueDictionary[Prompt, Segment]()  # for as long as an episode goes on from one
        self.began, self.grace, self.due = 0.0, 0.0, 0.0
        if for_update:
            self._prefill_for_update([request.prompt for request in requests])
        try:
            with self.weights.gathered():
                yield
        finally:
            self.waiting, self.running = {}, None

    @property
    def patience(self) -> float | None:
        return 0 if self.running else max(0, self.due - time.monotonic()) if self.waiting else None

    def submit(self, ticket: int, request: Request) -> None:
        if not self.waiting:  # a small batch costs nearly as much as a large one, so others get a moment to join
            self.due = time.monotonic() + max(LEAST_GRACE_S, self.grace)
        self.waiting[ticket] = request

    def collect(self, expecting: bool) -> list[tuple[int, Completion]] | None:
        if self.running is None:
            if not self.waiting or (expecting and self.patience):
                return [] if expecting else None
            self.running, self.waiting = self._generate(dict(sorted(self.waiting.items()))), {}
            self.began = time.monotonic()
        if not (ended := next(self.running, [])):
            self.running, self.grace = None, (time.monotonic() - self.began) / 2
        return ended

    def _prefill_for_update(self, prompts: Sequence[Prompt]) -> None:
        """Encode as many prompts as the cache has room for with their graph, so that the update need not."""
        policy, cache = self.weights.policy, self.setup.prefills
        if not isinstance(policy, SharedPrefixPolicy):
            return
        chosen = cache.choose(prompts, self.setup.budgets.budget, self.setup.budgets.most_kept_tokens)
        with torch.enable_grad():
            cache.passes.extend(self._encode(policy, chosen))

    @torch.no_grad()
    def _generate(self, by_ticket: dict[int, Request]) -> Iterator[list[tuple[int, Completion]]]:
        policy, samples = (
            self.weights.policy,
            {ticket: Sample.of(request, self.sampling) for ticket, request in by_ticket.items()},
        )
        acts = any(request.prompt.is_multi_turn for request in by_ticket.values())
        # A row that runs past its end spoils a recurrent state, which its next turn would need.
        check_every = 1 if acts and getattr(policy, "recurrent", False) else policy.backend.check_every
        refills = self.sampling.greedy and policy.shares_prefix and not acts
        while samples:
            tickets = list(samples)
            first, *others = self._batches([samples[ticket].request for ticket in tickets])
            for rows in [first] if refills else [first, *others]:
                batch, pause_at = [samples[tickets[row]] for row in rows], len(rows) // 2 * bool(refills and others)
                decoder = self._decoder([own.request for own in batch])
                for ended in sample(
                    decoder, batch, self.sampling, self.setup.files.tokenizer.decode, check_every, pause_at
                ):
                    yield [(tickets[rows[place]], samples.pop(tickets[rows[place]]).completion) for place in ended]
                del decoder

    def _batches(self, requests: Sequence[Request]) -> list[list[int]]:
        """Rows to decode together: those of a prompt and its kin, and others of similar length, as memory allows."""
        shared = self.weights.policy.shares_prefix
        # A paused reply has its own copy of its prompt, and goes on first.
        paused = [[row] for row, r in enumerate(requests) if r.state is not None and not r.prompt.is_multi_turn]
        fresh = [r.state is None or r.prompt.is_multi_turn for r in requests]
        groups = group_rows((r.prompt if shared else r.whole for r in requests), fresh)
        related = sorted(families(cast(Iterable[Prompt], groups)), key=lambda family: family.prompts[0].length)
        batches: list[list[list[int]]] = []
        for rows in (*paused, *(groups[prompt] for family in related for prompt in family.prompts)):
            size = self._most_rows(requests, rows)  # many records may have one prompt
            for part in (rows[start : start + size] for start in range(0, len(rows), size)):
                if not (batches and shared and self._fit(requests, [*batches[-1], part])):
                    batches.append([])
                batches[-1].append(part)
        return [[row for part in batch for row in part] for batch in batches]

    def _most_rows(self, requests: Sequence[Request], rows: list[int]) -> int:
        return 1 + bisect(range(2, len(rows) + 1), False, key=lambda count: not self._fit(requests, [rows[:count]]))

    def _fit(self, requests: Sequence[Request], parts: list[list[int]]) -> bool:
        """Whether these rows, by prompt, can all run to their limit. Every lane is as long as the longest."""
        rows = [requests[row] for part in parts for row in part]
        prompt = max(request.prompt.length for request in rows)
        reply = max(len(request.begun) + self._limit(request) for request in rows)
        few = len(rows) <= min(self.setup.settings.max_batch_rows, self.sampling.most_rows or len(rows))
        return few and self.setup.budgets.decodes(len(parts), max(map(len, parts)), (prompt, reply))

    def _limit(self, request: Request) -> int:
        return request.limit or self.sampling.max_new_tokens

    def _decoder(self, requests: Sequence[Request]) -> Decoder:
        policy, new_tokens = self.weights.policy, max(map(self._limit, requests))
        if isinstance(policy, PaddedPolicy):
            return policy.decoder(requests[0].whole, len(requests))
        assert isinstance(policy, SharedPrefixPolicy)
        known, fresh = {**self.encoded, **self.setup.prefills.segments()}, dict[Prompt, Segment]()
        for segments in self._encode(policy, [r.prompt for r in requests if r.state is None and r.prompt not in known]):
            fresh |= segments
        self.encoded.update({prompt: segment for prompt, segment in fresh.items() if prompt.is_multi_turn})
        spent = {
            segment for prompt, segment in fresh.items() if not prompt.is_multi_turn
        }  # no later turn goes on from them
        known |= fresh
        states = [known[request.prompt] if request.state is None else request.state for request in requests]
        return policy.decoder(self._catch_up(policy, requests, states), new_tokens, spent)

    def _catch_up(
        self, policy: SharedPrefixPolicy, requests: Sequence[Request], states: list[Segment]
    ) -> list[Segment]:
        """Encode only what each request's state lacks: its last sampled token, and what it was told."""
        keys = [(state, request.begun, request.media) for state, request in zip(states, requests, strict=True)]
        lacking = {key: request for key, request in zip(keys, requests, strict=True) if request.begun}
        segments = {key: policy.continuation(request.whole, key[0]) for key, request in lacking.items()}
        for part in self._passes({key: len(segment) for key, segment in segments.items()}):
            policy.extend([segments[key] for key in part])
        return [segments.get(key, key[0]) for key in keys]

    def _encode(self, policy: SharedPrefixPolicy, prompts: Sequence[Prompt]) -> Iterator[Pass]:
        kin = savings(prompts, self.setup.budgets.budget)
        for part in self._passes({prompt: prompt.length for prompt in kin}, kin):
            yield dict(zip(part, policy.encode(part), strict=True))

    def _passes(self, lengths: dict[Any, int], kin: Any = None) -> list[list[Any]]:
        """The keys, a micro-batch at a time."""
        budget, groups = self.setup.budgets.budget, {key: [0] for key in lengths}
        return list(map(list, plan(groups, lengths, [0], budget=budget, shared=True, whole_groups=True, kin=kin)))
