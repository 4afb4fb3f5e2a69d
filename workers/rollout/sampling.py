"""Draw tokens from a `Decoder` until every row has ended."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from orarl.workers.model.policy import Decoder
from orarl.workers.rollout.interface import Completion, Request, Sampling


def draw(logits: Tensor, sampling: Sampling, generators: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor]:
    """One token per row and its log-prob.

    Gumbel-max, first over blocks of the vocabulary and then within one. That needs 2 * sqrt(V) random numbers, and
    unlike a search in the cumulative sum it picks the same token when batching changes the logits' last digits.
    """
    log_probs = sampling.distribution.log_softmax(logits)
    if sampling.greedy:
        best = log_probs.max(-1)
        return best.indices, best.values
    if sampling.distribution.cuts:
        log_probs = sampling.distribution.nucleus(log_probs).log_softmax(-1)
    rows, vocabulary = log_probs.shape
    side = math.isqrt(vocabulary - 1) + 1
    grid = F.pad(log_probs, (0, side * side - vocabulary), value=-torch.inf).view(rows, side, side)
    noise = torch.from_numpy(np.stack([generator.gumbel(size=(2, side)) for generator in generators])).float()
    noise = noise.to(logits.device, non_blocking=True)
    block = (grid.exp().sum(-1).log() + noise[:, 0]).argmax(-1)
    tokens = block * side + (grid[torch.arange(rows, device=logits.device), block] + noise[:, 1]).argmax(-1)
    return tokens, log_probs.gather(-1, tokens[:, None])[:, 0]


@dataclass
class Sample:
    """A turn that is being drawn. After a pause, its request says where it goes on from."""

    request: Request
    limit: int  # of the whole turn
    generator: np.random.Generator
    completion: Completion = field(default_factory=Completion)

    @classmethod
    def of(cls, request: Request, sampling: Sampling) -> "Sample":
        return cls(request, request.limit or sampling.max_new_tokens, np.random.default_rng(request.seed))

    def pause(self, state: Any) -> None:
        ids = tuple(self.completion.ids)
        self.request = replace(self.request, begun=ids, state=state, limit=self.limit - len(ids))


def sample(
    decoder: Decoder,
    samples: Sequence[Sample],
    sampling: Sampling,
    decode: Callable[[list[int]], str],
    check_every: int = 1,
    pause_at: int = 0,
) -> Iterator[list[int]]:
    """Yields the places of the samples that have just ended. When only `pause_at` are left, those are paused.

    The host sees the tokens once in `check_every`. Then finished samples leave, and what they ran over is cut.
    If it sees every token, samples of one prompt share a row of the decoder until their tokens differ.
    """
    live, unseen = list(range(len(samples))), []
    history = decoder.twins if check_every == 1 else live  # equal for samples that agree so far
    slots: list[int] | None = None  # each live sample's row of the decoder, where that is not its own place
    before = [len(own.completion.ids) for own in samples]
    most = max(own.limit - count for own, count in zip(samples, before, strict=True))
    for count in range(1, most + 1):
        logits = decoder.logits if slots is None else decoder.logits[slots]
        tokens, log_probs = draw(logits, sampling, [samples[row].generator for row in live])
        unseen.append((tokens, log_probs))
        if count % check_every and count < most:
            decoder.feed(tokens)
            continue
        ids, values = (torch.stack(column, 1).tolist() for column in zip(*unseen, strict=True))
        unseen = []
        going, states = [], {}
        for i, row in enumerate(live):
            done, slot = samples[row].completion, i if slots is None else slots[i]
            if not _extend(done, ids[i], values[i], samples[row].limit, sampling, decode):
                going.append(i)
            elif samples[row].request.prompt.is_multi_turn:
                if slot not in states:
                    states[slot] = decoder.state(slot, done.ids[:-1])
                done.state = states[slot]
        if len(going) < len(live):
            yield [live[i] for i in sorted(set(range(len(live))) - set(going))]
        if len(going) <= pause_at:
            for i in going:
                fed = samples[live[i]].completion.ids[before[live[i]] : -1]
                samples[live[i]].pause(decoder.state(i if slots is None else slots[i], fed, whole=True))
            break
        branches: dict[Hashable, tuple[int, int]] = {}  # its new row, and the sample that stands for it
        history = [branches.setdefault((history[i], ids[i][0]), (len(branches), i))[0] for i in going]
        leaders = [leader for _, leader in branches.values()]
        parents = leaders if slots is None else [slots[leader] for leader in leaders]
        decoder.feed(tokens[leaders], None if parents == list(range(len(decoder.logits))) else parents)
        live, slots = [live[i] for i in going], cast(list[int], history) if len(leaders) < len(going) else None


def _extend(
    completion: Completion,
    ids: list[int],
    values: list[float],
    limit: int,
    sampling: Sampling,
    decode: Callable[[list[int]], str],
) -> bool:
    """Append tokens up to the one that ends the row, and say whether one did."""
    tail = max((len(text.encode()) for text in sampling.stop), default=0) + 1  # a token is at least one byte
    for token, value in zip(ids, values, strict=True):
        completion.ids.append(token)
        completion.log_probs.append(value)
        if token in sampling.eos_ids or any(text in decode(completion.ids[-tail:]) for text in sampling.stop):
            return True
        if len(completion.ids) >= limit:
            completion.truncated = True
            return True
    return False
