"""Real queues pass their production schedule with their store on the clock, and fail a wrong one.

REAL_QUEUES is `all` or a comma-separated list of directories in examples/virtual-clock. CLOCK_RUNS
is the number of audits that each must pass.
"""

import os
import re
import tempfile

import pytest

from audit_runner import copy_contract, run_audit
from harness import BIN_DIRECTORY, EXAMPLES
from runtime_senders import infer_contract

# Maps a queue to the checks that must pass besides the common ones, and to a change of its
# contract that must fail `backoff`.
QUEUES = {
    "hookproof": (
        {"jitter", "retry-after-date", "retry-after-limit", "signature", "crash-recovery"},
        ("multiplier = 3", "multiplier = 4"),
    ),
    "bullmq": ({"crash-recovery"}, ('"1m"', '"61s"')),
    "celery": (set(), ('"3m"', '"170s"')),
    "sidekiq": ({"jitter"}, ("exponent = 4", "exponent = 4.01")),
    "pg-boss": ({"jitter"}, ('"2m"', '"3m"')),
}
COMMON_CHECKS = {"stops-on-success", "backoff", "exhaustion", "retryable-statuses", "timeout"}
SELECTION = os.environ.get("REAL_QUEUES", "hookproof,bullmq")
SELECTED_NAMES = list(QUEUES) if SELECTION == "all" else SELECTION.split(",")
RUN_COUNT = int(os.environ.get("CLOCK_RUNS", "1"))


@pytest.fixture
def variables():
    # Under root, PostgreSQL runs as another user, who cannot enter pytest's directories.
    with tempfile.TemporaryDirectory() as directory:
        yield {"PGHOST": directory, "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}"}


def copy_example(name, directory, *replacements):
    return copy_contract(
        EXAMPLES / "virtual-clock" / name / "contract.toml", directory, *replacements
    )


@pytest.mark.parametrize("run_index", range(RUN_COUNT))
@pytest.mark.parametrize("name", SELECTED_NAMES)
def test_queue_passes(name, run_index, variables, tmp_path):
    checks, flags = COMMON_CHECKS | QUEUES[name][0], []
    # Most of a whole audit of BullMQ is the start-up of its triggers.
    if name == "bullmq" and "REAL_QUEUES" not in os.environ:
        checks, flags = {"backoff", "crash-recovery"}, ["--only=backoff,crash-recovery"]
    audit = run_audit(copy_example(name, tmp_path), *flags, **variables)
    assert audit.exit_code == 0 and audit.get_passing_checks() >= checks, str(audit)


@pytest.mark.parametrize("name", SELECTED_NAMES)
def test_queue_fails_wrong_schedule(name, variables, tmp_path):
    audit = run_audit(copy_example(name, tmp_path, QUEUES[name][1]), "--only=backoff", **variables)
    assert (audit.exit_code, audit.get_checks("failed")) == (1, {"backoff"}), str(audit)


@pytest.mark.parametrize("name", SELECTED_NAMES if "REAL_QUEUES" in os.environ else [])
def test_queue_passes_inferred_contract(name, variables, tmp_path):
    for directory in ["inference", "audit"]:
        (tmp_path / directory).mkdir()
    source = copy_example(name, tmp_path / "inference")
    source.write_text(re.sub(r"(?m)^late = .*", "", source.read_text()))
    text = infer_contract(source, "--time-limit=10m", **variables)
    contract = copy_example(name, tmp_path / "audit")
    contract.write_text(text)
    with tempfile.TemporaryDirectory() as directory:
        audit = run_audit(contract, **variables | {"PGHOST": directory})
    assert audit.exit_code == 0, f"{text}\n{audit}"
