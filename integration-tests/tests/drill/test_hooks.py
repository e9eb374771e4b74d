"""Tests hooks that differ from those in the reference drill files."""

import os
import signal
import subprocess
import sys
import urllib.request

from drill_runner import (
    RECEIVER_FIXTURES,
    replace_hook,
    run_drill,
    run_hookproof,
    start_reference_receiver,
)
from harness import reserve_port, wait_until

BILLING = (RECEIVER_FIXTURES / "billing.toml").read_text()
PROVISIONING = (RECEIVER_FIXTURES / "provisioning.toml").read_text()


def test_receiver_restarted_in_background_is_awaited_and_outlives_drill(tmp_path):
    # The reservation keeps other tests off the port while the receiver is down.
    with reserve_port() as port:
        receiver = (
            f"'{sys.executable}' '{RECEIVER_FIXTURES}/billing.py' --port {port} --database db"
        )
        start_command = f"(sleep 0.3; exec {receiver}) & echo $! > pid"
        subprocess.run(["sh", "-c", f"exec >log 2>&1; {start_command}"], cwd=tmp_path, check=True)
        try:
            wait_until(lambda: "http" in (tmp_path / "log").read_text())
            text = replace_hook(BILLING, "restart", f"kill -9 $(cat pid); {start_command}")
            run_drill(tmp_path, text, f"127.0.0.1:{port}", "--only=crash-recovery").assert_passed(
                []
            )
            urllib.request.urlopen(f"http://127.0.0.1:{port}/test/drain/none", b"").close()
        finally:
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)


def test_crash_recovery_is_skipped_if_restart_hook_kills_nothing(tmp_path):
    with start_reference_receiver(tmp_path, "billing.py") as address:
        text = replace_hook(BILLING, "restart", "true")
        drill = run_drill(tmp_path, text, address, "--only=accepts-valid,crash-recovery")
    drill.assert_passed(["crash-recovery"])
    assert "outlived hooks.restart" in str(drill)


def test_crash_recovery_is_skipped_if_no_handler_reaches_point(tmp_path):
    with start_reference_receiver(tmp_path, "billing.py") as address:
        text = BILLING.replace("after-commit", "after-notify")
        drill = run_drill(tmp_path, text, address, "--only=accepts-valid,crash-recovery")
    drill.assert_passed(["crash-recovery"])
    assert "no crash took place at after-notify" in str(drill)


def test_interrupted_drill_releases_paused_handler(tmp_path):
    write_hook_arguments = 'echo "$HOOKPROOF_EVENT_ID $HOOKPROOF_POINT" >'
    text = replace_hook(BILLING, "held", f"{write_hook_arguments} held; kill -INT $PPID; sleep 60")
    text = replace_hook(text, "release", f"{write_hook_arguments} released")
    with start_reference_receiver(tmp_path, "billing.py") as address:
        (tmp_path / "drill.toml").write_text(text.replace("127.0.0.1:3000", address))
        result = run_hookproof("drill", tmp_path / "drill.toml", "--only=late-completion")
    assert result.returncode == 128 + signal.SIGINT, result.stderr
    assert (tmp_path / "released").read_text() == (tmp_path / "held").read_text()


def test_background_receiver_is_evaluated_without_drain_hook(tmp_path):
    text = replace_hook(replace_hook(PROVISIONING, "drain"), "restart")
    with start_reference_receiver(tmp_path, "provisioning.py") as address:
        drill = run_drill(tmp_path, text, address)
    assert drill.exit_code == 0, str(drill)
    with start_reference_receiver(tmp_path, "bugs.py", "trusts-id-header") as address:
        drill = run_drill(tmp_path, text, address, "--only=unsigned-id,duplicate,ordering")
    assert drill.get_checks("failed") == ["unsigned-id"], str(drill)
