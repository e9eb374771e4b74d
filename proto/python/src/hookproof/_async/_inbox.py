"""Inboxes: HTTP endpoints that send scripted responses and record requests for evaluation."""

import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import grpc
from typing_extensions import Unpack

from .._command import run_command_async
from .._deadline import get_wait_seconds
from .._errors import HookproofError
from .._expectations import apply_contract, build_match_request, build_verify_request
from .._messages import build_message
from .._options import (
    Duration,
    Fault,
    FinalState,
    MatchOptions,
    OutcomeOptions,
    Signing,
    Step,
    VerifyOptions,
)
from ..v1 import verifier_pb2 as pb
from ._delivery import AsyncBaseDelivery
from ._scope import AsyncScope


class AsyncInbox:
    """An endpoint on the verifier. Point a sender at `url`."""

    def __init__(self, scope: AsyncScope, name: str, url: str, signing: Signing | None) -> None:
        self.name = name
        self.url = url
        self.signing = signing
        self._scope = scope
        self._connection = scope.daemons.verifier
        self._stub = scope.daemons.verifier_stub

    def __repr__(self) -> str:
        return f"<Inbox {self.url}>"

    async def script(
        self, *steps: int | Fault | Step, event_id: str = "", once: bool = False
    ) -> None:
        """Sets the script of one event, of the next new event (`once`), or of all new events."""
        request = build_message(
            pb.SetScriptRequest, {}, inbox=self.name, event_id=event_id, script=steps, once=once
        )
        await self._connection.call_async(self._stub.SetScript, request)

    async def release(self, barrier: str) -> int:
        """Opens `barrier` for held and later requests. Returns the number that it held."""
        request = pb.ReleaseRequest(inbox=self.name, barrier=barrier)
        return (await self._connection.call_async(self._stub.Release, request)).released

    async def events(
        self, event_id: str = "", *, after_cursor: str = "", timeout: Duration = "30s"
    ) -> AsyncGenerator[pb.WatchResponse, None]:
        """Yields past and then live events, each an `attempt`, `answered` or `outcome`.

        With `event_id`, the iteration ends at that event's outcome. It raises AssertionError if it
        has not ended within `timeout`.
        """
        __tracebackhide__ = True
        request = pb.WatchRequest(
            inbox=self.name, event_id=event_id, after_cursor=after_cursor, whole_bodies=True
        )
        timeout_seconds = get_wait_seconds(timeout)
        attempt_count = 0
        events = self._connection.stream_responses_async(self._stub.Watch, request, timeout_seconds)
        try:
            async with aclosing(events):
                async for event in events:
                    attempt_count += event.HasField("attempt")
                    yield event
        except HookproofError as error:
            if error.code != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
            raise AssertionError(
                f"still waiting on inbox {self.name} after {timeout_seconds:.3g}s; "
                f"attempts received: {attempt_count}"
            ) from None

    async def await_attempts(
        self, count: int = 1, event_id: str = "", *, timeout: Duration = "30s"
    ) -> list[pb.ReceivedAttempt]:
        """Returns the first `count` requests as they arrive, without waiting for responses."""
        __tracebackhide__ = True
        attempts: list[pb.ReceivedAttempt] = []
        async with aclosing(self.events(event_id, timeout=timeout)) as events:
            while len(attempts) < count:
                event = await anext(events, None)
                if event is None:
                    raise AssertionError(f"the run ended after {len(attempts)} of {count} attempts")
                if event.HasField("attempt"):
                    attempts.append(event.attempt)
        return attempts

    async def attempts(self, event_id: str = "") -> list[pb.ReceivedAttempt]:
        """Returns the requests recorded so far, with their complete bodies."""
        request = pb.ListAttemptsRequest(
            inbox=self.name, event_id=event_id, page_size=1000, whole_bodies=True
        )
        attempts: list[pb.ReceivedAttempt] = []
        while True:
            page = await self._connection.call_async(self._stub.ListAttempts, request)
            attempts += page.attempts
            if not page.next_page_token:
                return attempts
            request.page_token = page.next_page_token

    async def report(
        self, event_id: str, state: FinalState, **details: Unpack[OutcomeOptions]
    ) -> None:
        """Reports to the verifier the outcome that your own sender recorded for `event_id`."""
        outcome = {**details, "state": state}
        request = build_message(
            pb.ReportOutcomeRequest, {}, inbox=self.name, event_id=event_id, outcome=outcome
        )
        await self._connection.call_async(self._stub.ReportOutcome, request)

    async def delivery(
        self, event_id: str = "", *, timeout: Duration = "30s"
    ) -> "AsyncInboxDelivery":
        """Waits until the sender has a delivery to this inbox, such as one from your application.

        Otherwise it raises AssertionError with the cause.
        """
        __tracebackhide__ = True
        fields = {"event_id": event_id, "timeout": get_wait_seconds(timeout)}
        request = build_message(pb.FindDeliveryRequest, fields, inbox=self.name)
        found = await self._connection.call_async(self._stub.FindDelivery, request)
        if not found.delivery_id:
            raise AssertionError(found.report)
        self._scope.register_delivery(found.delivery_id)
        return AsyncInboxDelivery(self, found.delivery_id, found.event_id)

    async def assert_event(self, **options: Unpack[MatchOptions]) -> pb.ReceivedAttempt:
        """Waits for a request that matches, and returns it. Fails with the closest request."""
        __tracebackhide__ = True
        matches = await self._assert_matches(None, options)
        return matches[0]

    async def assert_events(
        self, count: int, **options: Unpack[MatchOptions]
    ) -> list[pb.ReceivedAttempt]:
        """Asserts that exactly `count` events match, and returns a request of each, up to 100."""
        __tracebackhide__ = True
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"count: {count!r} is not a whole number that is at least 0")
        return await self._assert_matches(count, options)

    async def assert_no_event(self, **options: Unpack[MatchOptions]) -> None:
        """Asserts that no event matches, up to the end of `quiet_period`."""
        __tracebackhide__ = True
        await self._assert_matches(0, options)

    async def verify(
        self, event_id: str = "", **options: Unpack[VerifyOptions]
    ) -> pb.VerifyResponse:
        """Evaluates `event_id`, or else the first event. Your own sender's retries need a policy."""
        return await self._request_verdict(event_id, options)

    async def assert_delivered(
        self, event_id: str = "", **options: Unpack[VerifyOptions]
    ) -> pb.VerifyResponse:
        """Fails with the verifier's report unless the event was delivered with no violation."""
        __tracebackhide__ = True
        return _assert_passed(await self._request_verdict(event_id, options, "delivered"))

    async def assert_dead_lettered(
        self, event_id: str = "", **options: Unpack[VerifyOptions]
    ) -> pb.VerifyResponse:
        """Like `assert_delivered`, for a dead letter. For your own sender, `report` it first."""
        __tracebackhide__ = True
        return _assert_passed(await self._request_verdict(event_id, options, "dead_lettered"))

    async def _request_verdict(
        self, event_id: str, options: Mapping[str, Any], state: FinalState | None = None
    ) -> pb.VerifyResponse:
        __tracebackhide__ = True
        fields = {"expect_state": state, **options}
        request = build_verify_request(fields, inbox=self.name, event_id=event_id)
        if (contract := options.get("contract")) is not None:
            arguments = ["plan", "--format=json", "--", os.fspath(contract)]
            apply_contract(request, await run_command_async(arguments))
        return await self._connection.call_async(self._stub.Verify, request)

    async def _assert_matches(
        self, count: int | None, options: Mapping[str, Any]
    ) -> list[pb.ReceivedAttempt]:
        __tracebackhide__ = True
        request = build_match_request(options, inbox=self.name, count=count)
        result = await self._connection.call_async(self._stub.MatchEvents, request)
        if not result.passed:
            raise AssertionError(result.report)
        return list(result.matches)


