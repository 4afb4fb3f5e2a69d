"""Checks that stop a new run, but not one that an earlier release began, which must still resume."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from orarl.errors import InputError

_waived: ContextVar[list[str] | None] = ContextVar("waived", default=None)


def refuse(message: str) -> None:
    """Raise `InputError`, unless a run of an earlier release is being resumed.

    In that case the message is recorded with the run, and the caller goes on as that release did.
    """
    waived = _waived.get()
    if waived is None:
        raise InputError(message)
    waived.append(message)


@contextmanager
def waiving(enabled: bool) -> Iterator[list[str]]:
    """Within this block, if `enabled`, `refuse` adds its message to the yielded list and returns."""
    waived: list[str] = []
    token = _waived.set(waived if enabled else None)
    try:
        yield waived
    finally:
        _waived.reset(token)
