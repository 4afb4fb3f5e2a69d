"""The objective is a sum of terms. Each says what it needs, and the built-in ones say it as a user's do."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from torch import Tensor

from orarl import plugins
from orarl.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])
Total = Literal["tokens", "rows", "groups"]
# A loss may also return metrics; like the loss itself, they are summed over micro-batches and ranks.
LossOutputs = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """One micro-batch. The totals count the whole update, over all micro-batches and ranks."""

    log_probs: Tensor  # [B, R], with gradient
    old_log_probs: Tensor  # [B, R]
    advantages: Tensor  # [B, R]
    response_mask: Tensor  # [B, R] bool
    is_oracle: Tensor  # [B] bool
    group: Tensor  # [B], equal for the rows of one group
    columns: Mapping[str, Tensor]  # every tensor column of the batch, and `entropy`
    total_tokens: int
    total_rows: int
    total_groups: int
    meta: Mapping[str, Any] = field(default_factory=dict)  # the batch's `meta_info`

    def token_mean(self, values: Tensor) -> Tensor:  # [B, R] -> []
        """This micro-batch's share of the mean of `values` over all loss tokens of the update."""
        return values.where(self.response_mask, 0).sum() / max(1, self.total_tokens)

    def row_sums(self, values: Tensor) -> Tensor:  # [B, R] -> [B]
        return values.where(self.response_mask, 0).sum(1)


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a term must be given. The defaults are safe for any term; the other values let the update do less work."""

    columns: tuple[str, ...] = ()  # `ref_log_probs` is computed for it, and `entropy` gets a gradient
    whole_groups: bool = True  # False if each row's loss stands alone, so that a large group may be split
    skips_zero_advantage: bool = False  # True if a row whose advantages are all 0 adds nothing, and need not be run
    masked: bool = False  # True if it reads no log-prob or entropy outside `response_mask`, so that the head skips them
    aggregation: Total = "tokens"  # the total that it divides by
    importance_weighted: bool = True  # False if it is no policy gradient, so that the engine's gap does not bias it


def term(**needs: Any) -> Callable[[F], F]:
    """Declare what a loss needs, with the fields of `Needs`."""

    def declare(function: F) -> F:
        function.needs = Needs(**needs)  # type: ignore[attr-defined]
        return function

    return declare


@dataclass(frozen=True)
class Term:
    """A loss function with its settings. It goes to the ranks by name, and is loaded there."""

    reference: str
    key: str  # the setting that chose it, for messages
    arguments: Mapping[str, Any] = field(default_factory=dict)
    total: Total | None = None  # where its arguments decide what it divides by

    @cached_property
    def function(self) -> Callable[..., Any]:
        return plugins.load(self.reference, self.key)

    @property
    def needs(self) -> Needs:
        declared = getattr(self.function, "needs", Needs())
        return replace(declared, aggregation=self.total) if self.total else declared

    def __reduce__(self) -> tuple:
        return Term, (self.reference, self.key, self.arguments, self.total)


@dataclass(frozen=True)
class Objective:
    """The terms whose sum is minimised."""

    terms: Sequence[Term]

    @property
    def columns(self) -> set[str]:
        return {column for term in self.terms for column in term.needs.columns}

    @property
    def whole_groups(self) -> bool:
        return any(term.needs.whole_groups for term in self.terms)

    @property
    def skips_zero_advantage(self) -> bool:
        return all(term.needs.skips_zero_advantage for term in self.terms)

    @property
    def masked(self) -> bool:
        return all(term.needs.masked for term in self.terms)

    @property
    def importance_weighted(self) -> bool:
        return any(term.needs.importance_weighted for term in self.terms)

    def __call__(self, inputs: LossInputs, importance: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """The micro-batch's share of the loss, and the terms' metrics.

        `importance` [B, R] scales each log-prob's gradient, so it holds however a term makes its advantages.
        """
        weighted = inputs
        if importance is not None:
            fixed = inputs.log_probs.detach()
            weighted = replace(inputs, log_probs=fixed + importance * (inputs.log_probs - fixed))
        total = inputs.log_probs.new_zeros(())
        metrics: dict[str, Tensor] = {}
        for term in self.terms:
            result = term.function(weighted if term.needs.importance_weighted else inputs, **term.arguments)
            loss, reported = result if isinstance(result, tuple) else (result, {})
            if not isinstance(loss, Tensor) or math.prod(loss.shape) != 1:
                raise InputError(
                    f"{term.key}={term.reference} must return one number as a tensor, or that and metrics."
                )
            # The totals leave out skipped rows, so that metrics are means over the others. The loss counts them again.
            total = total + loss.sum() * inputs.meta.get("computed_share", {}).get(term.needs.aggregation, 1.0)
            metrics |= reported
        return total, metrics
