"""The settings under `tools.`."""

from dataclasses import dataclass
from typing import Any

from orarl.options import option


@dataclass(frozen=True)
class ToolsConfig:
    """The functions that the model may call, and the limits of an episode."""

    functions: Any = option(
        [], "The tools that every record is offered: file.py:function or an import path, or a list of them."
    )
    max_turns: int = option(5, "The most assistant turns in an episode, including the final one.", ge=2)
    max_turn_tokens: int | None = option(
        None, "The token limit of one turn. If unset, a turn may use all that the episode has left.", ge=1
    )
    max_output_tokens: int = option(512, "A tool's output is cut to this many tokens.", ge=1)
    timeout_s: float = option(10.0, "The time limit of one call. Time in the queue does not count.", gt=0, free=True)
    processes: int = option(
        2, "The processes per rank for sync tools. With 0, they run inline with no time limit.", ge=0, free=True
    )
    concurrency: int = option(32, "The most calls of async tools that a rank has in flight.", ge=1, free=True)
