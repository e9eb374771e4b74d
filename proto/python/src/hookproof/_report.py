"""The flags and the report of `hookproof audit` and `hookproof drill`."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ._command import CommandResult
from ._errors import HookproofError
from ._messages import parse_duration


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "warned", "skipped"]
    message: str
    details: str
    seconds: float


@dataclass(frozen=True)
class Report:
    """The command's JSON report."""

    passed: bool
    checks: list[Check]
    seconds: float


def format_flags(options: Mapping[str, Any]) -> list[str]:
    """Converts `time_limit="1m", only=["a", "b"]` to `--time-limit=60000ms --only=a --only=b`."""
    flags = []
    for key, value in options.items():
        if value is None:
            continue
        if key == "time_limit":
            value = f"{math.ceil(parse_duration(value, key).total_seconds() * 1000)}ms"
        items = [value] if isinstance(value, str | int | os.PathLike) else list(value)
        # An empty list would otherwise select every check.
        if key == "only" and not items:
            raise ValueError("only is empty; name a check, or remove the option")
        flags += [f"--{key.replace('_', '-')}={item}" for item in items]
    return flags


def assert_report_passed(
    title: str, result: CommandResult, timeout_seconds: float | None
) -> Report:
    __tracebackhide__ = True
    # A shell reports a signal as 128 plus its number, and so does the command.
    if not 0 <= result.status <= 128:
        message = f"{title} was stopped before its verdict"
        if timeout_seconds is not None:
            message += f" (timeout {timeout_seconds:.3g}s); raise timeout, or the test's timeout"
        raise AssertionError(f"{message}\n\n{result.stderr.rstrip()}")
    document = json.loads(result.stdout or "{}")
    checks = [
        Check(**{name: check[name] for name in Check.__annotations__})
        for check in document.get("checks", [])
    ]
    if result.status == 0 and document.get("passed"):
        return Report(True, checks, document["seconds"])
    failures = [
        f"FAILED {check.name}: {check.message}\n{check.details}".rstrip()
        for check in checks
        if check.status == "failed"
    ]
    errors = [] if result.status == 1 else [document.get("error") or result.stderr.rstrip()]
    if failures:
        raise AssertionError("\n\n".join([f"{title} failed", *failures, *errors]))
    raise HookproofError("\n\n".join([f"{title} has no verdict", *errors]))
