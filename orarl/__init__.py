"""RL post-training that writes each label as one more response in its sampled group."""

import sys

if sys.platform == "win32":  # Ray's workers, vLLM and our signals and file locks need a Unix
    sys.exit("orarl does not run on Windows itself. Install it in WSL, the Windows Subsystem for Linux.")

from orarl.api import Run, generate, score, train
from orarl.errors import InputError, RunError

__all__ = ["InputError", "Run", "RunError", "generate", "score", "train"]
