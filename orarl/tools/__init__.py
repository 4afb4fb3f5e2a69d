"""Tools: users' functions, the calls that name them, and how both are written into a chat."""

from orarl.types import Call, Episode, Media, Turn

__all__ = ["Call", "Episode", "Media", "Turn"]
