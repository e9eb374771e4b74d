"""Runs `hookproof drill` on fixtures/database. DATABASE_RUNS repeats the tests of verdicts."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import psycopg
import pytest

from drill_runner import DrillResult
from harness import FIXTURES, HOOKPROOF
from report_formats import run_with_reports

PASSWORD = "correct@horse-battery"
SOURCES = FIXTURES / "database"
FAULT_CHECKS = ["concurrent-duplicate", "late-completion", "retry-after-failure", "crash-recovery"]
RUN_COUNT = int(os.environ.get("DATABASE_RUNS", "1"))

repeat_test = pytest.mark.parametrize("run_index", range(RUN_COUNT))


@dataclass
class DatabaseDrillResult(DrillResult):
    stderr: str = ""

    def __str__(self):
        return f"exit {self.exit_code}\n{self.stderr}\n{super().__str__()}"


@dataclass
class DatabaseUnderTest:
    url: str
    connection: psycopg.Connection
    directory: Path

    def create_tables(self):
        if not self.connection.execute("SELECT to_regclass('invoices')").fetchone()[0]:
            self.connection.execute((SOURCES / "schema.sql").read_text())

    def build_command(self, style, *flags, replacements=()):
        """Returns the arguments of Popen that drill receiver.py in `style`."""
        self.create_tables()
        text = (SOURCES / "drill.toml").read_text()
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        (self.directory / "drill.toml").write_text(text)
        variables = {
            "SHOP_DATABASE_URL": self.url,
            "RECEIVER_SCRIPT": str(SOURCES / "receiver.py"),
            "RECEIVER_STYLE": style,
        }
        return build_arguments(self.directory / "drill.toml", flags, variables)

    def drill_style(self, style, *flags, replacements=()):
        return run_command(self.build_command(style, *flags, replacements=replacements))


def build_arguments(file, flags, variables):
    command = [HOOKPROOF, "drill", file, "--format=json", *flags]
    return {"args": command, "env": os.environ | variables, "text": True}


def run_command(arguments):
    process = run_with_reports(arguments["args"], arguments["env"])
    assert "horse-battery" not in process.stdout + process.stderr
    checks = {check["name"]: check for check in json.loads(process.stdout)["checks"]}
    return DatabaseDrillResult(process.returncode, checks, process.stderr)


def select_checks(*names):
    return "--only=" + ",".join(names)
