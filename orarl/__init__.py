"""RL post-training that writes each label as one more response in its sampled group."""

from orarl.api import Run, generate, score, train
from orarl.errors import InputError, RunError

__all__ = ["InputError", "Run", "RunError", "generate", "score", "train"]
