"""How the losses of an update's tokens become one number. The names are verl's."""

from dataclasses import dataclass

from torch import Tensor

from orarl.algorithm.objective import LossInputs, Total


@dataclass(frozen=True)
class Aggregation:
    """Gives a micro-batch's share. The counts cover the whole update, so the split changes nothing."""

    name: str = "token-mean"
    token_limit: int = 1  # of a reply

    @property
    def total(self) -> Total:
        return "tokens" if self.name == "token-mean" else "rows"

    def __call__(self, inputs: LossInputs, losses: Tensor) -> Tensor:  # [B, R] -> []
        if self.name == "token-mean":
            return inputs.token_mean(losses)
        divisors: dict[str, Tensor | int] = {
            "seq-mean-token-mean": inputs.response_mask.sum(1).clamp(min=1),
            "seq-mean-token-sum": 1,
            "seq-mean-token-sum-norm": self.token_limit,
        }
        return (inputs.row_sums(losses) / divisors[self.name]).sum() / inputs.total_rows


TOKEN_MEAN = Aggregation()
