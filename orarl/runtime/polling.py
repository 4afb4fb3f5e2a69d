"""Wait for a condition by checking it repeatedly."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
INTERVAL_S = 0.5


def poll(read: Callable[[], T], is_ready: Callable[[T], object], timeout_s: float) -> T:
    """Call `read` until its result is ready or the time is up, and return the last result."""
    from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed  # training on text runs without it

    retrying = Retrying(
        retry=retry_if_result(lambda result: not is_ready(result)),
        wait=wait_fixed(INTERVAL_S),
        stop=stop_after_delay(timeout_s),
        retry_error_callback=lambda state: state.outcome.result() if state.outcome else None,
    )
    return retrying(read)
