"""Errors whose message is the whole story. Commands print them without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from orarl.runtime.redaction import redact, redact_message


class InputError(ValueError):
    """A setting, file or row is wrong. The message names it, its value and the fix."""


class RunError(RuntimeError):
    """A run that started well cannot go on. Its finished checkpoints are intact."""


class Stopped(Exception):
    """A signal asked the run to stop, which saves first. Commands exit with 128 plus the signal's number."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number, self.exit_code = number, 128 + number


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def brief(value: object, limit: int = 80) -> str:
    """`repr`, cut to fit in a message. Secrets go first, as the start of one would no longer be known."""
    text = redact(repr(value))
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """Text for a terminal, with its control codes spelled out and no secret."""
    text = redact_message(text)
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


@contextmanager
def saving(path: object) -> Iterator[None]:
    """A write that fails inside ends the run with one message."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot save {path}: {error}. Earlier checkpoints are intact. Free some space or lower "
            "trainer.keep_last, then run the same command to resume."
        ) from error
