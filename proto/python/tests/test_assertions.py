"""Assertions on an application's own deliveries, and on requests. Each runs in both APIs."""

import asyncio
import inspect
import re

import pytest

from hookproof import HookproofError, Signing, State
from hookproof.v1.verifier_pb2 import SIGNATURE_CHECK_OUTSIDE_TOLERANCE, SIGNATURE_CHECK_VALID

INVOICE = {"type": "invoice.paid", "data": {"id": "inv_1", "total": 100}}


class BlockingProxy:
    """Runs each coroutine of an asyncio object to its end, so that one test covers both APIs."""

    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        member = getattr(self.target, name)
        if not callable(member):
            return member

        def call(*arguments, **options):
            result = member(*(getattr(item, "target", item) for item in arguments), **options)
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
            return BlockingProxy(result) if type(result).__name__.startswith("Async") else result

        return call


@pytest.fixture(params=["blocking", "asyncio"])
def kit(request, hookproof, async_hookproof):
    return hookproof if request.param == "blocking" else BlockingProxy(async_hookproof)


def test_delivery_of_application_has_all_that_send_returns(kit):
    inbox, tenant = kit.inbox(503, 503, 200), kit.tenant()
    tenant.endpoint(inbox, schedule=["1h"])
    published = tenant.publish("invoice.paid", INVOICE)
    delivery = inbox.delivery()
    assert (delivery.id, delivery.event_id) == (published.deliveries[0].id, published.event_id)
    delivery.retry_now(after_attempt=1)
    delivery.assert_dead_lettered(expect_attempts=2)
    assert delivery.replay()
    assert inbox.delivery(published.event_id).assert_delivered().outcome.run == 2


def test_close_cancels_delivery_that_was_found(kit, hookproof):
    inbox = kit.inbox(503)
    tenant = type(hookproof)(hookproof.daemons).tenant()
    endpoint = tenant.endpoint(inbox.url, schedule=["1h"])
    tenant.publish("invoice.paid", INVOICE)
    delivery = inbox.delivery()
    kit.close()
    assert delivery.ended().state == State.STATE_CANCELLED
    endpoint.delete()


def test_missing_delivery_fails_with_diagnosis(kit):
    inbox, other_inbox = kit.inbox(), kit.inbox()
    event_id = kit.send(other_inbox, INVOICE).event_id
    for assertion in (inbox.delivery, inbox.assert_delivered):
        with pytest.raises(AssertionError, match=re.escape(other_inbox.name)):
            assertion(event_id, timeout="10ms")


def test_single_policy_fields_are_compared(kit):
    delivery = kit.send(kit.inbox(503, 200), INVOICE, max_attempts=4, base_delay="10ms")
    delivery.assert_delivered(expect_policy={"max_attempts": 4, "base_delay": 0.01})
    with pytest.raises(AssertionError, match=r"policy-mismatch.*unlimited_attempts"):
        delivery.assert_delivered(expect_policy={"max_attempts": "unlimited"})


def test_contract_file_supplies_policy_and_tolerances(kit, tmp_path):
    contract = tmp_path / "contract.toml"
    contract.write_text('[policy]\nschedule = ["10ms"]\n[timing]\nearly = "7ms"\nlate = "9s"\n')
    delivery = kit.send(kit.inbox(503, 200), INVOICE, schedule=["10ms"])
    verdict = delivery.assert_delivered(contract=contract, late_tolerance="20s")
    assert (verdict.early_tolerance.ToMilliseconds(), verdict.late_tolerance.seconds) == (7, 20)
    contract.write_text('[policy]\nschedule = ["1h"]\n')
    with pytest.raises(AssertionError, match="retry-early"):
        delivery.assert_delivered(contract=contract)
    with pytest.raises(AssertionError, match="policy-mismatch"):
        kit.send(kit.inbox(200), INVOICE, schedule=["10ms"]).assert_delivered(contract=contract)
    with pytest.raises(ValueError, match="cannot compare max_age"):
        delivery.assert_delivered(expect_policy={"max_age": None})
    with pytest.raises(TypeError, match="contract already sets the policy"):
        delivery.assert_delivered(contract=contract, max_attempts=2)
    with pytest.raises(HookproofError, match=r"missing\.toml"):
        delivery.assert_delivered(contract="missing.toml")


