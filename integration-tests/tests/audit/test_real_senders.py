"""Real senders pass their true contract and an inferred one, and fail subtly wrong ones.

REAL_SENDERS is `all` or a comma-separated list of directories in examples/senders. AUDIT_RUNS is
the number of times that the true and the inferred contract are audited.
"""

import os
import re
import subprocess
import tomllib
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from audit_runner import SENDER_EXAMPLES, copy_contract, run_audit, start_process
from harness import BIN_DIRECTORY, HOOKPROOF, TIMEOUT_SECONDS, reserve_port

RETRY_CHECKS = {"stops-on-success", "backoff", "exhaustion", "retryable-statuses", "payload-stable"}
FAILURE_CHECKS = {"permanent-statuses", "timeout", "connection-loss", "redirect"}
RETRY_AFTER_CHECKS = {"retry-after-seconds", "retry-after-date"}
COMMON_CHECKS = RETRY_CHECKS | FAILURE_CHECKS | RETRY_AFTER_CHECKS
# With `retry_on = ["any"]`, no status is permanent.
RETRY_ANY_CHECKS = COMMON_CHECKS - {"permanent-statuses"}


@dataclass
class Sender:
    # The checks that must pass with the true contract, and not merely be skipped.
    passing_checks: set
    # Maps a test id to (the check that must fail, old text, new text).
    wrong_contracts: dict
    # Excludes a check that a defect of the library fails under every contract.
    flags: tuple = ()


SENDERS = {
    "curl": Sender(
        COMMON_CHECKS - {"connection-loss", "retry-after-date"},
        {
            "replace-as-at-least": ("retry-after-seconds", '"replace"', '"at_least"'),
            "longer-timeout": ("timeout", 'timeout = "2s"', 'timeout = "3.5s"'),
            "extra-attempt": ("exhaustion", "max_attempts = 3", "max_attempts = 4"),
        },
        flags=("--skip", "retry-after-date"),
    ),
    "wget": Sender(
        COMMON_CHECKS,
        {
            "list-as-class": ("retryable-statuses", "500, 502, 503, 504", '"5xx"'),
            "linear-as-exponential": ("backoff", "exponent = 1", "multiplier = 2"),
            "unlisted-504": ("permanent-statuses", "503, 504", "503"),
        },
    ),
    "got": Sender(
        COMMON_CHECKS,
        {
            "missing-attempt": ("exhaustion", "[policy]", "[policy]\nmax_attempts = 2"),
            "unlisted-408": ("permanent-statuses", "[408, ", "["),
        },
    ),
    "ky": Sender(
        COMMON_CHECKS | {"jitter"},
        {
            "doubled-waits": ("backoff", '"300ms"', '"600ms"'),
            "larger-retry-after-limit": ("retry-after-limit", 'after = "3s"', 'after = "1h"'),
            "undeclared-redirects": ("redirect", "follow_redirects = true", ""),
        },
    ),
    "axios-retry": Sender(
        COMMON_CHECKS - {"timeout"} | {"jitter"},
        {
            "up-as-symmetric": ("jitter", 'jitter = "up"', ""),
            "at-least-as-replace": ("retry-after-seconds", '"at_least"', '"replace"'),
            "retried-timeout": ("timeout", '"connection"', '"connection", "timeout"'),
        },
    ),
    "p-retry": Sender(
        RETRY_ANY_CHECKS | {"jitter"},
        {
            "narrower-jitter": ("jitter", "jitter_ratio = 1.0", "jitter_ratio = 0.3"),
            "permanent-4xx": ("permanent-statuses", '"any"', '"5xx", "timeout", "connection"'),
        },
    ),
    "urllib3": Sender(
        COMMON_CHECKS,
        {
            "delayed-first-retry": ("backoff", '["0s", ', '["200ms", '),
            "longer-timeout": ("timeout", 'timeout = "1s"', 'timeout = "2s"'),
            # urllib3 closes a timed-out connection after the wait, here at 1.4 s.
            "timeout-with-wait": ("timeout", 'timeout = "1s"', 'timeout = "1.5s"'),
        },
    ),
    "tenacity": Sender(
        RETRY_ANY_CHECKS | {"jitter"},
        {
            "elapsed-as-planned": ("exhaustion", 'max_age_mode = "elapsed"', ""),
            "wider-jitter": ("jitter", 'amount = "250ms"', 'amount = "750ms"'),
        },
    ),
    "backoff": Sender(
        RETRY_ANY_CHECKS,
        {
            "truncate-as-planned": ("exhaustion", 'max_age_mode = "truncate"', ""),
            "longer-max-age": ("exhaustion", 'max_age = "3s"', 'max_age = "6s"'),
        },
    ),
    "opentelemetry": Sender(
        COMMON_CHECKS - {"timeout"} | {"jitter"},
        {
            "undeclared-instant-retry": ("connection-loss", "instant_retry_on_reset = true", ""),
            "list-as-class": ("retryable-statuses", "502, 503, 504", '"5xx"'),
        },
    ),
    "bullmq": Sender(
        COMMON_CHECKS | {"signature", "dead-letter", "crash-recovery"},
        {
            "ignored-seconds": ("retry-after-seconds", '"ignore"', '"at_least"'),
            "ignored-date": ("retry-after-date", '"ignore"', '"at_least"'),
        },
    ),
    "pg-boss": Sender(
        RETRY_ANY_CHECKS | {"crash-recovery"},
        {
            "equal-as-full": ("jitter", '"equal"', '"full"'),
            "retries-as-attempts": ("exhaustion", "max_attempts = 3", "max_attempts = 2"),
        },
    ),
    "huey": Sender(
        RETRY_ANY_CHECKS,
        {
            "durable": ("crash-recovery", "[sender]", 'recovery = "9s"\n[sender]\ndurable = true'),
            "retries-as-attempts": ("exhaustion", "max_attempts = 3", "max_attempts = 2"),
        },
    ),
}

