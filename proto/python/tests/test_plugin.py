"""Runs pytest as a user does: in a separate directory, with the installed package."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from hookproof import Client, Daemons, Hookproof, HookproofError

#: The disabled plugins would only slow each start.
PYTEST_COMMAND = [sys.executable, "-m", "pytest", "-q"] + [
    f"-pno:{plugin}" for plugin in ("cacheprovider", "asyncio", "anyio")
]
DELIVERY_TEST_SOURCE = """
def test_it(hookproof):
    hookproof.send(hookproof.inbox(), b"{}", event_id="from-pytest").assert_delivered()
"""


def capture_stdout(command, **options):
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, timeout=120, check=False, **options
    ).stdout


def run_pytest(directory, test_source, *arguments, **variables):
    (directory / "test_it.py").write_text(test_source)
    env = os.environ | variables
    return capture_stdout([*PYTEST_COMMAND, *arguments], cwd=directory, env=env)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    return capture_stdout(["ps", "-o", "state=", "-p", pid]).strip()[:1] not in ("", "Z")


def test_binary_is_found_without_path_and_proxy_is_ignored(tmp_path):
    result = run_pytest(tmp_path, DELIVERY_TEST_SOURCE, PATH="", grpc_proxy="http://127.0.0.1:0")
    assert "1 passed" in result


def test_failure_shows_report_without_kit_stack_frames(tmp_path):
    result = run_pytest(tmp_path, DELIVERY_TEST_SOURCE.replace("inbox()", "inbox(400)"))
    assert "outcome-mismatch" in result
    assert "site-packages" not in result


def test_pytest_timeout_shortens_waits(tmp_path):
    source = """
import pytest
from hookproof._deadline import get_wait_seconds

@pytest.mark.timeout(100)
def test_with_timeout(hookproof):
    assert 50 < get_wait_seconds("1h") <= 97

def test_without_timeout():
    assert get_wait_seconds("1h") == 3600

@pytest.fixture
def delivery(hookproof):
    return hookproof.send(hookproof.inbox(503), b"{}", base_delay="1h")

@pytest.mark.timeout(10, func_only=True)
def test_fails(delivery):
    delivery.assert_delivered()
"""
    result = run_pytest(tmp_path, source)
    assert "1 failed, 2 passed" in result
    assert "AssertionError: INCONCLUSIVE" in result


def test_close_does_not_wait_for_forked_child():
    daemons = Daemons.start()
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,))
    child.start()
    try:
        daemons.close()
        assert child.is_alive()
    finally:
        child.kill()
        child.join()


def test_close_in_forked_child_leaves_resources_of_parent():
    with Hookproof() as hookproof:
        inbox = hookproof.inbox()
        child = multiprocessing.get_context("fork").Process(target=hookproof.close)
        child.start()
        child.join()
        assert child.exitcode == 0
        assert inbox.attempts() == []


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_killing_pytest_stops_daemons_and_removes_store(tmp_path, workers, signal_number):
    (tmp_path / "test_it.py").write_text(
        "import os, pathlib\n"
        "def test_it(hookproof):\n"
        "    pathlib.Path('pid').write_text(str(os.getpid()))\n"
        "    list(hookproof.inbox().events(timeout='100s'))\n"
    )
    env = os.environ | {"TMPDIR": str(tmp_path)}
    pid_file = tmp_path / "pid"
    with subprocess.Popen([*PYTEST_COMMAND, "-n", workers], cwd=tmp_path, env=env) as process:
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        (daemon_pid,) = capture_stdout(["pgrep", "-P", pid_file.read_text()]).split()
        assert list(tmp_path.glob("hookproof-*"))
        process.send_signal(signal_number)
    wait_until(lambda: not is_running(daemon_pid))
    assert not list(tmp_path.glob("hookproof-*"))


@pytest.fixture(scope="module")
def secure_daemon_env(tmp_path_factory):
    """Starts both daemons with a token and TLS, and yields the variables that join them."""
    directory = tmp_path_factory.mktemp("daemons")
    (directory / "token").write_bytes(b"\xef\xbb\xbfan-example-token-for-tests\r\n")
    subprocess.run(
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out ca.pem -subj /CN=localhost "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        shell=True,
        cwd=directory,
        check=True,
    )
    with ExitStack() as stack:

        def start_daemon(role, flags):
            program = Path(os.environ["HOOKPROOF_BIN_DIR"], f"hookproof-{role}")
            flags += " --listen 127.0.0.1:0 --token-file token --tls-cert ca.pem --tls-key key.pem"
            daemon = subprocess.Popen(
                [program, *flags.split()], cwd=directory, stdout=subprocess.PIPE
            )
            stack.enter_context(daemon)
            stack.callback(daemon.kill)
            return json.loads(daemon.stdout.readline())["grpc"]

        sender = start_daemon("sender", "--data-dir store --allow-net loopback")
        sender_flags = f"--sender {sender} --sender-token-file token --sender-ca-file ca.pem"
        yield {
            "HOOKPROOF_SENDER": sender,
            "HOOKPROOF_VERIFIER": start_daemon(
                "verifier", f"--http-listen 127.0.0.1:0 {sender_flags}"
            ),
            "HOOKPROOF_TOKEN_FILE": str(directory / "token"),
            "HOOKPROOF_CA_FILE": str(directory / "ca.pem"),
        }


def test_fixture_joins_daemons_with_token_and_tls(tmp_path, secure_daemon_env):
    assert "1 passed" in run_pytest(tmp_path, DELIVERY_TEST_SOURCE, **secure_daemon_env)
    sender, verifier, token_file, ca_file = secure_daemon_env.values()
    with Daemons(f"https://{sender}", verifier, token_file=token_file, ca_file=ca_file) as daemons:
        assert len(Hookproof(daemons).deliveries(event_id="from-pytest")) == 1
    with Client(sender, token_file=token_file, ca_file=ca_file) as client:
        assert client.publish("acme", "paid", b"{}").delivery_ids == []


@pytest.mark.parametrize("variable", ["HOOKPROOF_TOKEN_FILE", "HOOKPROOF_CA_FILE"])
def test_connection_error_names_missing_variable(secure_daemon_env, monkeypatch, variable):
    for name, value in (secure_daemon_env | {variable: ""}).items():
        monkeypatch.setenv(name, value)
    with Hookproof() as hookproof, pytest.raises(HookproofError, match=variable):
        hookproof.inbox()


def test_start_raises_if_binary_exits(monkeypatch):
    monkeypatch.setenv("HOOKPROOF_BINARY", shutil.which("false"))
    with pytest.raises(HookproofError, match="exited with status 1"):
        Daemons.start()


@pytest.mark.parametrize(
    ("bug", "test"),
    [
        ("signature-unchecked", "changed_after_signing"),
        ("no-freshness-check", "stale"),
        ("no-deduplication", "duplicate_is_acknowledged"),
        ("claim-after-processing", "five_copies"),
        ("no-version-guard", "late_older_event"),
        ("claim-kept-after-failure", "failure_is_reported"),
        ("200-on-failure", "failure_is_reported"),
    ],
)
def test_receiver_example_detects_bug(bug, test):
    example = Path(__file__).parents[3] / "integration-tests/examples/python"
    command = [*PYTEST_COMMAND, example, "-k", f"genuine or {test}"]
    env = os.environ | {"BILLING_BUG": bug}
    assert "1 failed, 1 passed" in capture_stdout(command, env=env)