class AsyncInboxDelivery(AsyncBaseDelivery):
    """A delivery to an inbox. The verifier checks its latest run, and a payload from `send`."""

    def __init__(
        self,
        inbox: AsyncInbox,
        id: str,
        event_id: str,
        duplicate: bool = False,
        payload: bytes | None = None,
    ) -> None:
        super().__init__(inbox._scope.daemons, id, event_id, duplicate)
        self.inbox = inbox
        self._payload = payload

    async def verify(self, **options: Unpack[VerifyOptions]) -> pb.VerifyResponse:
        """Returns the verdict without asserting that it passed."""
        return await self._request_verdict(options)

    async def assert_delivered(self, **options: Unpack[VerifyOptions]) -> pb.VerifyResponse:
        """Fails with the verifier's report unless it was delivered according to its policy."""
        __tracebackhide__ = True
        return _assert_passed(await self._request_verdict(options, "delivered"))

    async def assert_dead_lettered(self, **options: Unpack[VerifyOptions]) -> pb.VerifyResponse:
        """Fails with the verifier's report unless it was dead-lettered according to its policy."""
        __tracebackhide__ = True
        return _assert_passed(await self._request_verdict(options, "dead_lettered"))

    async def _request_verdict(
        self, options: Mapping[str, Any], state: FinalState | None = None
    ) -> pb.VerifyResponse:
        __tracebackhide__ = True
        fields = {"expect_body": self._payload, **options}
        return await self.inbox._request_verdict(self.event_id, fields, state)


def _assert_passed(verdict: pb.VerifyResponse) -> pb.VerifyResponse:
    __tracebackhide__ = True
    if not verdict.passed:
        raise AssertionError(verdict.report)
    return verdict


def get_destination_fields(to: AsyncInbox | str) -> dict[str, Any]:
    """Returns a request's `url` and, for an inbox that verifies signatures, its `signing`."""
    if not isinstance(to, AsyncInbox):
        return {"url": to}
    return {"url": to.url, "signing": to.signing} if to.signing else {"url": to.url}
