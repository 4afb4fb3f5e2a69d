"""`rollout=transformers`: sample from the actor's module itself, with one prefill per prompt."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast
from weakref import WeakValueDictionary

import torch

from orarl.algorithm.prefix_groups import find_prefix_groups
from orarl.runtime.grouping import group_rows
from orarl.types import Prompt
from orarl.workers.backends.reference import StepContext
from orarl.workers.microbatches import plan_micro_batches, prefix_savings
from orarl.workers.model.decoders import Decoder
from orarl.workers.model.packing import Segment
from orarl.workers.model.padded import PaddedPolicy
from orarl.workers.model.policy import SharedPrefixPolicy
from orarl.workers.rollout.graph_check import can_use_graphs
from orarl.workers.rollout.interface import Completion, Engine, EngineSetup, Request, Sampling
from orarl.workers.rollout.sampling import Sample, sample

MIN_BATCHING_DELAY_S = 0.05


class TransformersEngine(Engine):
    """Decodes the waiting requests in batches that fit in memory. A row leaves its batch when it ends.

    A small batch costs nearly as much as a large one. So while tool calls are pending, a request waits for others to
    join it, for up to half as long as the last round of decoding took.
    """

    is_actor = True

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        self.uses_graphs = can_use_graphs(self.weights, setup.files.family)

    def __str__(self) -> str:
        return "our own engine, in CUDA graphs" if self.uses_graphs else "our own engine"

    @contextmanager
    def awake(self, sampling: Sampling, requests: Sequence[Request] = (), for_update: bool = False) -> Iterator[None]:
        self.sampling = sampling
        self.waiting: dict[int, Request] = {}
        self.round: Iterator[list[tuple[int, Completion]]] | None = None  # decodes all that were waiting at its start
        self.round_started_at = 0.0
        self.next_round_at = 0.0
        self.batching_delay_s = MIN_BATCHING_DELAY_S
        # A prompt's KV cache stays here for as long as the state of some episode refers to it.
        self.episode_prompts = WeakValueDictionary[Prompt, Segment]()
        self.step_context: StepContext | None = None  # it may hold copies of the weights
        self.capture = self.weights.policy.backend.graph_capture() if self.uses_graphs else None
        if for_update:
            self._prefill_for_update([request.prompt for request in requests if request.trains_next])
        try:
            with self.weights.gathered():
                yield
        finally:
            self.waiting = {}
            self.round = None
            self.step_context = None
            self.capture = None

    @property
    def poll_timeout_s(self) -> float | None:
        if self.round is not None:
            return 0
        if self.waiting:
            return max(0, self.next_round_at - time.monotonic())
        return None

    def submit(self, request_id: int, request: Request) -> None:
        if not self.waiting:
            self.next_round_at = time.monotonic() + self.batching_delay_s
        self.waiting[request_id] = request

    def collect(self, expect_more: bool) -> list[tuple[int, Completion]] | None:
        if self.round is None:
            if not self.waiting:
                return [] if expect_more else None
            if expect_more and time.monotonic() < self.next_round_at:
                return []
            self.round = self._generate(dict(sorted(self.waiting.items())))
            self.round_started_at = time.monotonic()
            self.waiting = {}
        ended = next(self.round, [])
        if not ended:
            self.round = None
            round_s = time.monotonic() - self.round_started_at
            self.batching_delay_s = max(MIN_BATCHING_DELAY_S, round_s / 2)
        return ended

    def _prefill_for_update(self, prompts: Sequence[Prompt]) -> None:
        """Prefill as many prompts as the cache has room for with their autograd graph, so that the update need not."""
        policy = self.weights.policy
        if not isinstance(policy, SharedPrefixPolicy):
            return
        cache = self.setup.prefills
        chosen = cache.choose(prompts, self.setup.memory.budget, self.setup.memory.max_kept_tokens)
        with torch.enable_grad():
            cache.micro_batches.extend(self._prefill(policy.encode, chosen))

    @torch.no_grad()
    def _generate(self, requests: dict[int, Request]) -> Iterator[list[tuple[int, Completion]]]:
        """Decode these requests, and yield their turns as they end.

        Greedy decoding refills its batch: once half the rows have left, the rest are paused, and are batched again with
        those that have not begun.
        """
        policy = self.weights.policy
        unfinished = {request_id: Sample.of(request, self.sampling) for request_id, request in requests.items()}
        is_multi_turn = any(request.prompt.is_multi_turn for request in requests.values())
        check_every = policy.backend.check_every
        if is_multi_turn and policy.recurrent:
            check_every = 1  # A row that runs past its end would spoil the recurrent state that its next turn needs.
        refills = self.sampling.greedy and policy.shares_prefix and not is_multi_turn

        while unfinished:
            request_ids = list(unfinished)
            batches = self._plan_batches([item.request for item in unfinished.values()])
            pause_at = 0
            if refills and len(batches) > 1:
                batches = batches[:1]
                pause_at = len(batches[0]) // 2
            for rows in batches:
                batch_ids = [request_ids[row] for row in rows]
                yield from self._decode_batch(batch_ids, unfinished, check_every, pause_at)

    def _decode_batch(
        self, request_ids: list[int], unfinished: dict[int, Sample], check_every: int, pause_at: int
    ) -> Iterator[list[tuple[int, Completion]]]:
        """Yield the turns of one batch as they end, and remove them from `unfinished`."""
        samples = [unfinished[request_id] for request_id in request_ids]
        decoder = self._make_decoder([item.request for item in samples])
        decode = self.setup.files.tokenizer.decode
        for indices in sample(decoder, samples, self.sampling, decode, check_every, pause_at):
            ended_ids = [request_ids[index] for index in indices]
            yield [(request_id, unfinished.pop(request_id).completion) for request_id in ended_ids]

    def _plan_batches(self, requests: Sequence[Request]) -> list[list[int]]:
        """Split the requests' indices into batches that fit in memory. On the padded path, each has one context."""
        shares_prefix = self.weights.policy.shares_prefix
        batches: list[list[list[int]]] = []  # Each batch is a list of groups, whose rows share a prompt.
        for rows in self._group_by_prompt(requests):
            size = self._max_group_size(requests, rows)  # Many records may have the same prompt.
            for start in range(0, len(rows), size):
                group = rows[start : start + size]
                if batches and shares_prefix and self._fits(requests, [*batches[-1], group]):
                    batches[-1].append(group)
                else:
                    batches.append([group])
        return [[row for group in batch for row in group] for batch in batches]

    def _group_by_prompt(self, requests: Sequence[Request]) -> list[list[int]]:
        """Return the rows of each prompt, in the order in which they should be batched.

        Paused samples come first, each alone, since each holds a copy of its prompt. Then come the prefix groups from
        short to long, so that a batch holds prompts that share a prefix, or else have similar lengths.
        """
        is_paused = [request.state is not None and not request.prompt.is_multi_turn for request in requests]
        groups = [[row] for row in range(len(requests)) if is_paused[row]]

        shares_prefix = self.weights.policy.shares_prefix
        prompts = (request.prompt if shares_prefix else request.context for request in requests)
        rows_by_prompt = group_rows(prompts, [not paused for paused in is_paused])
        prefix_groups = find_prefix_groups(cast(Iterable[Prompt], rows_by_prompt))
        for prefix_group in sorted(prefix_groups, key=lambda group: group.prompts[0].length):
            groups += [rows_by_prompt[prompt] for prompt in prefix_group.prompts]
        return groups

    def _max_group_size(self, requests: Sequence[Request], rows: list[int]) -> int:
        """Return how many of a prompt's rows fit in one batch. It is at least 1."""
        larger_sizes = range(2, len(rows) + 1)
        fitting = bisect_left(larger_sizes, True, key=lambda size: not self._fits(requests, [rows[:size]]))
        return 1 + fitting

    def _fits(self, requests: Sequence[Request], groups: list[list[int]]) -> bool:
        """Tell whether these groups can all run to their limits. Each group's KV cache is as large as the largest."""
        batch = [requests[row] for group in groups for row in group]
        max_rows = self.setup.settings.max_batch_rows
        if self.sampling.max_batch_rows:
            max_rows = min(max_rows, self.sampling.max_batch_rows)
        if len(batch) > max_rows:
            return False
        prompt_tokens = max(request.prompt.length for request in batch)
        response_tokens = max(len(request.response_ids) + request.token_limit(self.sampling) for request in batch)
        largest_group = max(len(group) for group in groups)
        return self.setup.memory.can_decode(len(groups), largest_group, (prompt_tokens, response_tokens))

    def _make_decoder(self, requests: Sequence[Request]) -> Decoder:
        """Compute what the requests' KV caches lack, and return a decoder with one row for each request."""
        policy = self.weights.policy
        if isinstance(policy, PaddedPolicy):
            return policy.decoder(requests[0].context, len(requests))
        assert isinstance(policy, SharedPrefixPolicy)

        prefilled = {**self.episode_prompts, **self.setup.prefills.segments()}
        missing = [request.prompt for request in requests if request.state is None and request.prompt not in prefilled]
        disposable = set()  # No later turn continues from these, so the decoder may free them once it has a copy.
        # A row holds all that follows the prefix which it shares. So a prompt with several rows is made that prefix.
        has_single_rows = len(set(missing)) == len(missing) and not any(prompt.is_multi_turn for prompt in missing)
        for segments in self._prefill(policy.encode_as_tree if has_single_rows else policy.encode, missing):
            for prompt, segment in segments.items():
                prefilled[prompt] = segment
                if prompt.is_multi_turn:
                    self.episode_prompts[prompt] = segment
                else:
                    disposable.update(segment.path)

        states = [prefilled[request.prompt] if request.state is None else request.state for request in requests]
        max_new_tokens = max(request.token_limit(self.sampling) for request in requests)
        starts = self._extend_states(policy, requests, states)
        self.step_context = self.step_context or policy.prepare_decoding()
        return policy.decoder(starts, max_new_tokens, self.step_context, disposable, self.capture)

    def _extend_states(
        self, policy: SharedPrefixPolicy, requests: Sequence[Request], states: list[Segment]
    ) -> list[Segment]:
        """Compute the tokens that each state lacks: the last one that was sampled, and any observation after it.

        Requests with the same state and the same response so far share the result.
        """
        keys = [(state, request.response_ids, request.media) for state, request in zip(states, requests, strict=True)]
        continuations: dict[Any, Segment] = {}
        for key, state, request in zip(keys, states, requests, strict=True):
            if request.response_ids and key not in continuations:
                continuations[key] = policy.continuation(request.context, state)
        lengths = {key: len(segment) for key, segment in continuations.items()}
        for micro_batch in self._micro_batches(lengths):
            policy.extend([continuations[key] for key in micro_batch])
        return [continuations.get(key, state) for key, state in zip(keys, states, strict=True)]

    def _prefill(
        self, encode: Callable[[Sequence[Prompt]], list[Segment]], prompts: Sequence[Prompt]
    ) -> Iterator[dict[Prompt, Segment]]:
        """Compute each distinct prompt's KV cache, and yield them a micro-batch at a time."""
        savings = prefix_savings(prompts, self.setup.memory.budget)
        lengths = {prompt: prompt.length for prompt in savings}
        for micro_batch in self._micro_batches(lengths, savings):
            yield dict(zip(micro_batch, encode(micro_batch), strict=True))

    def _micro_batches(self, lengths: dict[Any, int], savings: Any = None) -> list[list[Any]]:
        """Split the keys of `lengths` into micro-batches, as the update would split prompts with empty responses."""
        groups = {key: [0] for key in lengths}  # Every group has only row 0, whose response has 0 tokens.
        budget = self.setup.memory.budget
        planned = plan_micro_batches(
            groups, lengths, [0], budget=budget, shared=True, whole_groups=True, savings_by_uid=savings
        )
        return [list(micro_batch) for micro_batch in planned]
