"""Tests retries and backoff as a receiver observes them. No test sleeps or does arithmetic on time."""

import pytest

from hookproof import DeadLetterReason, Policy, Step

POLICY = Policy(
    max_attempts=4,
    base_delay="100ms",
    multiplier=2,
    max_delay="400ms",
    retry_on=[408, 429, 500, 502, 503, 504],
)
INVOICE = {"type": "invoice.paid", "invoice": "inv_1"}


def get_statuses(verdict):
    return [attempt.answer.status for attempt in verdict.attempts]


def test_a_500_is_retried_with_backoff_and_the_same_bytes(hookproof):
    inbox = hookproof.inbox(500, 500, 200)
    verdict = hookproof.send(inbox, INVOICE, **POLICY).assert_delivered()

    assert get_statuses(verdict) == [500, 500, 200]
    assert [wait.allowed.min.ToMilliseconds() for wait in verdict.waits] == [100, 200]


@pytest.mark.parametrize("status", POLICY["retry_on"])
def test_each_retryable_status_is_retried(hookproof, status):
    inbox = hookproof.inbox(status, 204)
    hookproof.send(inbox, INVOICE, **POLICY).assert_delivered(expect_attempts=2)


@pytest.mark.parametrize("fault", ["reset", "close", "hang"])
def test_a_lost_connection_or_a_timeout_is_retried(hookproof, fault):
    policy = POLICY | Policy(retry_on=["timeout", "connection"], attempt_timeout="1s")
    inbox = hookproof.inbox(fault, 200)
    hookproof.send(inbox, INVOICE, **policy).assert_delivered(expect_attempts=2)


def test_a_400_is_not_retried(hookproof):
    inbox = hookproof.inbox(400, 200)
    verdict = hookproof.send(inbox, INVOICE, **POLICY).assert_dead_lettered()

    assert get_statuses(verdict) == [400]
    assert verdict.outcome.reason == DeadLetterReason.DEAD_LETTER_REASON_NOT_RETRYABLE


def test_waits_stop_growing_at_the_cap_and_attempts_at_the_limit(hookproof):
    inbox = hookproof.inbox(Step(status=503, times=4), 200)
    delivery = hookproof.send(inbox, INVOICE, **POLICY | Policy(max_delay="150ms"))
    verdict = delivery.assert_dead_lettered()

    assert get_statuses(verdict) == [503] * 4
    assert [wait.allowed.max.ToMilliseconds() for wait in verdict.waits] == [100, 150, 150]
    assert len(hookproof.deliveries(event_id=delivery.event_id, states=["dead_lettered"])) == 1


def test_jitter_stays_in_its_range_and_varies_between_events(hookproof):
    inbox = hookproof.inbox(500, 200)
    deliveries = [hookproof.send(inbox, {"n": n}, **POLICY, jitter_ratio=0.2) for n in range(20)]
    for delivery in deliveries:
        delivery.assert_delivered(expect_attempts=2)

    waits = {delivery.get().attempts[0].planned_delay.ToMilliseconds() for delivery in deliveries}
    assert len(waits) > 1
    assert all(80 <= wait <= 120 for wait in waits)


def test_retry_after_is_honoured_with_time_scale(hookproof):
    inbox = hookproof.inbox(Step(status=429, retry_after="2m"), 204)
    delivery = hookproof.send(inbox, INVOICE, **POLICY, time_scale=600)
    delivery.assert_delivered(expect_attempts=2)

    assert delivery.get().attempts[0].planned_delay.seconds == 120


def test_concurrent_events_have_separate_attempt_counts(hookproof):
    inbox = hookproof.inbox(200)
    inbox.script(500, 500, 200, event_id="retried")
    retried = hookproof.send(inbox, INVOICE, event_id="retried", **POLICY)
    immediate = hookproof.send(inbox, INVOICE, event_id="immediate", **POLICY)

    assert get_statuses(immediate.assert_delivered()) == [200]
    assert get_statuses(retried.assert_delivered()) == [500, 500, 200]
