"""Unmodified programs in seven languages are audited on a schedule of 27 hours.

CLOCK_RUNS is the number of audits that each correct sender must pass.
"""

import os
import re

import pytest

from audit_runner import run_audit
from runtime_senders import SENDERS, SHORT_SCHEDULE, SVIX_SCHEDULE, write_runtime_contract

RUN_COUNT = int(os.environ.get("CLOCK_RUNS", "1"))
# The other senders differ from one of these only in how they wait.
FULLY_AUDITED = {"python-sleep", "node", "ruby", "java", "rust", "shell", "go"}
PROMISED_CHECKS = {"stops-on-success", "backoff", "exhaustion", "retryable-statuses", "timeout"}


@pytest.mark.parametrize("run_index", range(RUN_COUNT))
@pytest.mark.parametrize("name", SENDERS)
def test_correct_sender_passes(name, run_index, tmp_path):
    checks = PROMISED_CHECKS if name in FULLY_AUDITED else {"backoff"}
    flags = [] if name in FULLY_AUDITED else ["--only", "backoff"]
    audit = run_audit(write_runtime_contract(tmp_path, name), *flags, SCHEDULE=SVIX_SCHEDULE)
    assert audit.exit_code == 0 and audit.get_passing_checks() >= checks, str(audit)


@pytest.mark.parametrize("name", ["python-poll", "node", "java", "shell", "go"])
def test_one_short_wait_fails_backoff(name, tmp_path):
    contract = write_runtime_contract(tmp_path, name)
    audit = run_audit(contract, "--only", "backoff,exhaustion", SCHEDULE=SHORT_SCHEDULE)
    assert (audit.exit_code, audit.get_checks("failed")) == (1, {"backoff"}), str(audit)
    assert re.match(r"attempt 7 came 9h .* early", audit.checks["backoff"]["message"]), str(audit)


@pytest.mark.parametrize(
    ("schedule", "failed_check"),
    [
        ("5 300 1800 7200 18000 37000 36000", "backoff"),
        ("5 300 1800 7200 18000 35999 36000", "backoff"),
        ("5 300 1800 7200 18000 36001 36000", "backoff"),
        ("5 300 1800 7200 18000 36000", "exhaustion"),
        ("5 300 1800 7200 18000 36000 36000 36000", "exhaustion"),
        ("5 300 1800 7200 18000 36000 36000 80000", "exhaustion"),
    ],
)
def test_wrong_schedule_fails_its_check(schedule, failed_check, tmp_path):
    contract = write_runtime_contract(tmp_path, "python-sleep")
    audit = run_audit(contract, "--only", "backoff,exhaustion", SCHEDULE=schedule)
    assert (audit.exit_code, audit.get_checks("failed")) == (1, {failed_check}), str(audit)


@pytest.mark.parametrize(("jitter_ratio", "exit_code"), [("0.1", 0), ("0", 1)])
def test_jitter_is_sampled_in_a_wait_that_the_poll_does_not_hide(jitter_ratio, exit_code, tmp_path):
    tables = '[policy]\npreset = "svix"\njitter_ratio = 0.1\n[timing]\nlate = "2s"'
    contract = write_runtime_contract(tmp_path, "go", tables=tables)
    variables = {"SCHEDULE": SVIX_SCHEDULE, "POLL_INTERVAL": "1s", "JITTER_RATIO": jitter_ratio}
    audit = run_audit(contract, "--only=jitter", **variables)
    assert audit.exit_code == exit_code, str(audit)


def test_report_states_the_clock_and_the_resolution(tmp_path):
    contract = write_runtime_contract(tmp_path, "go")
    report = tmp_path / "report.html"
    audit = run_audit(contract, "--only=backoff", "--html", report, SCHEDULE=SHORT_SCHEDULE)
    assert "clock   virtual" in audit.stderr
    assert re.search(r"the wait may be up to 1h.* shorter", audit.checks["backoff"]["message"])
    details = audit.checks["backoff"]["details"]
    assert "observed (virtual time)" in details and "(to within 1h" in details
    assert re.search("All times are virtual. .* measured to within .* 1h", report.read_text())