@pytest.mark.parametrize(
    ("name", "matching", "mismatching"),
    [
        ("headers", {"X-Shop": "a", "x-attempt": True, "x-none": None}, {"x-shop": "b"}),
        ("headers", {"x-none": False}, {"x-none": True}),
        ("headers", {"x-attempt": 1}, {"x-shop": None}),
        ("body", dict(reversed(INVOICE.items())), {}),
        ("json", INVOICE, {"type": "invoice.paid"}),
        ("json_subset", '{"data": {"total": 1e2}}', {"data": {"total": 99}}),
        ("json_schema", {"required": ["type"]}, False),
    ],
)
def test_request_condition(kit, name, matching, mismatching):
    inbox = kit.inbox()
    delivery = kit.send(inbox, INVOICE, headers={"x-shop": "a"})
    delivery.assert_delivered(**{f"expect_{name}": matching})
    with pytest.raises(AssertionError, match="request-mismatch"):
        delivery.assert_delivered(**{f"expect_{name}": mismatching})
    assert inbox.assert_event(**{name: matching}).json == INVOICE
    with pytest.raises(AssertionError, match="Closest"):
        inbox.assert_event(**{name: mismatching}, timeout="10ms")


def test_events_are_counted_without_retries(kit):
    inbox = kit.inbox(503, 200)
    inbox.assert_no_event(quiet_period="1ms")
    for number in range(2):
        kit.send(inbox, {"n": number}, base_delay="1ms").assert_delivered()
    fast = {"timeout": "10ms", "quiet_period": "1ms"}
    assert [request.json["n"] for request in inbox.assert_events(2, **fast)] == [0, 1]
    inbox.assert_events(1, body=b'{"n": 1}', method="post", path="/", **fast)
    inbox.assert_no_event(json={"n": 2}, **fast)
    for count in (0, 1, 3):
        with pytest.raises(AssertionError):
            inbox.assert_events(count, **fast)
    with pytest.raises(AssertionError):
        inbox.assert_no_event(json={"n": 1}, **fast)


def test_condition_that_would_be_ignored_is_rejected(hookproof):
    inbox = hookproof.inbox()
    with pytest.raises(TypeError, match="did you mean json_subset"):
        inbox.assert_no_event(json_subst={})
    with pytest.raises(ValueError, match="json is empty"):
        inbox.assert_event(json="")
    with pytest.raises(TypeError, match="keep one"):
        inbox.assert_event(json={}, body={})
    with pytest.raises(ValueError, match="count"):
        inbox.assert_events(None)
    with pytest.raises(ValueError, match="cannot compare cap_after_jitter"):
        inbox.assert_delivered(expect_policy={"cap_after_jitter": False})


def test_signed_request_passes_signature_check(kit):
    signing = Signing(scheme="svix", secrets=["whsec_ZXhhbXBsZSBzZWNyZXQsIG5vdCBmb3IgcmVhbCB1c2U="])
    inbox = kit.inbox(signing=signing)
    for offset in (0, "-1h"):
        signed = kit.sign(INVOICE, signing, event_id="evt_1", timestamp_offset=offset)
        kit.fire(inbox, {"payload": signed.body, "set_headers": signed.headers}, signing=None)
    assert [(request.event_id, request.signature) for request in inbox.attempts()] == [
        ("evt_1", SIGNATURE_CHECK_VALID),
        ("evt_1", SIGNATURE_CHECK_OUTSIDE_TOLERANCE),
    ]
