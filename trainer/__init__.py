"""The controller: the step, the loop around it, validation, checkpoints and logs."""

from orarl.trainer.stage import Stage

__all__ = ["Stage"]
