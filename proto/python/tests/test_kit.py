import socket
import subprocess
import sys
from datetime import datetime, timedelta

import grpc
import pytest

from hookproof import Hookproof, HookproofError, Locator, Shot, Signing, State, Step
from hookproof.v1.verifier_pb2 import SIGNATURE_CHECK_VALID

SIGNING = Signing(scheme="stripe", secrets=["whsec_example"])
EXTERNAL_SENDER_SOURCE = """
import sys, time, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for wait in (0, float(sys.argv[2])):
    time.sleep(wait)
    try:
        opener.open(sys.argv[1], b'{"id": "evt_1"}')
        break
    except OSError:
        pass
"""


def run_external_sender(hookproof, *script, retry_delay):
    inbox = hookproof.inbox(*script, event_id=Locator(json_pointer="/id"))
    subprocess.run(
        [sys.executable, "-c", EXTERNAL_SENDER_SOURCE, inbox.url, str(retry_delay)], check=True
    )
    return inbox


def test_delivery_succeeds_after_two_retries(hookproof):
    inbox = hookproof.inbox(500, 500, 200)
    delivery = hookproof.send(inbox, b"{}", max_attempts=4, base_delay="100ms", multiplier=2)
    assert len(delivery.assert_delivered().attempts) == 3


def test_failed_assertion_contains_verifier_report(hookproof):
    delivery = hookproof.send(hookproof.inbox(500), b"{}", max_attempts=2, base_delay="1ms")
    with pytest.raises(AssertionError, match="outcome-mismatch"):
        delivery.assert_delivered()
    with pytest.raises(AssertionError, match="attempts-mismatch"):
        delivery.assert_dead_lettered(expect_attempts=3)
    with pytest.raises(AssertionError, match="outcome-mismatch"):
        hookproof.send(hookproof.inbox(), b"{}").assert_dead_lettered()


def test_inconclusive_verdict_fails_assertion(hookproof):
    delivery = hookproof.send(hookproof.inbox(500, 200), b"{}", base_delay="1h")
    assert delivery.verify(timeout="50ms").inconclusive
    with pytest.raises(AssertionError):
        delivery.assert_delivered(timeout="50ms")


def test_url_delivery_assertions_check_sender_record(hookproof):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}/"
        delivery = hookproof.send(url, b"{}", schedule=["1ms"])
        assert len(delivery.assert_dead_lettered().attempts) == 2
        with pytest.raises(AssertionError, match=r"(?s)EXHAUSTED.*attempt 2: .*refused"):
            delivery.assert_delivered()
        with pytest.raises(AssertionError):
            hookproof.send(url, b"{}", base_delay="1h").assert_dead_lettered(timeout="50ms")


def test_event_stream_for_one_id_ends_at_outcome(hookproof):
    inbox = hookproof.inbox(500, 200)
    delivery = hookproof.send(inbox, b"{}", base_delay="1ms")
    kinds = [event.WhichOneof("event") for event in inbox.events(delivery.event_id)]
    assert kinds == ["attempt", "answered", "attempt", "answered", "outcome"]


def test_wait_fails_on_timeout_or_early_outcome(hookproof):
    inbox = hookproof.inbox()
    with pytest.raises(AssertionError, match="attempts received: 0"):
        list(inbox.events(timeout="50ms"))
    with pytest.raises(AssertionError, match="after 1 of 2 attempts"):
        inbox.await_attempts(2, hookproof.send(inbox, b"{}").event_id)


def test_external_sender_is_verified_against_declared_policy(hookproof):
    policy = {"windows": [("200ms", "10s")], "quiet_period": "50ms"}
    verdict = run_external_sender(hookproof, 500, 200, retry_delay=0.2).assert_delivered(**policy)
    assert verdict.event_id == "evt_1"
    with pytest.raises(AssertionError, match="retry-early"):
        run_external_sender(hookproof, 500, 200, retry_delay=0).assert_delivered(
            windows=[("1h", "2h")]
        )


def test_external_dead_letter_requires_reported_outcome(hookproof):
    inbox = run_external_sender(hookproof, 500, retry_delay=0)
    policy = {"windows": [(0, 10)], "quiet_period": "50ms"}
    with pytest.raises(AssertionError):
        inbox.assert_dead_lettered(**policy, timeout="200ms")
    inbox.report("evt_1", "dead_lettered", attempts=2, reason="exhausted")
    inbox.assert_dead_lettered("evt_1", **policy)


def test_barrier_blocks_only_its_ordering_key(hookproof):
    inbox = hookproof.inbox()
    inbox.script(Step(barrier="gate"), event_id="a1")
    deliveries = [
        hookproof.send(inbox, b"{}", event_id=id, ordering_key=id[0]) for id in ("a1", "a2")
    ]
    inbox.await_attempts(1, "a1")
    hookproof.send(inbox, b"{}", event_id="b1", ordering_key="b").assert_delivered()
    assert deliveries[0].get().state == State.STATE_IN_FLIGHT
    assert inbox.release("gate") == 1
    deliveries[1].assert_delivered()
    assert [attempt.event_id for attempt in inbox.attempts()] == ["a1", "b1", "a2"]


def test_requests_use_inbox_signing_by_default(hookproof):
    inbox = hookproof.inbox(signing=SIGNING)
    body = {"id": "evt_1"}
    verdict = hookproof.send(inbox, body, event_id="evt_1").assert_delivered()
    assert verdict.attempts[0].signature == SIGNATURE_CHECK_VALID
    shots = [Shot(payload=body, **overrides) for overrides in ({}, {"secret": "other"})]
    assert [reply.status for reply in hookproof.fire(inbox, *shots)] == [200, 401]
    assert hookproof.fire(inbox, shots[0], signing=None)[0].status == 401


