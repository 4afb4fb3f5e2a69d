"""The maths of RL, as pure functions `(DataProto, **settings) -> (DataProto, metrics)`, with no I/O and no model.

The public names are imported on first use, so that reading `orarl.algorithm.settings` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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

_MODULE_OF = {
    "LossInputs": "objective",
    "term": "objective",
    "apply_maxent_weights": "maxent",
    "compute_grpo_advantages": "advantages",
    "compute_opmd_advantages": "advantages",
    "compute_orarl_advantages": "oracle_advantages",
    "correct_orarl_advantages": "correction",
    "select_orarl_rollouts": "selection",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_MODULE_OF[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
