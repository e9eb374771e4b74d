"""`hookproof infer` prints a contract that its sender passes and a changed sender fails.

INFER_AUDIT_RUNS sets how many audits the sender must pass. Above 1, every mutant is audited too.
"""

import json
import os
import subprocess
import tomllib

import pytest

from audit_runner import SENDER_FIXTURES, run_audit
from harness import HOOKPROOF, TIMEOUT_SECONDS, reserve_port

AUDIT_COUNT = int(os.environ.get("INFER_AUDIT_RUNS", "1"))
SENDER_TABLE = f"""\
# The worker of the shop
[sender]
start = 'python3 "{SENDER_FIXTURES}/configurable.py"'
trigger = 'printf "%s %s %s\\n" "$HOOKPROOF_URL" "$HOOKPROOF_EVENT_ID" "$HOOKPROOF_PAYLOAD" > queue'
"""
# The rules of a sender, keys of its contract, and changes that the contract must detect.
ROUND_TRIPS = {
    "exponential": (
        {"max_delay": 0.7, "max_retry_after": 2},
        {
            "max_attempts": 4,
            "base_delay": "300ms",
            "multiplier": 2,
            "max_delay": "700ms",
            "retry_on": [429, "5xx", "timeout", "connection"],
            "retry_after": "at_least",
            "max_retry_after": "2s",
            "attempt_timeout": "1s",
        },
        [
            {"retry_after": "replace"},
            {"retry_after": "ignore"},
            {"max_retry_after": 4},
            {"base_delay": 0.2},
            {"multiplier": 1.5},
            {"max_delay": 1.2},
            {"jitter_ratio": 0.2},
            {"max_attempts": 3},
            {"max_attempts": 5},
            {"retried_statuses": [429, 500, 502, 503, 504]},
            {"timeout": 0.5},
            {"timeout": 2},
        ],
    ),
    "jittered": (
        {
            "max_attempts": 3,
            "base_delay": 0.5,
            "jitter_ratio": 0.5,
            "retried_statuses": [500, 502],
            "retry_after": "ignore",
        },
        {
            "max_attempts": 3,
            "base_delay": "500ms",
            "jitter_ratio": 0.5,
            "retry_on": [500, 502, "timeout", "connection"],
            "retry_after": "ignore",
        },
        [{"jitter_ratio": 0}, {"jitter_ratio": 0.2}, {"retry_after": "at_least"}],
    ),
}


def run_infer(directory, rules, *flags, text=SENDER_TABLE):
    os.mkfifo(directory / "queue")
    (directory / "sender.toml").write_text(text)
    return subprocess.run(
        [HOOKPROOF, "infer", directory / "sender.toml", "--quiet-period", "3s", *flags],
        env=os.environ | {"SENDER_RULES": json.dumps(rules)},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )


def parse_contract(process):
    assert process.returncode == 0, process.stderr
    return tomllib.loads(process.stdout)


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_sender_passes_its_inferred_contract_and_a_mutant_fails(tmp_path, name):
    rules, expected_keys, mutations = ROUND_TRIPS[name]
    process = run_infer(tmp_path, rules)
    assert expected_keys.items() <= parse_contract(process)["policy"].items(), process.stdout
    assert process.stdout.startswith(SENDER_TABLE)

    contract = tmp_path / "contract.toml"
    contract.write_text(process.stdout)
    for _ in range(AUDIT_COUNT):
        audit = run_audit(contract, SENDER_RULES=json.dumps(rules))
        assert audit.exit_code == 0, f"{process.stdout}\n{audit}"
    for mutation in mutations if AUDIT_COUNT > 1 else mutations[:1]:
        audit = run_audit(contract, SENDER_RULES=json.dumps(rules | mutation))
        assert audit.exit_code == 1, f"{mutation}\n{audit}"


def test_id_header_is_found_at_a_fixed_url_and_the_old_policy_is_replaced(tmp_path):
    rules = {"max_attempts": 2, "id_header": "x-shop-delivery", "retry_after": "ignore"}
    with reserve_port() as port:
        text = SENDER_TABLE + f'listen = "127.0.0.1:{port}"\n[policy]\npreset = "svix"\n'
        contract = parse_contract(run_infer(tmp_path, rules, text=text))
    assert contract["sender"]["event_id"] == {"header": "x-shop-delivery"}
    assert contract["policy"]["max_attempts"] == 2
    assert "preset" not in contract["policy"]


def test_time_limit_on_retries_becomes_max_age(tmp_path):
    rules = {"max_attempts": 0, "base_delay": 0.8, "multiplier": 1, "max_age": 3, "timeout": 2}
    policy = parse_contract(run_infer(tmp_path, rules))["policy"]
    assert (policy["max_attempts"], policy["max_age"]) == ("unlimited", "3s"), policy


def test_sender_that_never_retries_promises_one_attempt(tmp_path):
    process = run_infer(tmp_path, {"max_attempts": 1, "timeout": 60})
    assert parse_contract(process)["policy"] == {"max_attempts": 1}
    assert "retried no failure" in process.stderr


def test_sender_that_never_stops_has_unlimited_attempts(tmp_path):
    process = run_infer(tmp_path, {"max_attempts": 0, "multiplier": 1}, "--time-limit", "9s")
    assert parse_contract(process)["policy"]["max_attempts"] == "unlimited"
    assert "still retrying" in process.stdout


def test_waits_that_outgrow_the_time_limit_give_no_contract(tmp_path):
    process = run_infer(tmp_path, {"base_delay": 0.5, "multiplier": 5}, "--time-limit", "8s")
    assert (process.returncode, process.stdout) == (2, "")
    assert "attempt 4 had not arrived" in process.stderr


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [("[sender]\ntrigger = 'true'", "no event arrived"), ("[policy]", "no [sender] table")],
)
def test_file_that_causes_no_event_is_an_error(tmp_path, text, expected_error):
    process = run_infer(tmp_path, {}, "--time-limit", "2s", text=text)
    assert (process.returncode, process.stdout) == (2, "")
    assert expected_error in process.stderr
