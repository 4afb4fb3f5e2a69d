"""Tools: users' functions, the calls that name them, and how both are written into a chat."""

from orarl.data.types import Episode, Turn

__all__ = ["Episode", "Turn"]
