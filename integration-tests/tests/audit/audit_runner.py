"""Runs `hookproof audit`, and the programs that an audited sender depends on."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass

from harness import EXAMPLES, FIXTURES, HOOKPROOF, TIMEOUT_SECONDS
from report_formats import run_with_reports

SENDER_FIXTURES = FIXTURES / "senders"
SENDER_EXAMPLES = EXAMPLES / "senders"
FIXTURE_CONTRACT = SENDER_FIXTURES / "contract.toml"
CHECK_COUNT = 17


@dataclass
class AuditResult:
    exit_code: int
    checks: dict
    stderr: str

    def get_checks(self, *statuses):
        """Returns the names of the checks that have one of `statuses`."""
        return {name for name, check in self.checks.items() if check["status"] in statuses}

    def get_passing_checks(self):
        """Includes warnings, since a late retry on a busy machine turns a pass into a warning."""
        return self.get_checks("passed", "warned")

    def __str__(self):
        template = "{status} {name}: {message}\n{details}"
        lines = (template.format(**check) for check in self.checks.values())
        return "\n".join([f"exit {self.exit_code}", self.stderr, *lines])


def run_audit(contract, *flags, **variables):
    command = [HOOKPROOF, "audit", contract, "--format", "json", *flags]
    env = os.environ | {name: str(value) for name, value in variables.items()}
    # The HTML report of a complete audit takes a second, so only one with a bug is compared.
    if "SENDER_BUG" in variables or any(str(flag).startswith("--only") for flag in flags):
        process = run_with_reports(command, env)
    else:
        process = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
    checks = {check["name"]: check for check in json.loads(process.stdout)["checks"]}
    return AuditResult(process.returncode, checks, process.stderr)


def copy_contract(contract, directory, *replacements):
    """Copies `contract` to `directory` with each (old, new) pair of `replacements` applied.

    The files beside the contract are linked too, since its commands run in its directory.
    """
    text = contract.read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    for file in contract.parent.iterdir():
        if file != contract:
            (directory / file.name).symlink_to(file)
    (directory / contract.name).write_text(text)
    return directory / contract.name


@contextmanager
def start_process(*command, ready_text=None, **variables):
    """Runs `command` until the block ends, and yields its first line that has `ready_text`."""
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | variables, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            if ready_text:
                yield next(line for line in process.stdout if ready_text in line)
            else:
                yield None
        finally:
            process.terminate()


def audit_fixture_sender(*flags, contract=FIXTURE_CONTRACT, script="sender.py", **variables):
    """Starts `script` of fixtures/senders with `variables` in its environment, and audits it."""
    command = ["python3", SENDER_FIXTURES / script]
    with (
        tempfile.TemporaryDirectory() as directory,
        start_process(*command, ready_text="ready", SENDER_STATE=directory, **variables),
    ):
        return run_audit(contract, *flags, SENDER_STATE=directory, **variables)
