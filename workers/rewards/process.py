"""What runs inside a reward process. Functions run on its main thread, so they may use alarms."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from orarl import redaction
from orarl.tasks import get_task
from orarl.workers.rewards.conventions import RewardFunction
from orarl.workers.rewards.functions import ERROR, Failure, Outcome, Response

_functions: dict[str, RewardFunction] = {}  # by import path


def initialize(
    import_paths: Sequence[str], kwargs: Mapping[str, Any], tasks: Iterable[str], secrets: frozenset[str]
) -> None:
    """Import the functions and tasks, so that it does not count against the first call's time limit."""
    redaction.register_secrets(secrets)
    with suppress(Exception):  # Each call then fails instead, and reports why.
        for task in tasks:
            get_task(task).require()
        _functions.update({import_path: RewardFunction(import_path, kwargs) for import_path in import_paths})


def score(import_path: str, responses: Sequence[Response]) -> list[Outcome]:
    """Call one of the imported functions, and return an outcome for each response."""
    if import_path not in _functions:
        return [Failure(ERROR, "could not be imported in a reward process")] * len(responses)
    return _functions[import_path].score(responses)
