"""Threads for the blocking reads of the asyncio API."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def create_thread_executor() -> Iterator[ThreadPoolExecutor]:
    """Yields an executor with one thread, and does not wait for that thread on exit.

    The event loop's default executor has few threads, which concurrent waits would exhaust.
    """
    executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="hookproof")
    try:
        yield executor
    finally:
        executor.shutdown(wait=False)
