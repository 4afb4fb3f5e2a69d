"""RL post-training that writes each label as one more response in its sampled group."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":  # Ray's workers, vLLM and our signals and file locks need a Unix
    sys.exit("orarl does not run on Windows itself. Install it in WSL, the Windows Subsystem for Linux.")

from orarl.errors import InputError, RunError

if TYPE_CHECKING:
    from orarl.api.calls import generate, score, train
    from orarl.api.run import Run
    from orarl.api.trainer import Trainer

__all__ = ["InputError", "Run", "RunError", "Trainer", "generate", "score", "train"]

# Each is imported on first use, so that a reward process or `--help` loads none of them.
_MODULES = {"Run": "run", "Trainer": "trainer", "generate": "calls", "score": "calls", "train": "calls"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"orarl.api.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
