"""Tools that behave, and ones that do not. No torch here: tool processes import this."""

import asyncio
import os
import time


def echo(times: int = 1) -> str:
    """Say a word several times."""
    return " ".join(["ho"] * times)


async def wait(seconds: float) -> dict:
    """Sleep, politely."""
    await asyncio.sleep(seconds)
    return {"slept": seconds}


def unruly(how: str) -> str:
    """Do as told."""
    if how == "sleep":
        time.sleep(600)
    if how == "exit":
        os._exit(3)
    if how == "raise":
        raise KeyError("lost")
    return "x" * 10**6 if how == "flood" else how


def untyped(word):
    """No type."""


def undocumented(word: str) -> str:
    return word


def reward(response, episode):
    return 1 / (1 + len(response)) + len(episode.calls) - episode.stopped / 2 + 1


def typed(word: str, count: int, exact: bool, items: list, note: str | None) -> str:
    """Say what came."""
    return repr((word, count, exact, items, note))
