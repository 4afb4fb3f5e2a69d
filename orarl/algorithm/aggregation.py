"""How the losses of an update's tokens become one number. The modes and their names are verl's `loss_agg_mode`."""

from dataclasses import dataclass

from torch import Tensor

from orarl.algorithm.objective import LossInputs, Total


@dataclass(frozen=True)
class Aggregation:
    """A way to average token losses.

    It divides by counts of the whole update, so the results of all micro-batches add up to the update's loss.
    """

    name: str = "token-mean"
    max_response_tokens: int = 1  # by which `seq-mean-token-sum-norm` divides

    @property
    def total(self) -> Total:
        """The count of the update by which it divides."""
        return "tokens" if self.name == "token-mean" else "rows"

    def __call__(self, inputs: LossInputs, token_losses: Tensor) -> Tensor:  # [B, R] -> []
        """Return this micro-batch's share of the update's loss."""
        if self.name == "token-mean":
            return inputs.token_mean(token_losses)

        if self.name == "seq-mean-token-mean":
            row_losses = inputs.row_means(token_losses)
        elif self.name == "seq-mean-token-sum":
            row_losses = inputs.row_sums(token_losses)
        elif self.name == "seq-mean-token-sum-norm":
            row_losses = inputs.row_sums(token_losses) / self.max_response_tokens
        else:
            raise ValueError(f"aggregation={self.name} is unknown.")
        return row_losses.sum() / inputs.total_rows


TOKEN_MEAN = Aggregation()
