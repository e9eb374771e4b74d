"""Runs the `hookproof` command, blocking or under asyncio."""

import asyncio
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata

from ._errors import HookproofError
from ._threads import create_thread_executor


@dataclass(frozen=True)
class CommandResult:
    #: Negative if a signal ended the command.
    status: int
    stdout: str
    stderr: str


def find_binary() -> str:
    if configured_path := os.environ.get("HOOKPROOF_BINARY"):
        return configured_path
    # The package's binary takes precedence, because its virtual environment may not be on PATH.
    for file in metadata.files("hookproof") or ():
        if file.name == "hookproof" and os.path.isfile(path := str(file.locate())):
            return os.path.normpath(path)
    if executable := shutil.which("hookproof"):
        return executable
    raise HookproofError("cannot find the hookproof command; set HOOKPROOF_BINARY to its path")


def run_command(
    arguments: Sequence[str],
    env: Mapping[str, str] | None = None,
    timeout_seconds: float | None = None,
) -> CommandResult:
    """Adds `env` to this process's variables. Stops the command after `timeout_seconds`."""
    with _start_command(arguments, env) as process:
        try:
            return _collect_result(process, timeout_seconds)
        finally:
            process.terminate()


async def run_command_async(
    arguments: Sequence[str],
    env: Mapping[str, str] | None = None,
    timeout_seconds: float | None = None,
) -> CommandResult:
    """Like `run_command`. Cancelling the task stops the command."""
    process = _start_command(arguments, env)
    with create_thread_executor() as executor:
        try:
            result = executor.submit(_collect_result, process, timeout_seconds)
            return await asyncio.wrap_future(result)
        finally:
            process.terminate()


def _start_command(
    arguments: Sequence[str], env: Mapping[str, str] | None
) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [find_binary(), *arguments],
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    )


def _collect_result(process: subprocess.Popen[str], timeout_seconds: float | None) -> CommandResult:
    try:
        stdout, stderr = process.communicate(timeout=timeout_seconds)
    except subprocess.TimeoutExpired:
        # On SIGTERM the command stops the programs that it started, which SIGKILL would leave.
        process.terminate()
        stdout, stderr = process.communicate()
    return CommandResult(process.returncode, stdout, stderr)
