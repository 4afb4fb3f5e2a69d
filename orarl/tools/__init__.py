"""Tools: Python functions that the model may call during an episode."""

from orarl.types import Call, Episode, Media, Turn

__all__ = ["Call", "Episode", "Media", "Turn"]
