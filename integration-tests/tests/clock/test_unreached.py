"""A sender that the clock does not reach gets exit status 2, and never a verdict."""

import os
import socket
import sys

import pytest

from audit_runner import run_audit, start_process
from harness import wait_until
from runtime_senders import SOURCES, SVIX_SCHEDULE, build_program, write_contract

CHECKS = ("--only", "backoff,exhaustion")
# Each program replaces `time.sleep` of fifo_sender.py.
TIMERFD_SLEEP = """
def sleep(seconds):
    timer = libc.timerfd_create(1, 0)
    libc.timerfd_settime(timer, 0, (ctypes.c_long * 4)(0, 0, int(seconds), 0), None)
    os.read(timer, 8)
"""
RAW_SLEEP = """
def sleep(seconds):
    # A lookup in libc's own handle bypasses the preloaded library.
    libc.nanosleep((ctypes.c_long * 2)(int(seconds), 0), None)
"""
FILE_TIME_SLEEP = """
def read_file_time():
    with tempfile.TemporaryFile() as file:
        return os.fstat(file.fileno()).st_mtime

def sleep(seconds):
    due_at = read_file_time() + seconds
    while read_file_time() < due_at:
        select.select([], [], [], 0.02)
"""


def assert_unreached(audit, cause):
    assert audit.exit_code == 2 and not audit.checks, str(audit)
    assert "the virtual clock does not reach the sender" in audit.stderr, str(audit)
    assert cause in audit.stderr and 'remove clock = "virtual"' in audit.stderr, str(audit)


def write_patched_sender(directory, sleep_source, **arguments):
    (directory / "patched.py").write_text(f"""
import ctypes, os, runpy, select, socket, tempfile, time
libc = ctypes.CDLL("libc.so.6")
{sleep_source}
time.sleep = sleep
runpy.run_path("{SOURCES}/fifo_sender.py", run_name="__main__")
""")
    return write_contract(directory, "start", "python3 patched.py sleep", **arguments)


def test_static_program_is_detected(tmp_path):
    contract = write_contract(tmp_path, "trigger", build_program("static-sender"))
    assert_unreached(run_audit(contract, SCHEDULE=SVIX_SCHEDULE), "statically linked")


def test_cleared_environment_is_detected(tmp_path):
    command = f"env -u LD_PRELOAD python3 {SOURCES}/fifo_sender.py sleep"
    contract = write_contract(tmp_path, "start", command)
    assert_unreached(run_audit(contract, SCHEDULE=SVIX_SCHEDULE), "LD_PRELOAD was cleared")


def test_sender_that_was_started_elsewhere_is_detected(tmp_path):
    # The policy has no retry, so every check would pass without the self-test.
    contract = write_contract(tmp_path, "outcome", "true", tables="[policy]\nmax_attempts = 1")
    command = f"cd {tmp_path} && exec {sys.executable} {SOURCES}/fifo_sender.py sleep"
    with start_process("sh", "-c", command, SCHEDULE=SVIX_SCHEDULE):
        assert_unreached(run_audit(contract), "was not started by Hookproof")


@pytest.mark.parametrize(
    ("source", "cause"),
    [(TIMERFD_SLEEP, "a timerfd"), (RAW_SLEEP, "clock_nanosleep")],
    ids=["timerfd", "raw"],
)
def test_kernel_timer_is_detected(source, cause, tmp_path):
    contract = write_patched_sender(tmp_path, source)
    assert_unreached(run_audit(contract, *CHECKS, SCHEDULE=SVIX_SCHEDULE), cause)


@pytest.mark.parametrize(
    ("seconds", "cause"), [("2", "on time only in real time"), ("300", "no retry followed a step")]
)
def test_other_source_of_time_is_detected(seconds, cause, tmp_path):
    tables = f'[policy]\nschedule = ["{seconds}s"]\n[timing]\nlate = "1s"'
    contract = write_patched_sender(tmp_path, FILE_TIME_SLEEP, tables=tables)
    assert_unreached(run_audit(contract, *CHECKS, SCHEDULE=seconds), cause)


def test_sender_that_never_retries_fails_in_real_time_too(tmp_path):
    command = f"python3 {SOURCES}/fifo_sender.py sleep"
    tables = '[policy]\nschedule = ["500ms", "1h"]'
    contract = write_contract(tmp_path, "start", command, tables=tables)
    audit = run_audit(contract, *CHECKS, SCHEDULE="")
    assert (audit.exit_code, audit.get_checks("failed")) == (1, {"exhaustion"}), str(audit)


def test_no_file_of_the_clock_remains(tmp_path):
    (tmp_path / "temporary").mkdir()
    contract = write_contract(tmp_path, "start", f"python3 {SOURCES}/fifo_sender.py sleep")
    audit = run_audit(
        contract, "--only=backoff", SCHEDULE=SVIX_SCHEDULE, TMPDIR=tmp_path / "temporary"
    )
    assert (audit.exit_code, os.listdir(tmp_path / "temporary")) == (0, []), str(audit)


def test_other_source_of_time_is_detected_by_a_check_without_retries(tmp_path):
    tables = '[policy]\nschedule = ["5m"]'
    contract = write_patched_sender(tmp_path, FILE_TIME_SLEEP, tables=tables)
    audit = run_audit(contract, "--only=stops-on-success", SCHEDULE="300")
    assert_unreached(audit, "no retry followed a step")


@pytest.mark.parametrize("check", ["backoff", "stops-on-success"])
def test_server_that_was_started_elsewhere_is_named(check, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        source = f"sleep = time.sleep\nsocket.create_connection(('127.0.0.1', {port})).close()"
        contract = write_patched_sender(tmp_path, source)
        audit = run_audit(contract, "--only", check, SCHEDULE=SVIX_SCHEDULE)
    assert_unreached(audit, f"{port}, a server that Hookproof did not start")


def test_database_on_a_unix_socket_of_any_name_is_detected(tmp_path):
    source = "sleep = time.sleep\nsocket.socket(socket.AF_UNIX).connect('store')"
    contract = write_patched_sender(tmp_path, source)
    command = f"cd {tmp_path} && exec redis-server --port 0 --unixsocket store --save ''"
    with start_process("sh", "-c", command):
        wait_until(lambda: socket.socket(socket.AF_UNIX).connect_ex(str(tmp_path / "store")) == 0)
        audit = run_audit(contract, "--only=backoff", SCHEDULE=SVIX_SCHEDULE)
    assert_unreached(audit, "a database's Unix socket")


def test_trigger_that_exits_without_a_retry_fails(tmp_path):
    command = (
        'curl -s -H "x-event-id: $HOOKPROOF_EVENT_ID" -d "$HOOKPROOF_PAYLOAD" "$HOOKPROOF_URL"'
    )
    tables = '[policy]\nschedule = ["1h"]\nretry_on = [503]'
    audit = run_audit(write_contract(tmp_path, "trigger", command, tables=tables), *CHECKS)
    assert (audit.exit_code, audit.get_checks("failed")) == (1, {"exhaustion"}), str(audit)
