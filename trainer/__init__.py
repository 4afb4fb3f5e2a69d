"""The controller: the `Trainer`, the stages of its step, and what it validates, saves and logs."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orarl.trainer.stage import Stage

__all__ = ["Stage"]


def __getattr__(name: str) -> Any:
    """Import `Stage` on first use, so that reading a run folder does not load torch."""
    if name != "Stage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from orarl.trainer.stage import Stage

    return Stage
