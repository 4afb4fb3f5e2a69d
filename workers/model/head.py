"""From hidden states to the policy's distribution, a few positions at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

CHUNK_ELEMENTS = 2**25  # logits held at once: 128 MiB
BANNED = -1e9  # a banned id's logit: finite, so that 0 * log p stays 0 in the entropy and its gradient
NUCLEUS_GUESS = 1024  # the likeliest tokens, which nearly always hold a whole nucleus


@dataclass(frozen=True)
class Distribution:
    """How logits become probabilities. Engine, actor and reference all use the same one."""

    temperature: float = 1.0
    top_p: float = 1.0
    banned: tuple[int, ...] = ()  # ids past the tokenizer's vocabulary, and media placeholders
    top_k: int = 0  # 0 is no limit

    @property
    def cuts(self) -> bool:
        """Whether sampling draws from a nucleus: the `top_k` likeliest tokens, and of their mass the share `top_p`."""
        return self.top_p < 1 or self.top_k > 0

    def log_softmax(self, logits: Tensor) -> Tensor:  # [N, V] float32, with no top-p cut
        logits = logits.float()
        if self.temperature != 1:
            logits = logits / self.temperature
        if self.banned:
            logits = logits.index_fill(-1, torch.tensor(self.banned).to(logits.device, non_blocking=True), BANNED)
        return logits.log_softmax(-1)

    def nucleus(self, log_probs: Tensor) -> Tensor:  # [N, V]
        """`log_probs`, with -inf outside it. Not renormalised."""
        ordered, order = self._likeliest(log_probs) if self.top_k else log_probs.sort(dim=-1, descending=True)
        kept = ordered.masked_fill(~self._inside(ordered.exp()), -torch.inf)
        return torch.full_like(log_probs, -torch.inf).scatter(-1, order, kept)

    def _likeliest(self, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        return log_probs.topk(min(self.top_k, log_probs.shape[1]))

    def _inside(self, ordered: Tensor) -> Tensor:
        total = ordered.sum(-1, keepdim=True) if self.top_k else 1
        return ordered.cumsum(-1) - ordered < (self.top_p * total if self.top_p < 1 else torch.inf)

    def nucleus_mass(self, log_probs: Tensor) -> Tensor:  # [N, V] -> [N]
        """The probability that `nucleus` keeps. Only a row with a wide nucleus is sorted whole."""

        def mass(ordered: Tensor) -> Tensor:
            return ordered.where(self._inside(ordered), 0).sum(-1)

        if self.top_k:
            return mass(self._likeliest(log_probs)[0].exp())
        masses = mass(log_probs.topk(min(NUCLEUS_GUESS, log_probs.shape[1])).values.exp())
        if len(wide := (masses < self.top_p).nonzero()[:, 0]):
            masses[wide] = mass(log_probs[wide].sort(descending=True).values.exp())
        return masses


class Entropy(Enum):
    """Which entropy a pass reports."""

    SAMPLE = auto()  # -log p of the token
    EXACT = auto()
    TRAINED = auto()  # exact, with a gradient


class Scores(NamedTuple):
    """What the policy says of each response token."""

    log_probs: Tensor  # after temperature
    top_p_log_probs: Tensor  # renormalised over the nucleus, as the engine has them; no gradient
    entropy: Tensor


@dataclass(frozen=True)
class Head:
    """The output layer, and the cap that some models put on its logits."""

    layer: nn.Linear
    softcap: float | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        return capped(self.layer(hidden), self.softcap)


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def chunk_rows(vocabulary: int) -> int:
    return max(1, CHUNK_ELEMENTS // vocabulary)


def score_tokens(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,  # [N, H]
    targets: Tensor,  # [N]
    vocabulary: int,
    distribution: Distribution,
    entropy: Entropy,
) -> Scores:  # each [N]
    def score(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_probs = distribution.log_softmax(head(hidden))
        chosen = log_probs.gather(-1, targets[:, None])[:, 0]
        # A graph that the loss does not use would keep every chunk's logits through the whole backward pass.
        with torch.set_grad_enabled(torch.is_grad_enabled() and entropy is Entropy.TRAINED):
            spread = -chosen if entropy is Entropy.SAMPLE else -(log_probs.exp() * log_probs).sum(-1)
        # Last, because a recomputation stops after the last operation that has a gradient.
        cut = chosen.detach()
        if distribution.cuts:
            cut = cut - distribution.nucleus_mass(log_probs.detach()).log()
        return chosen, cut, spread

    size = chunk_rows(vocabulary)
    chunks = list(zip(hidden.split(size), targets.split(size), strict=True))
    # All but the last chunk are recomputed in the backward pass, which starts with the last.
    parts = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks[:-1]] + [score(*chunks[-1])]
    return Scores(*(torch.cat(values) for values in zip(*parts, strict=True)))
