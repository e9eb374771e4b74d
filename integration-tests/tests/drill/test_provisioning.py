"""Tests the provisioning receiver's guarantees that a drill cannot observe."""

import base64
import hmac
import json
import sqlite3
import subprocess
import sys
import urllib.request
from collections import Counter
from contextlib import closing

from drill_runner import (
    RECEIVER_FIXTURES,
    run_drill,
    run_hookproof,
    start_process,
    start_reference_receiver,
)
from harness import BIN_DIRECTORY, wait_until


def send_event(address, event_id, event_type, **data):
    body = json.dumps({"id": event_id, "type": event_type, "account": "acct_alpha", "data": data})
    signature = base64.b64encode(hmac.digest(b"example-alpha", body.encode(), "sha256")).decode()
    headers = {"x-shopify-hmac-sha256": signature}
    request = urllib.request.Request(f"http://{address}/webhooks/alpha", body.encode(), headers)
    urllib.request.urlopen(request).close()


def query_rows(directory, query):
    with closing(sqlite3.connect(directory / "state.db")) as sql:
        return sql.execute(query).fetchall()


def test_notification_repeated_after_crash_has_same_idempotency_key(tmp_path):
    ports = ["--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]
    with start_process(tmp_path, "verifier", BIN_DIRECTORY / "hookproof-verifier", *ports):
        log = tmp_path / "verifier.log"
        ready = wait_until(
            lambda: [line for line in log.read_text().splitlines() if '"grpc"' in line]
        )
        inbox = ["inbox", "--verifier", json.loads(ready[0])["grpc"]]
        url = run_hookproof(*inbox, "create", "--event-id-header=idempotency-key").stdout.strip()
        with start_reference_receiver(tmp_path, "provisioning.py", "--notify-url", url) as address:
            text = (RECEIVER_FIXTURES / "provisioning.toml").read_text()
            run_drill(tmp_path, text, address, "--only=crash-recovery").assert_passed([])
        listing = json.loads(run_hookproof(*inbox, "attempts", url, "--format=json").stdout)
    key_counts = Counter(attempt["event_id"] for attempt in listing["attempts"])
    assert max(key_counts.values()) == 2
    assert set(key_counts) == {key for (key,) in query_rows(tmp_path, "SELECT key FROM outbox")}


def test_update_without_create_is_quarantined_and_can_be_replayed(tmp_path):
    with start_reference_receiver(
        tmp_path, "provisioning.py", "--buffer-seconds", "0.1"
    ) as address:
        send_event(address, "early", "workspace.updated", workspace="w", plan="team", version=2)
        expired = [("quarantined", "its workspace was never created")]
        wait_until(lambda: query_rows(tmp_path, "SELECT state, reason FROM inbox") == expired)
        assert "WARNING quarantined" in (tmp_path / "receiver.log").read_text()

        send_event(address, "late", "workspace.created", workspace="w", plan="trial", version=1)
        replay = [sys.executable, RECEIVER_FIXTURES / "provisioning.py", "--database", "state.db"]
        replay += ["--replay", "alpha", "early", "on-call", "the create event arrived"]
        subprocess.run(replay, cwd=tmp_path, check=True)
        wait_until(lambda: query_rows(tmp_path, "SELECT plan FROM workspaces") == [("team",)])
    recorded = query_rows(tmp_path, "SELECT event, operator, reason FROM replays")
    assert recorded == [("early", "on-call", "the create event arrived")]


def test_unusable_events_record_reason_and_logs_omit_payload(tmp_path):
    with start_reference_receiver(tmp_path, "provisioning.py") as address:
        send_event(address, "1\nERROR forged line", "workspace.viewed", token="marker")
        send_event(address, "2", "workspace.created", workspace="w", plan="marker")
    assert query_rows(tmp_path, "SELECT state, reason FROM inbox ORDER BY event") == [
        ("ignored", "unknown type"),
        ("quarantined", "does not match its schema"),
    ]
    log = (tmp_path / "receiver.log").read_text()
    assert "state=quarantined" in log
    assert not any(secret in log for secret in ["marker", "example-alpha", "\nERROR"])
