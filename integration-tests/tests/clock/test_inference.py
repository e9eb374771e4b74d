"""`hookproof infer` finds a schedule of many hours on the virtual clock."""

import re
import tomllib

import pytest

from audit_runner import run_audit
from runtime_senders import (
    SOURCES,
    infer_contract,
    run_infer,
    write_contract,
    write_runtime_contract,
)
from test_unreached import RAW_SLEEP, write_patched_sender

SCHEDULE = "300 35000 7200"
POLLING_SENDER = f"python3 {SOURCES}/fifo_sender.py slow-poll"
POLL_INTERVAL_SECONDS = 7


def parse_seconds(duration):
    number, unit = re.fullmatch(r"([\d.]+)(ms|s|m|h)", duration).groups()
    return float(number) * {"ms": 0.001, "s": 1, "m": 60, "h": 3600}[unit]


# The clock sees the timer of the first sender. It must bisect the waits of the second.
@pytest.mark.parametrize("name", ["python-sleep", "go"])
def test_inferred_schedule_is_within_100_ms(name, tmp_path):
    contract = write_runtime_contract(tmp_path, name, tables="")
    policy = tomllib.loads(infer_contract(contract, SCHEDULE=SCHEDULE))["policy"]
    # On a busy machine, one wait that is measured a few milliseconds short defeats the rounding.
    delays = [parse_seconds(delay) for delay in policy["schedule"]]
    assert delays == pytest.approx([300, 35_000, 7200], abs=0.1), policy
    assert policy["max_attempts"] == 4, policy
    assert (policy["retry_on"], policy["attempt_timeout"]) == (["any"], "15s"), policy


def test_sender_that_polls_passes_its_contract_and_a_mutant_fails(tmp_path):
    contract = write_contract(tmp_path, "start", POLLING_SENDER, tables="")
    text = infer_contract(contract, SCHEDULE=SCHEDULE)
    policy, timing = (tomllib.loads(text)[table] for table in ["policy", "timing"])
    max_error = POLL_INTERVAL_SECONDS * 3
    assert POLL_INTERVAL_SECONDS <= parse_seconds(timing["late"]) <= max_error, text
    assert policy["retry_after"] == "ignore", text
    assert not {"max_retry_after", "max_age", "early"} & {*policy, *timing}, text
    for window, delay in zip(policy["windows"], map(float, SCHEDULE.split()), strict=True):
        start, end = map(parse_seconds, window)
        assert delay - max_error <= start <= delay <= end <= delay + max_error, text

    contract.write_text(text)
    for schedule, exit_code in [(SCHEDULE, 0), ("300 34900 7200", 1)]:
        audit = run_audit(contract, "--only=backoff,exhaustion,timeout", SCHEDULE=schedule)
        assert audit.exit_code == exit_code, f"{text}\n{audit}"


@pytest.mark.parametrize(
    ("schedule", "variables", "expected_keys"),
    [
        ("5 300", {"RETRY_AFTER": "at_least"}, {"retry_after": "at_least"}),
        (
            "300",
            {"RETRY_AFTER": "replace", "MAX_RETRY_AFTER": "480"},
            {"retry_after": "replace", "max_retry_after": "8m"},
        ),
        # Every wait is one poll interval, so "at_least" and "replace" are indistinguishable.
        ("2 5", {"RETRY_AFTER": "replace"}, {}),
    ],
)
def test_retry_after_of_a_sender_that_polls(schedule, variables, expected_keys, tmp_path):
    contract = write_contract(tmp_path, "start", POLLING_SENDER, tables="")
    text = infer_contract(contract, SCHEDULE=schedule, **variables)
    policy = tomllib.loads(text)["policy"]
    assert {key: policy[key] for key in policy if "retry_after" in key} == expected_keys, text
    assert expected_keys or "below the backoff was not observed" in text, text


def test_unreached_sender_gets_no_contract(tmp_path):
    process = run_infer(write_patched_sender(tmp_path, RAW_SLEEP, tables=""), SCHEDULE=SCHEDULE)
    assert (process.returncode, process.stdout) == (2, "")
    assert "the virtual clock does not reach the sender" in process.stderr
