import asyncio
import os
from pathlib import Path

import pytest

from hookproof import HookproofError, Signing, audit, audit_async, drill

CONTRACT = Path(__file__).parents[3] / "integration-tests/examples/contract.toml"
DRILL = """
url = "http://127.0.0.1:0/"
[signing]
scheme = "stripe"
secrets_env = ["DRILL_SECRET"]
[[events]]
body = '{"id": "{{event_id}}", "invoice": "{{object_id}}"}'
"""


@pytest.mark.asyncio
async def test_passed_audit_returns_its_checks(async_hookproof):
    report = await async_hookproof.audit(CONTRACT, only=["stops-on-success"], time_limit=60)
    assert [(check.name, check.status) for check in report.checks] == [
        ("stops-on-success", "passed")
    ]


def test_drill_fails_only_receiver_that_verifies_no_signature(hookproof, tmp_path):
    file = tmp_path / "drill.toml"
    file.write_text(DRILL)
    options = {"only": ["wrong-secret"], "env": {"DRILL_SECRET": "whsec_example"}}
    verified = hookproof.inbox(signing=Signing(scheme="stripe", secrets=["whsec_example"]))
    assert hookproof.drill(file, url=verified.url, **options).passed
    with pytest.raises(AssertionError, match="FAILED wrong-secret: "):
        drill(file, url=hookproof.inbox(event_id={"body_hash": True}).url, **options)


def test_command_that_cannot_run_raises_with_its_cause():
    with pytest.raises(HookproofError, match=r"missing\.toml.*No such"):
        audit("missing.toml")
    with pytest.raises(HookproofError, match="--time-limt"):
        audit(CONTRACT, time_limt="1s")
    with pytest.raises(ValueError, match="only is empty"):
        audit(CONTRACT, only=[])


def test_timeout_stops_command_and_fails_assertion(tmp_path):
    file = tmp_path / "contract.toml"
    file.write_text('[policy]\nschedule = ["1m"]\n')
    with pytest.raises(AssertionError, match="stopped before its verdict"):
        audit(file, timeout="200ms")


@pytest.mark.asyncio
async def test_cancellation_stops_command(tmp_path, monkeypatch):
    # The command's stand-in holds a FIFO open, so reading it ends only when the command has exited.
    os.mkfifo(tmp_path / "fifo")
    binary = tmp_path / "hookproof"
    binary.write_text('#!/bin/sh\nexec sleep 600 >"$FIFO"\n')
    binary.chmod(0o755)
    monkeypatch.setenv("HOOKPROOF_BINARY", str(binary))
    task = asyncio.create_task(audit_async(CONTRACT, env={"FIFO": str(tmp_path / "fifo")}))
    with await asyncio.to_thread(open, tmp_path / "fifo") as fifo:
        task.cancel()
        assert await asyncio.wait_for(asyncio.to_thread(fifo.read), 60) == ""
