"""Tests `[receiver] start`, and the `redaction` check that reads its output."""

import base64
import json
import sys

import pytest

from drill_runner import RECEIVER_FIXTURES, DrillResult, run_hookproof

BILLING = (RECEIVER_FIXTURES / "billing.toml").read_text().partition("[hooks]")[0]
SECRET = "example-old"


def build_command(script):
    return f"'{sys.executable}' '{RECEIVER_FIXTURES}'/{script} --port $PORT --database db"


def run_managed_drill(directory, start, check):
    text = BILLING.replace(":3000", ":{{port}}").replace("[probe]", '[probe]\ntimeout = "2s"')
    (directory / "drill.toml").write_text(f"{text}[receiver]\nstart = {json.dumps(start)}\n")
    return run_hookproof("drill", directory / "drill.toml", "--format=json", f"--only={check}")


def parse_result(process):
    checks = {check["name"]: check for check in json.loads(process.stdout)["checks"]}
    return DrillResult(process.returncode, checks)


@pytest.mark.parametrize("check", ["crash-recovery", "redaction"])
def test_correct_receiver_passes_with_no_hook(tmp_path, check):
    drill = parse_result(run_managed_drill(tmp_path, build_command("billing.py"), check))
    assert (drill.exit_code, drill.get_checks("passed")) == (0, [check]), str(drill)


def test_crash_reveals_claims_in_memory_and_report_has_output(tmp_path):
    start = f"echo starting; {build_command('bugs.py claims-in-memory')}"
    process = run_managed_drill(tmp_path, start, "crash-recovery")
    assert parse_result(process).get_checks("failed") == ["crash-recovery"]
    assert "receiver.start ran and printed" in process.stdout and "starting" in process.stdout


def test_exit_is_reported_with_masked_output(tmp_path):
    process = run_managed_drill(tmp_path, f"echo no database {SECRET}; exit 3", "duplicate")
    assert process.returncode == 2 and "no database ***" in process.stderr, process.stderr


@pytest.mark.parametrize(
    "form",
    [SECRET, "example-retired", SECRET.encode().hex(), base64.b64encode(SECRET.encode()).decode()],
)
def test_printed_secret_fails_and_is_not_shown(tmp_path, form):
    start = f"echo key={form}; {build_command('billing.py')}"
    process = run_managed_drill(tmp_path, start, "redaction")
    assert parse_result(process).get_checks("failed") == ["redaction"]
    assert form.rstrip("=") not in process.stdout + process.stderr


def test_printed_payload_warns(tmp_path):
    (tmp_path / "verbose.py").write_text(
        "from billing import BillingReceiver\n"
        "class Verbose(BillingReceiver):\n"
        "    def parse_event(self, body):\n"
        "        print(body)\n"
        "        return super().parse_event(body)\n"
        "Verbose.main()\n"
    )
    start = f"PYTHONPATH='{RECEIVER_FIXTURES}' '{sys.executable}' verbose.py"
    process = run_managed_drill(tmp_path, f"{start} --port $PORT --database db", "redaction")
    parse_result(process).assert_passed([], warned=["redaction"])
