"""A method of your own: an estimator, a stage and a loss. Each also works without the others.

orarl train examples/my_method.yaml
"""

import torch
from torch import Tensor
from verl import DataProto

from orarl.algorithm import LossInputs, term


def leave_one_out(rewards: Tensor) -> Tensor:
    """Estimator: a group's rewards [K] to its advantages [K]. The baseline is the mean of the other rows."""
    return rewards - (rewards.sum() - rewards) / (len(rewards) - 1)


def drop_weak_rows(data: DataProto, threshold: float = 0.01) -> tuple[DataProto, dict[str, float]]:
    """Stage: a batch to a new batch and metrics."""
    strong = data.batch["advantages"].abs().amax(dim=1) > threshold
    return data[strong], {"my_method/rows_dropped": float((~strong).sum())}


@term(columns=("advantages",), whole_groups=False)
def weighted_reinforce(inputs: LossInputs, cap: float = 2.0) -> Tensor:
    """Loss: `token_mean` divides by the whole update's tokens, so ranks and micro-batches change nothing."""
    weight = torch.exp(inputs.log_probs - inputs.old_log_probs).clamp(max=cap).detach()
    return inputs.token_mean(-weight * inputs.advantages * inputs.log_probs)
