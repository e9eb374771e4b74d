"""Starts receivers, and runs the real command on their drill files."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

from harness import FIXTURES, HOOKPROOF, TIMEOUT_SECONDS, wait_until
from report_formats import run_with_reports

RECEIVER_FIXTURES = FIXTURES / "receivers"


@contextmanager
def start_process(directory, name, *command, env=None):
    """Yields the first loopback addresses that `command` prints. Its output goes to NAME.log."""
    log_file = directory / f"{name}.log"
    with log_file.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=directory, env=env)

    def read_addresses():
        assert process.poll() is None, log_file.read_text()
        return re.findall(r"127\.0\.0\.1:\d+", log_file.read_text().rpartition("\n")[0])

    try:
        yield wait_until(read_addresses)
    finally:
        process.kill()
        process.wait()


@contextmanager
def start_reference_receiver(directory, script, *arguments):
    flags = ["--port", "0", "--database", "state.db"]
    command = [sys.executable, RECEIVER_FIXTURES / script, *arguments, *flags]
    with start_process(directory, "receiver", *command) as addresses:
        yield addresses[0]


def run_hookproof(*arguments, env=None):
    command = [HOOKPROOF, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, env=env)


def replace_hook(text, hook, command=None):
    """Returns the drill file `text` with `hook` set to `command`, or removed if that is None."""
    line = f"{hook} = '''{command}'''\n" if command else ""
    return re.sub(rf"(?m)^{hook} = .*\n", lambda _: line, text)


@dataclass
class DrillResult:
    exit_code: int
    checks: dict

    def get_checks(self, status):
        return [name for name, check in self.checks.items() if check["status"] == status]

    def __str__(self):
        checks = [check for check in self.checks.values() if check["status"] != "passed"]
        return "\n".join("{status} {name}: {message}".format(**check) for check in checks)

    def assert_passed(self, skipped, warned=()):
        # Deduplicating by event id alone is correct, and causes this warning. See test_traffic.py.
        warned_checks = [name for name in self.get_checks("warned") if name != "same-change"]
        # This check needs the virtual clock. See tests/clock/test_receivers.py.
        skipped_checks = [name for name in self.get_checks("skipped") if name != "late-redelivery"]
        actual = (self.exit_code, skipped_checks, warned_checks)
        assert actual == (0, list(skipped), list(warned)), str(self)


def run_drill(directory, text, address, *flags, env=None):
    """Runs the drill file `text` against the receiver at `address`."""
    file = directory / "drill.toml"
    file.write_text(re.sub(r"127\.0\.0\.1:\d+", address, text))
    return run_drill_file(file, *flags, env=env)


def run_drill_file(file, *flags, env=None):
    process = run_with_reports([HOOKPROOF, "drill", file, "--format", "json", *flags], env)
    assert process.returncode in (0, 1), process.stderr
    checks = {check["name"]: check for check in json.loads(process.stdout)["checks"]}
    return DrillResult(process.returncode, checks)
