"""Tools: users' functions, the calls that name them, and how both are written into a chat."""

from orarl.calls import Call
from orarl.types import Episode, Turn

__all__ = ["Call", "Episode", "Turn"]
