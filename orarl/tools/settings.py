"""The settings under `tools.`."""

from dataclasses import dataclass
from typing import Any

from orarl.options import option


@dataclass(frozen=True)
class ToolsConfig:
    """The functions that the model may call, and the limits of an episode."""

    functions: Any = option([], "file.py:function or an import path, or a list: offered to every row.")
    max_turns: int = option(5, "Assistant turns in an episode, the final one included.", ge=2)
    max_turn_tokens: int | None = option(None, "Token limit of one turn; unset is what the episode has left.", ge=1)
    max_output_tokens: int = option(512, "A tool's output is cut to this.", ge=1)
    timeout_s: float = option(10.0, "Time limit of one call, without its time in the queue.", gt=0, free=True)
    processes: int = option(2, "Processes per rank for sync tools; 0 runs them inline, with no limit.", ge=0, free=True)
    concurrency: int = option(32, "Calls of async tools in flight at once, per rank.", ge=1, free=True)
