"""Draw tokens from a `Decoder` until every row has ended."""

import math
from collections.abc import Callable, Sequence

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
    if sampling.distribution.top_p < 1:
        log_probs = sampling.distribution.nucleus(log_probs).log_softmax(-1)
    rows, vocabulary = log_probs.shape
    side = math.isqrt(vocabulary - 1) + 1
    grid = F.pad(log_probs, (0, side * side - vocabulary), value=-torch.inf).view(rows, side, side)
    noise = torch.from_numpy(np.stack([generator.gumbel(size=(2, side)) for generator in generators])).float()
    noise = noise.to(logits.device, non_blocking=True)
    block = (grid.exp().sum(-1).log() + noise[:, 0]).argmax(-1)
    tokens = block * side + (grid[torch.arange(rows, device=logits.device), block] + noise[:, 1]).argmax(-1)
    return tokens, log_probs.gather(-1, tokens[:, None])[:, 0]


def sample(
    decoder: Decoder,
    requests: Sequence[Request],
    sampling: Sampling,
    decode: Callable[[list[int]], str],
    check_every: int = 1,
) -> list[Completion]:
    """The host sees the tokens only once in `check_every`; then finished rows leave, and what they ran over is cut."""
    completions = [Completion() for _ in requests]
    generators = [np.random.default_rng(request.seed) for request in requests]
    live, unseen = list(range(len(requests))), []
    for count in range(1, sampling.max_new_tokens + 1):
        tokens, log_probs = draw(decoder.logits, sampling, [generators[row] for row in live])
        unseen.append((tokens, log_probs))
        staying = None
        if count % check_every == 0 or count == sampling.max_new_tokens:
            ids, values = (torch.stack(column, 1).tolist() for column in zip(*unseen, strict=True))
            ended = [
                _extend(completions[row], *new, sampling, decode) for row, *new in zip(live, ids, values, strict=True)
            ]
            unseen = []
            if all(ended):
                break
            if any(ended):
                staying = [index for index, done in enumerate(ended) if not done]
                live, tokens = [live[index] for index in staying], tokens[staying]
        decoder.feed(tokens, staying)
    return completions


def _extend(
    completion: Completion, ids: list[int], values: list[float], sampling: Sampling, decode: Callable[[list[int]], str]
) -> bool:
    """Append tokens up to the one that ends the row, and say whether one did."""
    tail = max((len(text.encode()) for text in sampling.stop), default=0) + 1  # a token is at least one byte
    for token, value in zip(ids, values, strict=True):
        completion.ids.append(token)
        completion.log_probs.append(value)
        if token in sampling.eos_ids or any(text in decode(completion.ids[-tail:]) for text in sampling.stop):
            return True
    completion.truncated = len(completion.ids) >= sampling.max_new_tokens
    return completion.truncated
