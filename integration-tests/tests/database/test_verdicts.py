"""Each bug fails its check, and each correct style and driver passes, with no probe or hook."""

import re

import pytest

from database_drill import (
    FAULT_CHECKS,
    RUN_COUNT,
    build_arguments,
    repeat_test,
    run_command,
    select_checks,
)
from harness import EXAMPLES

STATE_CHECKS = ["duplicate", "ordering", *FAULT_CHECKS]
# Maps a style to the checks that test what is particular to it. DATABASE_RUNS runs all checks.
CORRECT_STYLES = {
    "use_transaction": None,
    "use_pipeline": ["concurrent-duplicate", "retry-after-failure"],
    "use_row_lock": ["concurrent-duplicate", "late-completion"],
    "use_advisory_lock": ["concurrent-duplicate", "late-completion"],
    "use_inbox": STATE_CHECKS,
    "use_outbox": ["duplicate", "retry-after-failure", "crash-recovery"],
}
# Maps a bug to a check that must fail, and to a pattern of its message.
BUGS = {
    "skip_deduplication": ("duplicate", "observed: 2 rows in credits.*database.tables"),
    "claim_before_work": ("retry-after-failure", "observed: 0 rows in invoices.*one transaction"),
    "claim_after_work": ("crash-recovery", "2 rows in credits.*SIGKILL at: INSERT INTO"),
    "check_then_insert": ("concurrent-duplicate", "2 rows in credits.*paused at"),
    "read_compare_write": ("late-completion", 'observed: .*status = "open".*one statement'),
    "acknowledge_early": ("crash-recovery", "lost or repeated.*only after a commit"),
    "swallow_error": ("retry-after-failure", "-> 200.*as a 5xx"),
    "call_in_transaction": ("retry-after-failure", "2 outbound calls.*idempotency key"),
    "call_after_commit": ("crash-recovery", "observed: 0 outbound calls.*outbox"),
    "use_outbox:no_key": ("crash-recovery", "2 outbound calls.*no idempotency"),
}


def assert_checks_pass(drill, names):
    assert drill.exit_code == 0 and set(names) <= set(drill.get_checks("passed")), str(drill)


@repeat_test
@pytest.mark.parametrize("style", CORRECT_STYLES)
def test_correct_style_passes(style, run_index, database):
    names = CORRECT_STYLES[style] if RUN_COUNT == 1 else None
    drill = database.drill_style(style, *[select_checks(*names)] if names else [])
    assert_checks_pass(drill, names or STATE_CHECKS)


@repeat_test
@pytest.mark.parametrize("bug", BUGS)
def test_bug_fails_its_check(bug, run_index, database):
    name, pattern = BUGS[bug]
    drill = database.drill_style(bug, select_checks(name))
    assert (drill.exit_code, drill.get_checks("failed")) == (1, [name]), str(drill)
    assert re.search(pattern, drill.checks[name]["message"], re.DOTALL), str(drill)


@repeat_test
@pytest.mark.parametrize("name", ["django", "node-postgres", "drizzle"])
def test_real_driver_passes(name, run_index, database):
    # The restarts of `crash-recovery` take most of a drill, and do not depend on the driver.
    names = STATE_CHECKS if RUN_COUNT > 1 else ["duplicate", *FAULT_CHECKS[:3]]
    variables = {"DATABASE_URL": database.url, "STRIPE_WEBHOOK_SECRET": "whsec_database"}
    flags = [] if RUN_COUNT > 1 else [select_checks(*names)]
    file = EXAMPLES / "database" / name / "drill.toml"
    assert_checks_pass(run_command(build_arguments(file, flags, variables)), names)
