"""A correct sender fails no check while all cores are busy. AUDIT_RUNS sets the audit count."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from audit_runner import CHECK_COUNT, audit_fixture_sender, run_audit, start_process
from harness import EXAMPLES

AUDIT_COUNT = int(os.environ.get("AUDIT_RUNS", "2"))
# The loop ends when its parent does, so that killing this test leaves no process behind.
BUSY_LOOP = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"
# docs/audit.md allows only the checks that measure a wait to lack a verdict because of stalls.
STALL_SENSITIVE_CHECKS = {
    "backoff",
    "cap",
    "jitter",
    "retry-after-seconds",
    "retry-after-date",
    "retry-after-limit",
}


def audit_builtin_sender():
    return run_audit(EXAMPLES / "contract.toml")


@pytest.mark.parametrize(
    ("audit_sender", "concurrency", "has_wide_windows"),
    [(audit_builtin_sender, 8, False), (audit_fixture_sender, 2, True)],
    ids=["builtin", "external"],
)
def test_correct_sender_fails_no_check_on_busy_machine(audit_sender, concurrency, has_wide_windows):
    with ExitStack() as load:
        for _ in range(os.cpu_count()):
            load.enter_context(start_process("python3", "-c", BUSY_LOOP))
        with ThreadPoolExecutor(concurrency) as pool:
            audits = list(pool.map(lambda _: audit_sender(), range(AUDIT_COUNT)))

    statuses = Counter(check["status"] for audit in audits for check in audit.checks.values())
    passed_count = sum(audit.exit_code == 0 for audit in audits)
    print(f"\n{passed_count} of {AUDIT_COUNT} audits passed; their checks: {dict(statuses)}")
    for audit in audits:
        assert not audit.get_checks("failed"), str(audit)
        unobserved_checks = STALL_SENSITIVE_CHECKS & audit.get_checks("skipped")
        assert audit.exit_code == (2 if unobserved_checks else 0), str(audit)
        assert len(audit.get_passing_checks() | unobserved_checks) == CHECK_COUNT, str(audit)
    if has_wide_windows:
        # Stalls are much shorter than these windows, so they cannot excuse skipping in every run.
        passing_checks = set().union(*(audit.get_passing_checks() for audit in audits))
        assert passing_checks >= STALL_SENSITIVE_CHECKS, "\n".join(map(str, audits))
