"""The decode loop of the transformers engine: draw tokens from a `Decoder` until every sample has ended."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from orarl.workers.model.decoders import Decoder
from orarl.workers.model.head import probabilities
from orarl.workers.model.transfer import indices_on, to_device
from orarl.workers.rollout.interface import Completion, Request, Sampling


def draw_tokens(
    logits: Tensor,  # [B, V]
    sampling: Sampling,
    generators: Sequence[np.random.Generator],  # one for each sample
    rows: Tensor | None = None,  # each sample's row of `logits`, where some share one
) -> tuple[Tensor, Tensor]:  # each [samples]
    """Return a token for each sample, and its log-prob.

    This is the Gumbel-max trick in two levels. The vocabulary is laid out as a square, one of its lines is drawn by
    its total probability, and then a token within that line. That takes 2 * sqrt(V) random numbers and not V. Unlike a
    search in the cumulative sum, it picks the same token when batching changes the last digits of the logits.
    """
    if rows is None:
        rows = torch.arange(len(logits), device=logits.device)
    log_probs = sampling.distribution.log_softmax(logits)
    if sampling.greedy:
        best = log_probs.max(-1)
        return best.indices[rows], best.values[rows]
    if sampling.distribution.cuts:
        log_probs = sampling.distribution.nucleus(log_probs).log_softmax(-1)

    vocabulary = log_probs.shape[1]
    side = math.isqrt(vocabulary - 1) + 1
    square = F.pad(log_probs, (0, side * side - vocabulary), value=-torch.inf).view(-1, side, side)
    gumbel = np.stack([generator.gumbel(size=(2, side)) for generator in generators])  # [samples, 2, side]
    noise = to_device(torch.from_numpy(gumbel).float(), logits.device)

    line_log_probs = probabilities(square).sum(-1).log()  # [B, side]
    line = (line_log_probs[rows] + noise[:, 0]).argmax(-1)
    column = (square[rows, line] + noise[:, 1]).argmax(-1)
    tokens = line * side + column
    return tokens, log_probs[rows, tokens]


def ends_in_stop(ids: Sequence[int], stop: Sequence[str], decode: Callable[[list[int]], str]) -> bool:
    """Tell whether the last of these tokens, which held no stop string without it, completes one."""
    if not stop:
        return False
    # A token has at least one byte, so a stop string lies within this many of the last tokens.
    window = max(len(text.encode()) for text in stop) + 1
    tail = decode(list(ids[-window:]))
    return any(text in tail for text in stop)


@dataclass
class Sample:
    """A turn that is being drawn. After a pause, its request says where it continues from."""

    request: Request
    max_tokens: int  # of the whole turn, including what was drawn before a pause
    generator: np.random.Generator
    completion: Completion = field(default_factory=Completion)

    @classmethod
    def of(cls, request: Request, sampling: Sampling) -> "Sample":
        """Return a sample that has no token yet."""
        return cls(request, request.token_limit(sampling), np.random.default_rng(request.seed))

    def extend(
        self, ids: list[int], log_probs: list[float], sampling: Sampling, decode: Callable[[list[int]], str]
    ) -> bool:
        """Append tokens up to the one that ends the turn, and tell whether one did."""
        completion = self.completion
        for token, log_prob in zip(ids, log_probs, strict=True):
            completion.ids.append(token)
            completion.log_probs.append(log_prob)
            if token in sampling.eos_ids or ends_in_stop(completion.ids, sampling.stop + self.request.stop, decode):
                return True
            if len(completion.ids) >= self.max_tokens:
                completion.truncated = True
                return True
        return False

    def pause(self, state: Any) -> None:
        """Rewrite the request, so that a later batch continues this turn from the KV cache `state`."""
        ids = tuple(self.completion.ids)
        self.request = replace(self.request, response_ids=ids, state=state, max_new_tokens=self.max_tokens - len(ids))


def sample(
    decoder: Decoder,
    samples: Sequence[Sample],
    sampling: Sampling,
    decode: Callable[[list[int]], str],
    check_every: int = 1,
    pause_at: int = 0,
) -> Iterator[list[int]]:
    """Decode the samples, which are the decoder's rows. Whenever some end, yield their indices.

    The host reads the tokens only once in `check_every` steps, since that makes it wait for a GPU. Samples that have
    ended then leave the batch, and the tokens past their end are dropped. If it reads every token, samples of one
    prompt share a row of the decoder until their tokens differ.

    Once no more than `pause_at` samples are left, those are paused, so that the caller can batch them with new ones.
    """
    live = list(range(len(samples)))  # A sample's index in this list is its `position`.
    # These are equal for samples that agree so far.
    histories: Sequence[Hashable] = decoder.shares_rows if check_every == 1 else live
    rows = live  # for each position, its row of the decoder
    unread_tokens: list[Tensor] = []
    unread_log_probs: list[Tensor] = []
    start_lengths = [len(item.completion.ids) for item in samples]
    max_steps = max(item.max_tokens - len(item.completion.ids) for item in samples)

    for step in range(1, max_steps + 1):
        shared_rows = indices_on(rows, decoder.logits.device) if len(decoder.logits) < len(live) else None
        generators = [samples[index].generator for index in live]
        tokens, log_probs = draw_tokens(decoder.logits, sampling, generators, shared_rows)
        unread_tokens.append(tokens)
        unread_log_probs.append(log_probs)
        if step % check_every != 0 and step < max_steps:
            decoder.feed(tokens)
            continue

        new_ids = torch.stack(unread_tokens, 1).tolist()  # [live, steps since the last read]
        new_log_probs = torch.stack(unread_log_probs, 1).tolist()
        unread_tokens.clear()
        unread_log_probs.clear()

        running = []  # positions
        ended = []  # indices of samples
        states: dict[int, Any] = {}  # by row
        for position, index in enumerate(live):
            item = samples[index]
            if not item.extend(new_ids[position], new_log_probs[position], sampling, decode):
                running.append(position)
                continue
            ended.append(index)
            if item.request.prompt.is_multi_turn:  # The next turn continues from this one's KV cache.
                row = rows[position]
                if row not in states:
                    states[row] = decoder.state(row, item.completion.ids[:-1])
                item.completion.state = states[row]
        if ended:
            yield ended

        if len(running) <= pause_at:
            for position in running:
                index = live[position]
                fed_ids = samples[index].completion.ids[start_lengths[index] : -1]
                samples[index].pause(decoder.state(rows[position], fed_ids, with_prompt=True))
            return

        branches = _assign_rows(running, histories, new_ids, rows)
        leaders = [positions[0] for positions in branches]
        parent_rows = [rows[position] for position in leaders]
        keeps_all_rows = parent_rows == list(range(len(decoder.logits)))
        decoder.feed(tokens[indices_on(leaders, tokens.device)], None if keeps_all_rows else parent_rows)
        live = [live[position] for positions in branches for position in positions]
        rows = [row for row, positions in enumerate(branches) for _ in positions]
        histories = rows


def _assign_rows(
    running: list[int], histories: Sequence[Hashable], new_ids: list[list[int]], rows: list[int]
) -> list[list[int]]:
    """Give one row of the decoder to all the samples that still agree, and return the positions of each row's samples.

    A row keeps its index if it can, so that its KV cache stays where it is. For example, four samples in the rows
    `0 0 2 3` draw the tokens `5 7 5 5`, and the sample of row 1 has ended. The second sample forks into the free row,
    and the result is `[0] [1] [2] [3]`. Had it drawn 5 too, the last would fill the gap: `[0 1] [3] [2]`.
    """
    positions_by_branch: dict[tuple[Hashable, int], list[int]] = {}
    for position in running:
        branch = (histories[position], new_ids[position][0])
        positions_by_branch.setdefault(branch, []).append(position)

    n_rows = len(positions_by_branch)
    staying: dict[int, list[int]] = {}
    moving = []
    for positions in positions_by_branch.values():
        row = rows[positions[0]]
        if row < n_rows and row not in staying:
            staying[row] = positions
        else:
            moving.append(positions)
    return [staying[row] if row in staying else moving.pop() for row in range(n_rows)]
