"""Paths and process helpers that the Python suites share."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[3]
EXAMPLES = ROOT / "integration-tests/examples"
FIXTURES = ROOT / "integration-tests/fixtures"
BIN_DIRECTORY = Path(os.environ.get("HOOKPROOF_BIN_DIR", ROOT / "target/debug"))
HOOKPROOF = BIN_DIRECTORY / "hookproof"
# This bounds every wait, so that a test that hangs fails. No passing test comes close to it.
TIMEOUT_SECONDS = 300

T = TypeVar("T")


def wait_until(condition: Callable[[], T], timeout_seconds: float = 60) -> T:
    """Polls `condition`, and returns its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {timeout_seconds} s"
        time.sleep(0.02)
    return result


@contextmanager
def reserve_port() -> Iterator[int]:
    """Yields a loopback port that the kernel assigns to no other test.

    The socket is bound but never listens, so Linux still lets a server listen on the port.
    """
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]
