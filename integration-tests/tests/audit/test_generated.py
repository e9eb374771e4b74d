"""For seeded random policies, a correct sender passes and each single-parameter mutant fails.

By default each mutant runs against one policy. AUDIT_SEEDS runs every mutant against that many.
"""

import json
import os
import random

import pytest

from audit_runner import audit_fixture_sender

SERVER_ERRORS = list(range(500, 600))
# The key is the contract's line, and the value the range of the factor that it means.
JITTERS = {
    "": (1, 1),
    "jitter_ratio = 0.3": (0.7, 1.3),
    'jitter = "equal"': (0.5, 1),
    'jitter = "full"': (0, 1),
}


def generate_policy(seed):
    """Returns the contract's jitter line, and the sender's policy. The last wait is capped."""
    generator = random.Random(seed)
    jitter = list(JITTERS)[seed % len(JITTERS)]
    return jitter, {
        "max_attempts": 5,
        "base_delay": generator.choice([0.5, 0.6, 0.7]),
        "multiplier": generator.choice([2, 2.5]),
        "max_delay": generator.choice([1.8, 2, 2.2]),
        "jitter_range": JITTERS[jitter],
        "retry_on": [429, *SERVER_ERRORS, "timeout", "connection"],
        "retry_after": generator.choice(["at_least", "replace"]),
        "max_retry_after": generator.choice([3, 4]),
        "attempt_timeout": generator.choice([1.5, 2]),
    }


def format_contract(jitter, policy):
    return f"""
        [policy]
        max_attempts = {policy["max_attempts"]}
        base_delay = "{policy["base_delay"]}s"
        multiplier = {policy["multiplier"]}
        max_delay = "{policy["max_delay"]}s"
        {jitter}
        retry_on = [429, "5xx", "timeout", "connection"]
        retry_after = "{policy["retry_after"]}"
        max_retry_after = "{policy["max_retry_after"]}s"
        attempt_timeout = "{policy["attempt_timeout"]}s"
        [timing]
        late = "200ms"
        quiet = "1s"
        [sender]
        trigger = '''printf "%s %s %s\\n" "$HOOKPROOF_URL" "$HOOKPROOF_EVENT_ID" "$HOOKPROOF_PAYLOAD" \\
            > "$SENDER_STATE/queue"'''
    """


def scale(key, factor):
    return lambda policy: {key: policy[key] * factor}


def narrow_jitter(policy):
    """Keeps the upper half of the range. Without jitter, it adds some instead."""
    low, high = policy["jitter_range"]
    return {"jitter_range": ((low + high) / 2, high) if low < high else (0.7, 1)}


def swap_retry_after(policy):
    return {"retry_after": "replace" if policy["retry_after"] == "at_least" else "at_least"}


def exclude_failures(*failures):
    return lambda policy: {
        "retry_on": [item for item in policy["retry_on"] if item not in failures]
    }


# The backoff also decides the wait after a shorter Retry-After. If a stall excused the wrong wait
# in the other checks' scenarios, retry-after-seconds is the one that reports it.
WAIT_CHECKS = {"backoff", "cap", "jitter", "retry-after-seconds"}
RETRY_AFTER_CHECKS = {"retry-after-seconds", "retry-after-date"}
# Maps a mutant to its change of the policy, and to the checks that may report it.
MUTANTS = {
    "one-more-attempt": (lambda _: {"max_attempts": 6}, {"exhaustion"}),
    "one-fewer-attempt": (lambda _: {"max_attempts": 4}, {"exhaustion"}),
    "uncounted-429": (lambda _: {"uncounted_failure": 429}, {"exhaustion"}),
    "uncounted-timeout": (lambda _: {"uncounted_failure": "timeout"}, {"exhaustion"}),
    "uncounted-reset": (lambda _: {"uncounted_failure": "connection"}, {"exhaustion"}),
    "never-retries": (lambda _: {"max_attempts": 1}, {"exhaustion"}),
    "shorter-base": (scale("base_delay", 0.5), WAIT_CHECKS),
    "longer-base": (scale("base_delay", 2), WAIT_CHECKS),
    "smaller-multiplier": (scale("multiplier", 0.6), WAIT_CHECKS),
    "larger-multiplier": (scale("multiplier", 2), WAIT_CHECKS),
    "lower-cap": (scale("max_delay", 0.5), WAIT_CHECKS),
    "higher-cap": (scale("max_delay", 2), WAIT_CHECKS),
    "narrower-jitter": (narrow_jitter, WAIT_CHECKS),
    "status-list": (exclude_failures(*range(505, 600)), {"retryable-statuses"}),
    "extra-status": (
        lambda policy: {"retry_on": [409, *policy["retry_on"]]},
        {"permanent-statuses"},
    ),
    "unretried-reset": (exclude_failures("connection"), {"connection-loss"}),
    "unretried-timeout": (exclude_failures("timeout"), {"timeout"}),
    "shorter-timeout": (scale("attempt_timeout", 0.5), {"timeout"}),
    "longer-timeout": (scale("attempt_timeout", 1.5), {"timeout"}),
    "longer-body-timeout": (lambda _: {"body_timeout": 60}, {"timeout"}),
    "other-retry-after-mode": (swap_retry_after, RETRY_AFTER_CHECKS),
    # The limit can shorten the wait for a date too, and that failure can end the audit first.
    "smaller-retry-after-limit": (
        scale("max_retry_after", 0.7),
        {"retry-after-limit", "retry-after-date"},
    ),
    "larger-retry-after-limit": (scale("max_retry_after", 1.5), {"retry-after-limit"}),
}

if "AUDIT_SEEDS" in os.environ:
    SEEDS = range(int(os.environ["AUDIT_SEEDS"]))
    CASES = [(seed, mutant) for seed in SEEDS for mutant in MUTANTS]
else:
    SEEDS = range(len(JITTERS))
    CASES = list(enumerate(MUTANTS))


def audit_policy_sender(seed, mutate, directory):
    jitter, policy = generate_policy(seed)
    contract = directory / "contract.toml"
    contract.write_text(format_contract(jitter, policy))
    sender_policy = json.dumps(policy | mutate(policy))
    return audit_fixture_sender(
        contract=contract, script="policy_sender.py", SENDER_POLICY=sender_policy
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_correct_sender_passes(seed, tmp_path):
    audit = audit_policy_sender(seed, lambda _: {}, tmp_path)
    assert audit.exit_code == 0, str(audit)


@pytest.mark.parametrize(("seed", "mutant"), CASES)
def test_mutant_fails_one_related_check(seed, mutant, tmp_path):
    mutate, related_checks = MUTANTS[mutant]
    audit = audit_policy_sender(seed, mutate, tmp_path)
    failed_checks = audit.get_checks("failed")
    assert audit.exit_code == 1 and failed_checks <= related_checks, str(audit)
    assert len(failed_checks) == 1 or related_checks == RETRY_AFTER_CHECKS, str(audit)
