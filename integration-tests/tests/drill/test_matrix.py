"""Each bug fails the check that covers it, and the correct receivers pass."""

import os
import re

import pytest

from bugs import BUGS, format_bug_table
from drill_runner import RECEIVER_FIXTURES, replace_hook, run_drill, start_reference_receiver
from harness import ROOT

BUG_RUNS = range(int(os.environ.get("DRILL_BUG_RUNS", "1")))
CORRECT_RECEIVER_RUNS = range(int(os.environ.get("DRILL_SOUND_RUNS", "1")))
# A soak runs every check against every bug, and never repeats a drill that missed a race.
IS_SOAK = "DRILL_BUG_RUNS" in os.environ
# These are visible for some milliseconds, by which a busy machine can delay any request.
TIMING_DEPENDENT_BUGS = ["narrow-claim-race", "hang-up-releases-claim"]
# These affect the checks that run beside or after the one that detects them.
WHOLE_DRILL_BUGS = ["stores-nothing", "short-signature-kills", "update-without-where"]
FORGERY_CAUSES = ["tampered-body", "wrong-secret"]
STATE_CAUSES = ["duplicate", "ordering"]
INAPPLICABLE_CHECKS = {
    "billing": ["unsigned-id"],
    "provisioning": ["stale-timestamp", "future-timestamp", "bad-timestamp", "clock-skew"],
}


def read_drill_file(receiver):
    return (RECEIVER_FIXTURES / f"{receiver}.toml").read_text()


@pytest.mark.parametrize("receiver", INAPPLICABLE_CHECKS)
@pytest.mark.parametrize("run", CORRECT_RECEIVER_RUNS)
def test_correct_receiver_passes_every_check_that_applies_to_its_scheme(tmp_path, receiver, run):
    with start_reference_receiver(tmp_path, f"{receiver}.py") as address:
        run_drill(tmp_path, read_drill_file(receiver), address).assert_passed(
            INAPPLICABLE_CHECKS[receiver]
        )


def select_checks(name):
    """Selects the check for the bug `name`, and those whose failure could turn it into a skip."""
    check = BUGS[name].expected_check
    if check == "ack-deadline":
        causes = []
    elif IS_SOAK or name in WHOLE_DRILL_BUGS:
        return []
    elif re.search("body|secret|signature|timestamp|rotation", check):
        causes = FORGERY_CAUSES
    else:
        causes = STATE_CAUSES
    return ["--only", ",".join({check, *causes})]


@pytest.mark.parametrize("name", BUGS)
@pytest.mark.parametrize("run", BUG_RUNS)
def test_bug_fails_its_check(tmp_path, name, run):
    bug = BUGS[name]
    text = read_drill_file(bug.base_receiver).replace("[probe]", '[probe]\ntimeout = "2s"')
    if bug.expected_check != "crash-recovery":
        text = replace_hook(text, "restart")
    max_drill_count = 3 if name in TIMING_DEPENDENT_BUGS and not IS_SOAK else 1
    with start_reference_receiver(tmp_path, "bugs.py", name) as address:
        for _ in range(max_drill_count):
            drill = run_drill(tmp_path, text, address, *select_checks(name))
            if drill.exit_code != 0:
                break
    assert drill.exit_code == 1 and bug.expected_check in drill.get_checks("failed"), str(drill)
    assert drill.checks[bug.expected_check]["finding"]["requests"], str(drill)


def test_docs_contain_bug_table():
    assert format_bug_table() in (ROOT / "docs/drill.md").read_text(), (
        "copy the output of bugs.py into docs/drill.md"
    )