def test_trace_contains_spans_of_both_daemons(hookproof):
    delivery = hookproof.send(hookproof.inbox(500, 200), b"{}", base_delay="1ms")
    trace = delivery.trace("outcome", "hookproof-verifier:POST", "hookproof-verifier:POST")
    assert {span.service for span in trace.spans} == {"hookproof-sender", "hookproof-verifier"}
    assert hookproof.trace(delivery.event_id).trace_id == delivery.get().trace_id


def test_retry_now_skips_scheduled_delay(hookproof):
    delivery = hookproof.send(hookproof.inbox(500, 200), b"{}", schedule=["1 day"])
    delivery.retry_now(after_attempt=1)
    delivery.assert_delivered(expect_attempts=2)


def test_assertions_evaluate_latest_run(hookproof):
    inbox = hookproof.inbox(500, 500, 200)
    delivery = hookproof.send(inbox, b"{}", max_attempts=1)
    first_verdict = delivery.assert_dead_lettered()
    assert delivery.replay()
    assert delivery.assert_dead_lettered().outcome.run == 2
    assert hookproof.replay(url_prefix=inbox.url) == 1
    assert delivery.assert_delivered(expect_attempts=1).outcome.run == 3
    assert delivery.assert_dead_lettered(run=1).outcome.run == 1
    assert delivery.assert_dead_lettered(after_cursor=first_verdict.cursor).outcome.run == 2


def test_daemons_expand_preset(hookproof):
    inbox = hookproof.inbox(400)
    delivery = hookproof.send(inbox, b"{}", preset="slack", max_attempts=2)
    assert [delay.seconds for delay in delivery.get().policy.schedule] == [0, 60, 300]
    # Unlike the default policy, this preset retries a 400.
    inbox.assert_dead_lettered(preset="slack", max_attempts=2, late_tolerance="20s")
    with pytest.raises(HookproofError, match=r"policy\.preset"):
        hookproof.send(inbox, b"{}", preset="acme")


def test_cancelled_delivery_can_be_replayed(hookproof):
    delivery = hookproof.send(hookproof.inbox(500, 200), b"{}", schedule=["1h"])
    delivery.inbox.await_attempts(1)
    assert not delivery.replay()
    assert delivery.cancel()
    assert delivery.ended().state == State.STATE_CANCELLED
    assert not delivery.cancel()
    assert delivery.replay()
    delivery.assert_delivered()


def test_publish_delivers_to_subscribed_endpoints(hookproof):
    tenant, invoices, users = hookproof.tenant(), hookproof.inbox(), hookproof.inbox()
    endpoint = tenant.endpoint(invoices, event_types=["invoice.*"], max_attempts=2)
    tenant.endpoint(users, event_types=["user.created"])
    published = tenant.publish("invoice.paid", {"n": 1}, ordering_key="customer")
    (delivery,) = published.deliveries
    assert delivery.assert_delivered().labels["endpoint"] == endpoint.id
    invoices.assert_delivered(published.event_id, expect_body={"n": 1})
    assert not users.attempts()
    assert tenant.publish(
        "invoice.paid", {"n": 1}, ordering_key="customer", event_id=published.event_id
    ).duplicate


def test_reenabled_endpoint_replays_dead_letters(hookproof):
    tenant, inbox = hookproof.tenant(), hookproof.inbox(410, 200)
    endpoint = tenant.endpoint(inbox)
    (dead_letter,) = tenant.publish("ping", b"{}").deliveries
    dead_letter.assert_dead_lettered()
    assert endpoint.get().disabled
    endpoint.update(disabled=False)
    assert endpoint.replay() == 1
    dead_letter.assert_delivered()


def test_update_preserves_rotated_secret(hookproof):
    tenant = hookproof.tenant()
    endpoint = tenant.endpoint(hookproof.inbox(signing=SIGNING))
    secret = endpoint.rotate_secret(overlap="1ms")
    new_inbox = hookproof.inbox(signing=Signing(scheme="stripe", secrets=[secret]))
    endpoint.update(hookproof.inbox())
    endpoint.update(new_inbox.url)
    tenant.publish("ping", {"id": "evt_1"}).deliveries[0].assert_delivered()
    assert new_inbox.attempts()[0].signature == SIGNATURE_CHECK_VALID


def test_close_cancels_deliveries_and_deletes_resources(hookproof):
    with Hookproof(hookproof.daemons) as inner:
        inbox = inner.inbox()
        delivery = inner.send(inbox, b"{}", not_before=datetime.now() + timedelta(hours=1))
        endpoint = inner.tenant().endpoint(inbox)
        inner.tenant().endpoint(inbox).delete()
    assert delivery.ended().state == State.STATE_CANCELLED
    for call in (inbox.attempts, endpoint.get):
        with pytest.raises(HookproofError) as error:
            call()
        assert error.value.code == grpc.StatusCode.NOT_FOUND


def test_attempts_returns_every_page(hookproof):
    inbox = hookproof.inbox()
    for _ in range(2):
        hookproof.fire(inbox, *[Shot(event_id="same")] * 501)
    assert len(inbox.attempts()) == 1002


def test_payload_over_default_grpc_limit_is_returned_complete(hookproof):
    inbox, payload = hookproof.inbox(), bytes(range(256)) * 20_000
    hookproof.send(inbox, payload).assert_delivered()
    assert inbox.attempts()[0].body == payload


def test_validation_error_names_field(hookproof):
    with pytest.raises(HookproofError, match=r"policy\.multiplier"):
        hookproof.send(hookproof.inbox(), b"{}", multiplier=-1)
