"""Drills the example receivers, which verify signatures with their providers' SDKs.

REAL_RECEIVERS is `all` or a comma-separated list of directories in examples/receivers. DRILL_RUNS
is the number of times that each is drilled.
"""

import os
import re
import subprocess

import pytest

from drill_runner import run_drill_file
from harness import BIN_DIRECTORY, EXAMPLES, ROOT, TIMEOUT_SECONDS

HOOK_CHECKS = ["late-completion", "retry-after-failure"]
TIMESTAMP_CHECKS = ["stale-timestamp", "future-timestamp", "bad-timestamp"]
NO_TIMESTAMP_CHECKS = [*TIMESTAMP_CHECKS, "clock-skew", "rotation"]

# Maps a receiver to the checks that are skipped and those that warn. All others must pass.
CORRECT_RECEIVERS = {
    "express": (["unsigned-id", *HOOK_CHECKS], ["future-timestamp", "bad-timestamp"]),
    "flask": (["unsigned-id", *HOOK_CHECKS], []),
    "octokit": (
        [*NO_TIMESTAMP_CHECKS, *HOOK_CHECKS],
        ["malformed-json", "unsigned-id", "redaction"],
    ),
    "shopify": ([*NO_TIMESTAMP_CHECKS, *HOOK_CHECKS], ["unsigned-id"]),
    "discord": (["rotation", "unsigned-id", *HOOK_CHECKS], TIMESTAMP_CHECKS),
    "bolt": (["rotation", "unsigned-id", *HOOK_CHECKS], ["unknown-event-type"]),
    "twilio": (
        [*NO_TIMESTAMP_CHECKS, "malformed-json", *HOOK_CHECKS, "unknown-event-type"],
        ["unsigned-id"],
    ),
    "fastapi": (
        ["unsigned-id", *HOOK_CHECKS, "ack-deadline"],
        ["future-timestamp", "malformed-json"],
    ),
}

SELECTION = os.environ.get("REAL_RECEIVERS", "express,flask")
SELECTED_NAMES = [*CORRECT_RECEIVERS, "dj-stripe"] if SELECTION == "all" else SELECTION.split(",")
RUN_COUNT = int(os.environ.get("DRILL_RUNS", "1"))

requires_dj_stripe = pytest.mark.skipif(
    "dj-stripe" not in SELECTED_NAMES, reason="REAL_RECEIVERS omits dj-stripe"
)


def drill_example(name, *flags, **variables):
    file = EXAMPLES / "receivers" / name / "drill.toml"
    return run_drill_file(file, *flags, env=os.environ | variables)


@pytest.mark.parametrize("name", [name for name in SELECTED_NAMES if name != "dj-stripe"])
@pytest.mark.parametrize("run_index", range(RUN_COUNT))
def test_correct_receiver_passes(name, run_index, tmp_path):
    # Only the Flask example's file reads its secret from the environment.
    secret = "whsec_ZXhhbXBsZS1zZWNyZXQtZm9yLWZsYXNr"
    drill = drill_example(name, DATABASE=str(tmp_path / "state.db"), WEBHOOK_SECRET=secret)
    drill.assert_passed(*CORRECT_RECEIVERS[name])


@pytest.fixture(scope="module")
def django_variables(tmp_path_factory):
    """Installs the `django` dependency group, and starts PostgreSQL."""
    environment = ROOT / "target/django-venv"
    subprocess.run(
        ["uv", "sync", "--quiet", "--locked", "--only-group", "django", "--compile-bytecode"],
        cwd=ROOT / "integration-tests",
        env=os.environ | {"UV_PROJECT_ENVIRONMENT": str(environment)},
        check=True,
        timeout=TIMEOUT_SECONDS,
    )
    script = 'echo "$TEST_DATABASE_URL"; exec cat'
    command = [BIN_DIRECTORY / "examples/with-postgres", "sh", "-c", script]
    # Leaving the block closes the input of `cat`, which stops the server.
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield {
            "DATABASE_URL": process.stdout.readline().strip(),
            "CUSTOMER_DIRECTORY": str(tmp_path_factory.mktemp("customers")),
            "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",
        }


@requires_dj_stripe
@pytest.mark.parametrize("run_index", range(RUN_COUNT))
def test_dj_stripe_repeats_an_effect_when_copies_overlap(run_index, django_variables):
    drill = drill_example("dj-stripe", "--only", "concurrent-duplicate", **django_variables)
    assert drill.get_checks("failed") == ["concurrent-duplicate"], str(drill)
    assert re.search(r"observed: .*/emails = [2-6]", str(drill))


@requires_dj_stripe
def test_dj_stripe_fails_only_for_its_race_and_for_nul(django_variables):
    drill = drill_example("dj-stripe", **django_variables)
    assert drill.get_checks("failed") == ["concurrent-duplicate", "special-characters"], str(drill)
    assert "an escaped NUL" in drill.checks["special-characters"]["message"]
