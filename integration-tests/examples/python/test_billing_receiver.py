"""A receiver under forgeries, replays, duplicates, reordering and its own failures.

Each test asserts what the receiver did, as well as its response. BILLING_BUG enables a bug of
fixtures/receivers/bugs.py, to show a test failing.
"""

import http.client
import json
import os
import subprocess
import sys
import uuid
from contextlib import closing
from pathlib import Path

import pytest

from hookproof import Shot, Signing

RECEIVERS = Path(__file__).parents[2] / "fixtures/receivers"
SIGNING = Signing(scheme="timestamped-hmac", secrets=["example-new"])
CREATED_STATE = {"status": "active", "version": 1, "emails": 1}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    bug = os.environ.get("BILLING_BUG")
    program = [RECEIVERS / "bugs.py", bug] if bug else [RECEIVERS / "billing.py"]
    database = tmp_path_factory.mktemp("billing") / "billing.db"
    command = [sys.executable, *program, "--port=0", f"--database={database}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as receiver:
        yield json.loads(receiver.stdout.readline())["http"]
        receiver.kill()


class Subscription:
    """A new subscription: its events, and its state in the receiver."""

    def __init__(self, hookproof, address):
        self.hookproof = hookproof
        self.address = address
        self.id = uuid.uuid4().hex
        self.url = f"http://{address}/webhooks/billing"
        self.created = self.build_event("created", "active", 1)

    def build_event(self, event_type, status, version):
        data = {"subscriptionId": self.id, "status": status, "version": version}
        return {"id": f"{self.id}-{version}", "type": f"subscription.{event_type}", "data": data}

    def fire(self, *shots, together=False):
        return self.hookproof.fire(self.url, *shots, signing=SIGNING, together=together)

    def get_state(self):
        return self.send_request("GET", f"/state/{self.id}")

    def fail_next(self):
        self.send_request("POST", f"/test/fail-next/{self.id}")

    def send_request(self, method, path):
        with closing(http.client.HTTPConnection(self.address, timeout=30)) as connection:
            connection.request(method, path)
            return json.load(connection.getresponse())


@pytest.fixture
def subscription(hookproof, address):
    return Subscription(hookproof, address)


def get_results(replies):
    return [json.loads(reply.body).get("result", reply.status) for reply in replies]


def test_a_genuine_event_is_applied(subscription):
    assert get_results(subscription.fire(Shot(payload=subscription.created))) == ["processed"]
    assert subscription.get_state() == CREATED_STATE


def test_a_body_changed_after_signing_is_refused(subscription):
    forged = subscription.build_event("created", "canceled", 1)
    shot = Shot(payload=forged, signed_payload=subscription.created)

    assert get_results(subscription.fire(shot)) == [401]
    assert subscription.get_state() is None


@pytest.mark.parametrize(
    "override",
    [Shot(secret="wrong-secret"), Shot(timestamp_offset="-10m"), Shot(timestamp="NaN")],
    ids=["wrong secret", "stale timestamp", "non-numeric timestamp"],
)
def test_a_request_with_one_flaw_is_refused(subscription, override):
    assert get_results(subscription.fire(Shot(payload=subscription.created, **override))) == [401]
    assert subscription.get_state() is None


def test_a_duplicate_is_acknowledged_and_ignored(subscription):
    shot = Shot(payload=subscription.created)

    assert get_results(subscription.fire(shot, shot)) == ["processed", "duplicate"]
    assert subscription.get_state() == CREATED_STATE


def test_five_copies_at_one_instant_send_one_email(subscription):
    results = get_results(
        subscription.fire(*[Shot(payload=subscription.created)] * 5, together=True)
    )

    # A 409 requests a retry, in case the copy that is being processed fails.
    assert [result for result in results if result not in ("duplicate", 409)] == ["processed"]
    assert subscription.get_state() == CREATED_STATE


def test_a_late_older_event_does_not_undo_a_newer_one(subscription):
    updated = subscription.build_event("updated", "past_due", 2)
    subscription.fire(Shot(payload=updated), Shot(payload=subscription.created))

    assert subscription.get_state() == {"status": "past_due", "version": 2, "emails": 1}


def test_a_failure_is_reported_and_the_retry_applies_once(hookproof, subscription):
    subscription.fail_next()
    delivery = hookproof.send(
        subscription.url, subscription.created, signing=SIGNING, base_delay="10ms"
    )
    replies = [attempt.reply for attempt in delivery.assert_delivered().attempts]

    assert get_results(replies) == [500, "processed"]
    assert get_results(subscription.fire(Shot(payload=subscription.created))) == ["duplicate"]
    assert subscription.get_state() == CREATED_STATE
