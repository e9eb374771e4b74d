"""The pytest fixtures. They import gRPC lazily, so that a run that uses none starts faster."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from hookproof import AsyncHookproof, Daemons, Hookproof


@dataclass(frozen=True)
class TimeoutTimer:
    """pytest-timeout's timer. It reads a clock that freezegun and time-machine leave running."""

    timeout_seconds: float
    start_time: float

    def get_remaining_seconds(self) -> float:
        return self.start_time + self.timeout_seconds - os.times().elapsed


#: The kit reads this, to end each wait while the test can still show its report.
running_timer: TimeoutTimer | None = None


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(settings: Any) -> None:
    global running_timer
    running_timer = TimeoutTimer(settings.timeout, os.times().elapsed)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_cancel_timer() -> None:
    global running_timer
    running_timer = None


@pytest.fixture(scope="session")
def hookproof_daemons() -> Iterator[Daemons]:
    """Joins the daemons at HOOKPROOF_SENDER and HOOKPROOF_VERIFIER, or else starts both."""
    from hookproof import Daemons

    with Daemons.join_or_start() as daemons:
        yield daemons


@pytest.fixture
def hookproof(hookproof_daemons: Daemons) -> Iterator[Hookproof]:
    """Creates inboxes, sends webhooks and asserts outcomes. Cleans up after the test."""
    from hookproof import Hookproof

    with Hookproof(hookproof_daemons) as kit:
        yield kit


@pytest.fixture
def async_hookproof(hookproof_daemons: Daemons) -> Iterator[AsyncHookproof]:
    """Like `hookproof`, for asyncio. It works on the event loop of any pytest plugin."""
    import asyncio

    from hookproof import AsyncHookproof

    kit = AsyncHookproof(hookproof_daemons)
    yield kit
    # `asyncio.run` would unset the current event loop, which a plugin may still need.
    with closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(kit.close())
