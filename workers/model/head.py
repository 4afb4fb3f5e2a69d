"""The LM head: from hidden states to log-probs and entropies, a chunk of positions at a time.

The logits of a whole micro-batch, [N, V], would often be the largest tensor of the update, so it is never made.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from orarl.workers.model.transfer import indices_on

MAX_CHUNK_LOGITS = 2**25  # 128 MiB in float32
BANNED_LOGIT = -1e9  # finite, so that 0 * log p stays 0 in the entropy and in its gradient
NUCLEUS_CANDIDATES = 1024  # so many of the likeliest tokens nearly always hold the whole nucleus


@dataclass(frozen=True)
class Distribution:
    """How logits become probabilities. The engine, the actor and the reference model all use the same one.

    The nucleus is what sampling draws from: the `top_k` likeliest tokens, and of their mass the share `top_p`.
    """

    temperature: float = 1.0
    top_p: float = 1.0
    banned: tuple[int, ...] = ()  # ids past the tokenizer's vocabulary, and media placeholders
    top_k: int = 0  # 0 is no limit

    @property
    def cuts(self) -> bool:
        """Whether top-p or top-k makes the nucleus smaller than the vocabulary."""
        return self.top_p < 1 or self.top_k > 0

    def log_softmax(self, logits: Tensor) -> Tensor:  # [N, V]
        """Return float32 log-probs, after the temperature and the ban, and before top-p and top-k."""
        logits = logits.float()
        if self.temperature != 1:
            logits = logits / self.temperature
        if self.banned:
            banned_ids = indices_on(list(self.banned), logits.device)
            logits = logits.index_fill(-1, banned_ids, BANNED_LOGIT)
        return logits.log_softmax(-1)

    def nucleus(self, log_probs: Tensor) -> Tensor:  # [N, V]
        """Return `log_probs` with -inf outside the nucleus. The result is not renormalised."""
        if self.top_k:
            candidates, ids = _likeliest(log_probs, self.top_k)
        else:
            candidates, ids = log_probs.sort(dim=-1, descending=True)
        kept = candidates.masked_fill(~self._in_nucleus(candidates.exp()), -torch.inf)
        return torch.full_like(log_probs, -torch.inf).scatter(-1, ids, kept)

    def nucleus_mass(self, log_probs: Tensor) -> Tensor:  # [N, V] -> [N]
        """Return the probability of the nucleus. Only a row whose nucleus is wide has its whole vocabulary sorted."""
        candidates, _ = _likeliest(log_probs, self.top_k or NUCLEUS_CANDIDATES)
        masses = self._sum_nucleus(candidates.exp())
        if self.top_k:
            return masses
        wide_rows = (masses < self.top_p).nonzero()[:, 0]
        if len(wide_rows):
            masses[wide_rows] = self._sum_nucleus(log_probs[wide_rows].sort(descending=True).values.exp())
        return masses

    def _sum_nucleus(self, sorted_probs: Tensor) -> Tensor:
        return sorted_probs.where(self._in_nucleus(sorted_probs), 0).sum(-1)

    def _in_nucleus(self, sorted_probs: Tensor) -> Tensor:
        """Return which of the candidates, from the likeliest down, are needed to reach `top_p`."""
        mass_before = sorted_probs.cumsum(-1) - sorted_probs
        if self.top_p >= 1:
            return mass_before < torch.inf
        total = sorted_probs.sum(-1, keepdim=True) if self.top_k else 1
        return mass_before < self.top_p * total


def probabilities(log_probs: Tensor) -> Tensor:
    """Return `log_probs.exp()`, without a gradient. On AMD's processors this takes a third of the time."""
    return (log_probs.detach() * math.log2(math.e)).exp2_()


def _likeliest(log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return log_probs.topk(min(count, log_probs.shape[1]))


class Entropy(Enum):
    """Which entropy a forward pass reports."""

    SAMPLE = auto()  # the estimate -log p of the response's token, which costs nothing
    EXACT = auto()
    TRAINED = auto()  # exact, and with a gradient


class Scores(NamedTuple):
    """What the policy says of each response token."""

    log_probs: Tensor  # after the temperature
    top_p_log_probs: Tensor  # renormalised over the nucleus, as the engine has them; no gradient
    entropy: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Scores":
        """Return the scores with `function` applied to each of the three tensors."""
        return Scores._make(function(values) for values in self)


def concatenate_scores(parts: Iterable[Scores]) -> Scores:
    """Join scores along their first axis."""
    return Scores._make(torch.cat(values) for values in zip(*parts, strict=True))


@dataclass(frozen=True)
class Head:
    """The model's output layer, and the soft cap that some models put on its logits."""

    layer: nn.Linear
    softcap: float | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        return apply_softcap(self.layer(hidden), self.softcap)


def apply_softcap(logits: Tensor, softcap: float | None) -> Tensor:
    """Squash the logits smoothly into (-softcap, softcap), if there is a cap."""
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def chunk_rows(vocabulary: int) -> int:
    """Return how many positions have their logits in memory at once."""
    return max(1, MAX_CHUNK_LOGITS // vocabulary)


def _exact_entropy(log_probs: Tensor) -> Tensor:  # [N, V] -> [N]
    return -(log_probs.exp() * log_probs).sum(-1)


def score_tokens(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,  # [N, H]
    targets: Tensor,  # [N]
    vocabulary: int,
    distribution: Distribution,
    entropy: Entropy,
) -> Scores:  # each [N]
    """Score each target token from the hidden state that predicts it, with plain autograd."""

    def score_chunk(hidden_chunk: Tensor, target_chunk: Tensor) -> Scores:
        log_probs = distribution.log_softmax(head(hidden_chunk))  # [chunk, V]
        target_log_probs = log_probs.gather(-1, target_chunk[:, None])[:, 0]

        # A graph that the loss does not use would keep every chunk's logits through the whole backward pass.
        with torch.set_grad_enabled(torch.is_grad_enabled() and entropy is Entropy.TRAINED):
            entropies = -target_log_probs if entropy is Entropy.SAMPLE else _exact_entropy(log_probs)

        # This comes last so that it is not recomputed: a checkpoint stops after the last operation with a gradient.
        top_p_log_probs = target_log_probs.detach()
        if distribution.cuts:
            top_p_log_probs = top_p_log_probs - distribution.nucleus_mass(log_probs.detach()).log()
        return Scores(target_log_probs, top_p_log_probs, entropies)

    rows = chunk_rows(vocabulary)
    hidden_chunks = hidden.split(rows)
    target_chunks = targets.split(rows)
    parts = []
    for hidden_chunk, target_chunk in zip(hidden_chunks[:-1], target_chunks[:-1], strict=True):
        parts.append(checkpoint(score_chunk, hidden_chunk, target_chunk, use_reentrant=False))
    # The backward pass starts with the last chunk, so recomputing that one would save no memory.
    parts.append(score_chunk(hidden_chunks[-1], target_chunks[-1]))
    return concatenate_scores(parts)
