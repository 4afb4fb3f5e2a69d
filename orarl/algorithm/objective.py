"""The objective is a sum of loss terms. Each declares what it needs, and the built-in ones do so as a user's would."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from torch import Tensor

from orarl import plugins
from orarl.errors import InputError

LossFunction = TypeVar("LossFunction", bound=Callable[..., Any])
Total = Literal["tokens", "rows", "groups"]
# A loss and its metrics. Like the loss itself, the metrics are summed over micro-batches and ranks.
LossOutputs = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """One micro-batch, as a loss function sees it.

    The totals count the whole update, over all micro-batches and ranks. A loss that divides by them gives the same
    gradient however the update is split.
    """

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
        """Return this micro-batch's share of the mean of `values` over all loss tokens of the update."""
        return values.where(self.response_mask, 0).sum() / max(1, self.total_tokens)

    def row_sums(self, values: Tensor) -> Tensor:  # [B, R] -> [B]
        """Return the sum of `values` over each row's loss tokens."""
        return values.where(self.response_mask, 0).sum(1)

    def row_means(self, values: Tensor) -> Tensor:  # [B, R] -> [B]
        """Return the mean of `values` over each row's loss tokens, or 0 for a row that has none."""
        return self.row_sums(values) / self.response_mask.sum(1).clamp(min=1)


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a term must be given. The defaults are safe for any term, and the other values let the update do less."""

    # The columns that it reads. `ref_log_probs` is then computed, and `entropy` gets a gradient.
    columns: tuple[str, ...] = ()
    # False if each row's loss stands alone, so that a large group may be split over micro-batches.
    whole_groups: bool = True
    # True if a row whose advantages are all 0 adds nothing, and so need not be computed.
    skips_zero_advantage: bool = False
    # True if it reads no log-prob or entropy outside `response_mask`, so that the LM head can skip those tokens.
    masked: bool = False
    # The total by which it divides.
    aggregation: Total = "tokens"
    # False if it is not a policy gradient, so that a gap between the engine and the actor does not bias it.
    importance_weighted: bool = True


def term(**needs: Any) -> Callable[[LossFunction], LossFunction]:
    """Return a decorator that declares what a loss function needs. The keywords are the fields of `Needs`."""

    def declare(function: LossFunction) -> LossFunction:
        function.needs = Needs(**needs)  # type: ignore[attr-defined]
        return function

    return declare


@dataclass(frozen=True)
class Term:
    """A loss function with its arguments. It is sent to the workers by its import path, and loaded there."""

    import_path: str
    config_key: str  # the setting that chose it, for messages
    arguments: Mapping[str, Any] = field(default_factory=dict)
    total: Total | None = None  # replaces the declared `aggregation`, where an argument decides that

    @cached_property
    def function(self) -> Callable[..., Any]:
        """The loss function."""
        return plugins.load(self.import_path, self.config_key)

    @property
    def needs(self) -> Needs:
        """What the function declared, or the safe defaults."""
        declared = getattr(self.function, "needs", Needs())
        return declared if self.total is None else replace(declared, aggregation=self.total)

    def __call__(self, inputs: LossInputs) -> LossOutputs:
        """Return the function's loss as a scalar, and its metrics."""
        result = self.function(inputs, **self.arguments)
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(
                f"{self.config_key}={self.import_path} must return one number as a tensor, or that and metrics."
            )
        return loss.sum(), metrics

    def __reduce__(self) -> tuple:
        # This leaves out the cached function, which a worker could not unpickle from a user's file.
        return Term, (self.import_path, self.config_key, self.arguments, self.total)


@dataclass(frozen=True)
class Objective:
    """The terms whose sum is minimised. Its properties combine the terms' `Needs`."""

    terms: Sequence[Term]

    @property
    def columns(self) -> set[str]:
        """The columns that any term reads."""
        return {column for term in self.terms for column in term.needs.columns}

    @property
    def whole_groups(self) -> bool:
        """Whether a group must stay in one micro-batch."""
        return any(term.needs.whole_groups for term in self.terms)

    @property
    def skips_zero_advantage(self) -> bool:
        """Whether rows of zero advantage may be left out of the update."""
        return all(term.needs.skips_zero_advantage for term in self.terms)

    @property
    def masked(self) -> bool:
        """Whether tokens outside `response_mask` may be left unscored."""
        return all(term.needs.masked for term in self.terms)

    @property
    def importance_weighted(self) -> bool:
        """Whether importance weights apply to any term."""
        return any(term.needs.importance_weighted for term in self.terms)

    def __call__(self, inputs: LossInputs, importance: Tensor | None = None) -> LossOutputs:
        """Return the micro-batch's share of the loss, and the terms' metrics.

        `importance` [B, R] scales the gradient of each log-prob and leaves its value alone. So it applies to any term,
        however that term makes its advantages.
        """
        weighted_inputs = inputs
        if importance is not None:
            detached = inputs.log_probs.detach()
            weighted_inputs = replace(inputs, log_probs=detached + importance * (inputs.log_probs - detached))

        # The totals leave out rows that were skipped for their zero advantage, so that metrics are means over the
        # others. The loss must count them, so it is multiplied by the share of each total that was computed.
        computed_share = inputs.meta.get("computed_share", {})
        total_loss = inputs.log_probs.new_zeros(())
        metrics: dict[str, Tensor] = {}
        for term in self.terms:
            loss, term_metrics = term(weighted_inputs if term.needs.importance_weighted else inputs)
            total_loss = total_loss + loss * computed_share.get(term.needs.aggregation, 1.0)
            metrics |= term_metrics
        return total_loss, metrics
