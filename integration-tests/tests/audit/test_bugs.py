"""A single audit detects each bug of fixtures/senders/sender.py, in the check that covers it."""

import pytest

from audit_runner import CHECK_COUNT, audit_fixture_sender
from bug_findings import assert_finding_explains_bug
from sender import BUGS

# For each bug, the first check must fail and the others may fail.
EXPECTED_FAILURES = {
    "no-backoff": ["backoff"],
    "linear-growth": ["backoff"],
    "cap-ignored": ["cap"],
    "one-attempt-too-many": ["exhaustion"],
    "one-attempt-too-few": ["exhaustion"],
    "retries-400": ["permanent-statuses"],
    "retries-204": ["stops-on-success"],
    "drops-429": ["retryable-statuses"],
    "jitter-absent": ["jitter"],
    "jitter-same-for-all": ["jitter"],
    "jitter-too-wide": ["jitter"],
    "retry-after-ignored": ["retry-after-seconds", "retry-after-date"],
    "retry-after-in-milliseconds": ["retry-after-seconds"],
    "dates-ignored": ["retry-after-date"],
    "no-timeout": ["timeout"],
    "drops-on-reset": ["connection-loss"],
    "body-changes": ["payload-stable"],
    "id-changes": ["payload-stable"],
    "stale-signature": ["signature"],
    "secret-not-decoded": ["signature"],
    "follows-redirects": ["redirect"],
    "redirect-is-success": ["redirect"],
    "counter-shared-by-url": ["isolation"],
    "dead-letter-missing": ["dead-letter"],
    "dead-letter-doubled": ["dead-letter"],
}


def test_correct_sender_passes_every_check():
    audit = audit_fixture_sender()
    assert (audit.exit_code, len(audit.get_passing_checks())) == (0, CHECK_COUNT), str(audit)


@pytest.mark.parametrize("bug", BUGS)
def test_bug_fails_its_check_and_no_unrelated_check(bug):
    audit = audit_fixture_sender(SENDER_BUG=bug)
    assert audit.exit_code == 1, str(audit)
    assert EXPECTED_FAILURES[bug][0] in audit.get_checks("failed"), str(audit)
    assert audit.get_checks("failed") <= set(EXPECTED_FAILURES[bug]), str(audit)
    assert_finding_explains_bug(audit.checks[EXPECTED_FAILURES[bug][0]], bug)


@pytest.mark.parametrize(
    ("bug", "check"), [("stale-signature", "signature"), ("id-changes", "payload-stable")]
)
def test_check_detects_its_bug_when_run_alone(bug, check):
    audit = audit_fixture_sender("--only", check, SENDER_BUG=bug)
    assert audit.get_checks("failed") == {check}, str(audit)


def test_check_that_another_bug_prevents_is_skipped_and_never_passed():
    bug = "one-attempt-too-few"
    audit = audit_fixture_sender("--only", "cap", SENDER_BUG=bug)
    assert (audit.exit_code, audit.get_checks("skipped")) == (2, {"cap"}), str(audit)
    audit = audit_fixture_sender("--only", "stops-on-success,cap", SENDER_BUG=bug)
    assert audit.exit_code == 2 and "--skip cap" in audit.stderr, str(audit)
