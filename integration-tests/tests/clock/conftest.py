import os
import subprocess

import pytest


@pytest.fixture(autouse=True)
def busy_cores():
    """With CLOCK_BUSY, runs a busy loop on each core during the test."""
    count = os.cpu_count() if "CLOCK_BUSY" in os.environ else 0
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(count)]
    yield
    for loop in loops:
        loop.kill()
        loop.wait()