SELECTION = os.environ.get("REAL_SENDERS", "curl,urllib3,bullmq")
SELECTED_NAMES = list(SENDERS) if SELECTION == "all" else SELECTION.split(",")
RUN_COUNT = int(os.environ.get("AUDIT_RUNS", "1"))


def get_contract(name):
    return SENDER_EXAMPLES / name / "contract.toml"


@pytest.fixture
def variables(name, tmp_path_factory):
    """Starts the sender's store, if it has one, and yields the variables that locate it."""
    directory = tmp_path_factory.mktemp("store")
    with ExitStack() as stack:
        if name == "bullmq":
            port = stack.enter_context(reserve_port())
            flags = ["--port", port, "--bind", "127.0.0.1", "--save", "", "--dir", directory]
            stack.enter_context(start_process("redis-server", *flags, ready_text="Ready to accept"))
            yield {"REDIS_URL": f"redis://127.0.0.1:{port}"}
        elif name == "pg-boss":
            script = 'echo "$TEST_DATABASE_URL"; exec tail -f /dev/null'
            command = [BIN_DIRECTORY / "examples/with-postgres", "sh", "-c", script]
            url = stack.enter_context(start_process(*command, ready_text="postgres://"))
            yield {"DATABASE_URL": url.strip()}
        elif name == "huey":
            yield {"HUEY_DATABASE": str(directory / "huey.db")}
        elif name == "opentelemetry":
            yield {"EVENT_PIPE": str(directory / "events.pipe")}
        else:
            yield {}


@pytest.mark.parametrize("run_index", range(RUN_COUNT))
@pytest.mark.parametrize("name", SELECTED_NAMES)
def test_sender_passes_true_contract(name, run_index, variables):
    audit = run_audit(get_contract(name), *SENDERS[name].flags, **variables)
    assert audit.exit_code == 0, str(audit)
    assert audit.get_passing_checks() >= SENDERS[name].passing_checks, str(audit)


@pytest.mark.parametrize(
    ("name", "error"),
    [(name, error) for name in SELECTED_NAMES for error in SENDERS[name].wrong_contracts],
)
def test_sender_fails_wrong_contract(name, error, variables, tmp_path):
    check, *replacement = SENDERS[name].wrong_contracts[error]
    contract = copy_contract(get_contract(name), tmp_path, replacement)
    audit = run_audit(contract, "--only", check, **variables)
    assert (audit.exit_code, audit.get_checks("failed")) == (1, {check}), str(audit)


@pytest.mark.parametrize("name", SELECTED_NAMES if "REAL_SENDERS" in os.environ else ["urllib3"])
def test_sender_passes_inferred_contract(name, variables, tmp_path):
    contract = copy_contract(get_contract(name), tmp_path)
    # Removes the [policy] and [timing] tables.
    contract.write_text(re.sub(r"(?ms)^\[(policy|timing)\].*?(?=^\[)", "", contract.read_text()))
    inference = subprocess.run(
        [HOOKPROOF, "infer", contract],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert inference.returncode == 0, inference.stderr
    true_policy = tomllib.loads(get_contract(name).read_text())["policy"]
    inferred_policy = tomllib.loads(inference.stdout)["policy"]
    if "attempt_timeout" in true_policy:
        assert inferred_policy["attempt_timeout"] == true_policy["attempt_timeout"]
    contract.write_text(inference.stdout)
    for _ in range(RUN_COUNT):
        audit = run_audit(contract, *SENDERS[name].flags, **variables)
        assert audit.exit_code == 0, f"{inference.stdout}\n{audit}"
        assert audit.get_passing_checks() >= RETRY_CHECKS, f"{inference.stdout}\n{audit}"


@pytest.mark.skipif("curl" not in SELECTED_NAMES, reason="REAL_SENDERS omits curl")
def test_single_retry_does_not_pass_svix_preset(tmp_path):
    """The one wait, 5 s, equals the preset's first. The other six exceed --time-limit."""
    contract = copy_contract(get_contract("curl"), tmp_path)
    contract.write_text("""
        [policy]
        preset = "svix"
        [sender]
        trigger = "./send.sh --retry 1 --retry-delay 5"
    """)
    audit = run_audit(contract, "--only", "backoff,exhaustion", "--time-limit", "20s")
    assert audit.exit_code == 2, str(audit)
    assert "exhaustion" not in audit.get_passing_checks(), str(audit)
