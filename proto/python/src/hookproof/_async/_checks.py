"""`hookproof audit` and `hookproof drill` as assertions."""

import os
from collections.abc import Mapping
from typing import Any

from typing_extensions import Unpack

from .._command import run_command_async
from .._deadline import limit_timeout
from .._options import AuditOptions, DrillOptions, FilePath
from .._report import Report, assert_report_passed, format_flags


async def audit_async(file: FilePath, **options: Unpack[AuditOptions]) -> Report:
    """Audits the sender of a contract file. Fails with the failed checks unless it passes."""
    __tracebackhide__ = True
    return await _run_checks("audit", os.fspath(file), options)


async def drill_async(file: FilePath, **options: Unpack[DrillOptions]) -> Report:
    """Drills the receiver of a drill file. Fails with the failed checks unless it passes."""
    __tracebackhide__ = True
    return await _run_checks("drill", os.fspath(file), options)


async def _run_checks(command: str, path: str, options: Mapping[str, Any]) -> Report:
    __tracebackhide__ = True
    flags = dict(options)
    env = flags.pop("env", None)
    timeout_seconds = limit_timeout(flags.pop("timeout", None))
    arguments = [command, "--format=json", *format_flags(flags), "--", path]
    result = await run_command_async(arguments, env, timeout_seconds)
    return assert_report_passed(f"hookproof {command} {path}", result, timeout_seconds)
