"""Retries with stamina, logged at INFO on this package's logger."""

import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stamina.instrumentation import RetryDetails, RetryHook

_NAME_PREFIX = "corpuscle: "
_logger = logging.getLogger(__name__)


def call_with_retries[T](
    operation: Callable[[], T], *, name: str, attempts: int, get_delay: Callable[[BaseException, int], float | None]
) -> T:
    """Return the result of `operation`, or raise its last error.

    Args:
        operation: The function to call. Its retried errors are logged, so they must contain no document text.
        name: Describes the operation in the log.
        attempts: The maximum number of calls.
        get_delay: Maps an error and the attempt number, starting at 1, to the seconds to wait, or to None to raise it.
    """
    import stamina  # here, so that commands that make no request do not load it

    def get_backoff(error: BaseException) -> bool | float:
        if (delay := get_delay(error, attempt.num)) is None:
            return False
        _install_retry_hook()
        return delay

    for attempt in stamina.retry_context(get_backoff, attempts=attempts, timeout=None, name=_NAME_PREFIX + name):
        with attempt:
            result = operation()
    return result


def _log_retry(details: RetryDetails) -> None:
    if details.name.startswith(_NAME_PREFIX):
        name = details.name.removeprefix(_NAME_PREFIX)
        message = "%s failed in attempt %d (%s); retrying in %.2f s"
        _logger.info(message, name, details.retry_num, details.caused_by, details.wait_for)


def _exclude_own_retries(hook: RetryHook) -> RetryHook:
    return lambda details: None if details.name.startswith(_NAME_PREFIX) else hook(details)


@functools.cache
def _install_retry_hook() -> None:
    """Replace stamina's warning for this package's retries. Its hooks are global, so other callers keep theirs."""
    from stamina.instrumentation import get_on_retry_hooks, set_on_retry_hooks

    set_on_retry_hooks([_log_retry, *map(_exclude_own_retries, get_on_retry_hooks())])
