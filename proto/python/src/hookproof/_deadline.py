"""Ends each wait before the test runner's timeout, which would hide the wait's report."""

import sys

from ._messages import parse_duration
from ._options import Duration

DEFAULT_TIMEOUT_SECONDS = 30
_MIN_TIMEOUT_SECONDS = 0.1
#: A wait ends a fifth of the test's timeout before the test does, but at most this long before.
_MAX_MARGIN_SECONDS = 3


def limit_timeout(timeout: Duration | None) -> float | None:
    """Returns `timeout` in seconds, shortened to the running test's. None is no limit."""
    limits = [] if timeout is None else [parse_duration(timeout).total_seconds()]
    # Importing the plugin would import pytest into programs that do not use it.
    timer = getattr(sys.modules.get("pytest_hookproof"), "running_timer", None)
    # A test outlives its timer under a debugger, for which pytest-timeout suppresses the timeout.
    if timer and timer.get_remaining_seconds() > 0:
        margin_seconds = min(timer.timeout_seconds / 5, _MAX_MARGIN_SECONDS)
        limits.append(max(timer.get_remaining_seconds() - margin_seconds, _MIN_TIMEOUT_SECONDS))
    return min(limits, default=None)


def get_wait_seconds(timeout: Duration | None) -> float:
    """Like `limit_timeout`, but None is the default timeout."""
    return limit_timeout(DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout) or 0
