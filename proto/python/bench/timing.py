"""Times this kit for the benchmark: `timing.py BYTES ATTEMPTS RUNS` prints median milliseconds."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable

from hookproof import Daemons, Hookproof


def measure_median_ms(run_count: int, operation: Callable[[], object]) -> float:
    def measure_once() -> float:
        start = time.perf_counter()
        operation()
        return (time.perf_counter() - start) * 1000

    return statistics.median(measure_once() for _ in range(run_count))


def run_delivery_test(daemons: Daemons, payload: bytes, attempt_count: int) -> None:
    with Hookproof(daemons) as hookproof:
        inbox = hookproof.inbox(*[500] * (attempt_count - 1), 200)
        hookproof.send(
            inbox, payload, max_attempts=attempt_count, schedule=["0s"]
        ).assert_delivered()


def start_and_deliver() -> None:
    with Daemons.start() as daemons:
        run_delivery_test(daemons, b"{}", 1)


def main() -> None:
    payload_bytes, attempt_count, run_count = map(int, sys.argv[1:])
    payload = os.urandom(payload_bytes)
    with Daemons.start() as daemons:
        test_ms = measure_median_ms(
            run_count, lambda: run_delivery_test(daemons, payload, attempt_count)
        )
    print(json.dumps({"test": test_ms, "start": measure_median_ms(5, start_and_deliver)}))


if __name__ == "__main__":
    main()
