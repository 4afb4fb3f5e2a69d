"""The maths, as pure functions `(DataProto, **settings) -> (DataProto, metrics)`. No I/O and no model."""

from orarl.algorithm.advantages import compute_grpo_advantages, compute_opmd_advantages
from orarl.algorithm.correction import correct_orarl_advantages
from orarl.algorithm.maxent import apply_maxent_weights
from orarl.algorithm.objective import LossInputs, term
from orarl.algorithm.oracle_advantages import compute_orarl_advantages
from orarl.algorithm.selection import select_orarl_rollouts

__all__ = [
    "LossInputs",
    "term",
    "apply_maxent_weights",
    "compute_grpo_advantages",
    "compute_opmd_advantages",
    "compute_orarl_advantages",
    "correct_orarl_advantages",
    "select_orarl_rollouts",
]
