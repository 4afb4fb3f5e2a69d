"""`rollout=transformers`: sample from the actor's own module, with one prefill per prompt."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from orarl.algorithm.groups import group_rows
from orarl.config.schema import Config
from orarl.data.types import Prompt
from orarl.workers.model.packing import Segment
from orarl.workers.model.padded import PaddedPolicy
from orarl.workers.model.policy import Decoder, SharedPrefixPolicy
from orarl.workers.model.weights import Weights
from orarl.workers.rollout.interface import Completion, Request, Sampling
from orarl.workers.rollout.sampling import sample


class TransformersEngine:
    def __init__(self, weights: Weights, config: Config, decode: Callable[[list[int]], str]) -> None:
        self.weights, self.config, self.decode = weights, config, decode
        self.prefills: list[dict[Hashable, Segment]] = []  # passes that kept their graph, for the update

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self.prefills = []  # the weights themselves are the actor's

    def awake(self, requests: Sequence[Request] = (), for_update: bool = False) -> AbstractContextManager[None]:
        if for_update:
            self._prefill_for_update(requests)
        return self.weights.gathered()

    def _prefill_for_update(self, requests: Sequence[Request]) -> None:
        """Encode as many prompts as `actor.keep_prefill_tokens` allows with their graph, so the update need not."""
        policy = self.weights.policy
        if not isinstance(policy, SharedPrefixPolicy) or self.weights.sharded or not self.config.on_policy:
            return
        room = self.config.actor.keep_prefill_tokens - sum(len(s) for kept in self.prefills for s in kept.values())
        chosen = {}
        for uid, prompt in {request.uid: request.prompt for request in requests}.items():
            if prompt.length <= room:
                chosen[uid], room = prompt, room - prompt.length
        with torch.enable_grad():
            self.prefills += self._encode(policy, chosen)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        policy = self.weights.policy
        # A row that runs past its end spoils a recurrent state, which its next turn would need.
        exact = getattr(policy, "recurrent", False) and any(request.prompt.tools for request in requests)
        check_every = 8 if policy.device.type == "cuda" and not exact else 1
        done: dict[int, Completion] = {}
        for rows in self._batches(requests):
            batch = [requests[row] for row in rows]
            done.update(zip(rows, sample(self._decoder(batch), batch, sampling, self.decode, check_every), strict=True))
        return [done[row] for row in range(len(requests))]

    def _batches(self, requests: Sequence[Request]) -> list[list[int]]:
        """Rows to decode together: whole groups, of similar prompt length."""
        shared = self.weights.policy.shares_prefix
        groups = group_rows(r.uid if shared else (r.uid, r.begun) for r in requests).values()
        limit = self.config.rollout.max_batch_rows if shared else 0
        batches: list[list[int]] = []
        for rows in sorted(groups, key=lambda rows: requests[rows[0]].prompt.length):
            if not batches or len(batches[-1]) + len(rows) > limit:
                batches.append([])
            batches[-1] += rows
        return batches

    def _decoder(self, requests: Sequence[Request]) -> Decoder:
        policy = self.weights.policy
        if isinstance(policy, PaddedPolicy):
            return policy.decoder(requests[0].prompt, requests[0].begun, len(requests))
        assert isinstance(policy, SharedPrefixPolicy)
        if requests[0].begun:
            return policy.decoder(self._catch_up(policy, requests))
        encoded = {uid: segment for kept in self.prefills for uid, segment in kept.items()}
        for segments in self._encode(policy, {r.uid: r.prompt for r in requests if r.uid not in encoded}):
            encoded |= segments
        return policy.decoder([encoded[request.uid] for request in requests])

    def _catch_up(self, policy: SharedPrefixPolicy, requests: Sequence[Request]) -> list[Segment]:
        """Encode only what each request's state lacks: its last sampled token, and what the tool said."""
        keys = [(r.state, r.begun[r.state.start + len(r.state) - r.prompt.length :]) for r in requests]
        segments = {(state, ids): Segment(torch.tensor(ids), state) for state, ids in keys}
        for part in self._passes({key: len(segment) for key, segment in segments.items()}):
            policy.extend([segments[key] for key in part])
        return [segments[key] for key in keys]

    def _encode(self, policy: SharedPrefixPolicy, prompts: dict[Hashable, Prompt]) -> Iterator[dict[Hashable, Segment]]:
        for uids in self._passes({uid: prompt.length for uid, prompt in prompts.items()}):
            yield dict(zip(uids, policy.encode([prompts[uid] for uid in uids]), strict=True))

    def _passes(self, lengths: dict[Any, int]) -> list[list[Any]]:
        """The keys, a micro-batch at a time."""
        passes: list[list[Any]] = []
        room = 0
        for key, length in lengths.items():
            if length > room:
                passes.append([])
                room = self.config.actor.micro_batch_tokens
            passes[-1].append(key)
            room -= length
        return passes
