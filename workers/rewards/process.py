"""What runs inside a reward process. Functions run on its main thread, where alarms work."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from orarl.runtime.process import serve_parent
from orarl.runtime.redaction import redact_message, remember
from orarl.tasks import get_task
from orarl.workers.rewards.functions import Components, Failure, Response, RewardFunction

PARSING_ERRORS = ValueError, LookupError, AttributeError, TypeError, ArithmeticError, SyntaxError, AssertionError
_functions: dict[str, RewardFunction] = {}


def start(
    parent: int, references: Sequence[str], kwargs: Mapping[str, Any], tasks: Iterable[str], secrets: frozenset[str]
) -> None:
    """Imports happen here, so that they do not count against a call's time limit."""
    serve_parent(parent)
    remember(secrets)
    with suppress(Exception):  # then each call fails instead, and says so
        for name in tasks:
            get_task(name).require()
        _functions.update({reference: RewardFunction(reference, kwargs) for reference in references})


def call(reference: str, answers: Sequence[Response]) -> list[Components | Failure]:
    if reference not in _functions:
        return [Failure("error", "could not be imported in a reward process")] * len(answers)
    return guarded(_functions[reference], answers)


def guarded(function: RewardFunction, answers: Sequence[Response]) -> list[Components | Failure]:
    try:
        return function.read(function(answers), len(answers))
    except (Exception, SystemExit) as error:
        return [raised(error)] * len(answers)


def raised(error: BaseException) -> Failure:
    detail = redact_message(f"raised {type(error).__name__}: {error}")
    return Failure("error", detail, isinstance(error, PARSING_ERRORS))
