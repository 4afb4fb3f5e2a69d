"""Errors whose message says all that a user needs, so that commands print them without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from orarl.redaction import redact, redact_message

SIGNAL_EXIT_BASE = 128  # by the shells' convention, a signal's exit code is this plus its number


class InputError(ValueError):
    """A setting, file or row is wrong. The message names it, its value and the fix."""


class RunError(RuntimeError):
    """A run that started well cannot go on. Its finished checkpoints are intact."""


class Stopped(Exception):
    """A signal asked the run to stop, and the run has saved."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number
        self.exit_code = SIGNAL_EXIT_BASE + number


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the nearest choice, or an empty string if none is near."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def brief(value: object, limit: int = 80) -> str:
    """Return `repr(value)` without secrets, cut to `limit` characters."""
    text = redact(repr(value))  # before the cut, as half a secret would not be recognised
    if len(text) <= limit:
        return text
    return text[: limit - len("...")] + "..."


def printable(text: str) -> str:
    """Return a text that is safe for a terminal: it has no secrets, and its control codes are escaped."""
    return "".join(map(_escape_control_code, redact_message(text)))


def _escape_control_code(character: str) -> str:
    if character.isprintable() or character in "\n\t":
        return character
    return character.encode("unicode_escape").decode()


@contextmanager
def saving(path: object) -> Iterator[None]:
    """Turn a failed write to a run's folder into a `RunError` that says how to resume."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot save {path}: {error}. Earlier checkpoints are intact. Free some space or lower "
            "trainer.keep_last, then run the same command to resume."
        ) from error
