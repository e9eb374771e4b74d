"""Deliveries that the sender has stored, and assertions on their outcomes."""

from collections.abc import Mapping, Sequence
from typing import Any

import grpc

from .._daemons import Daemons
from .._deadline import get_wait_seconds
from .._errors import HookproofError
from .._messages import build_message
from .._options import Duration
from ..v1 import sender_pb2 as pb
from ..v1.contract_pb2 import DeadLetterReason, State
from ..v1.trace_pb2 import GetTraceRequest, GetTraceResponse


class AsyncBaseDelivery:
    """The operations that do not depend on the destination."""

    def __init__(self, daemons: Daemons, id: str, event_id: str, duplicate: bool) -> None:
        self.id = id
        self.event_id = event_id
        #: True if the sender had already accepted this event for this URL.
        self.duplicate = duplicate
        self._daemons = daemons
        self._connection = daemons.sender
        self._stub = daemons.sender_stub

    def __repr__(self) -> str:
        return f"<Delivery {self.id} of event {self.event_id}>"

    async def get(self) -> pb.Delivery:
        """Returns the sender's current record of the delivery."""
        request = pb.GetDeliveryRequest(delivery_id=self.id)
        return (await self._connection.call_async(self._stub.GetDelivery, request)).delivery

    async def ended(self, timeout: Duration = "30s") -> pb.Delivery:
        """Waits up to `timeout` for any outcome, and returns the sender's record."""
        __tracebackhide__ = True
        timeout = get_wait_seconds(timeout)
        request = build_message(pb.AwaitDeliveryRequest, {}, delivery_id=self.id, timeout=timeout)
        try:
            return (await self._connection.call_async(self._stub.AwaitDelivery, request)).delivery
        except HookproofError as error:
            if error.code != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
            raise AssertionError(str(error)) from None

    async def retry_now(self, after_attempt: int = 0) -> None:
        """Skips the current wait, or the wait after `after_attempt` even if that is in flight."""
        request = pb.RetryNowRequest(delivery_id=self.id, after_attempt=after_attempt)
        await self._connection.call_async(self._stub.RetryNow, request)

    async def cancel(self) -> bool:
        """Cancels the delivery. Returns False if it had already ended."""
        return await cancel_deliveries(self._daemons, {"delivery_ids": [self.id]}) > 0

    async def replay(self, *, operator: str = "test", reason: str = "test") -> bool:
        """Starts a new run, which later assertions evaluate. Returns False if still pending."""
        return (
            await replay_deliveries(self._daemons, {"delivery_ids": [self.id]}, operator, reason)
            > 0
        )

    async def trace(self, *await_spans: str, timeout: Duration = "30s") -> GetTraceResponse:
        """Returns the trace once `await_spans` have arrived, by default the outcome span."""
        return await fetch_trace(self._daemons, self.id, await_spans or ["outcome"], timeout)


class AsyncDelivery(AsyncBaseDelivery):
    """A delivery to any URL. Assertions check the sender's own record."""

    async def assert_delivered(self, *, timeout: Duration = "30s") -> pb.Delivery:
        """Fails with the list of attempts unless the outcome is delivered."""
        __tracebackhide__ = True
        return _assert_state(await self.ended(timeout), State.STATE_DELIVERED)

    async def assert_dead_lettered(self, *, timeout: Duration = "30s") -> pb.Delivery:
        """Fails with the list of attempts unless the outcome is dead-lettered."""
        __tracebackhide__ = True
        return _assert_state(await self.ended(timeout), State.STATE_DEAD_LETTERED)


async def cancel_deliveries(daemons: Daemons, filter: Mapping[str, Any]) -> int:
    request = build_message(pb.CancelRequest, {}, filter=filter)
    return (await daemons.sender.call_async(daemons.sender_stub.Cancel, request)).cancelled


async def replay_deliveries(
    daemons: Daemons, filter: Mapping[str, Any], operator: str, reason: str
) -> int:
    request = build_message(pb.ReplayRequest, {}, filter=filter, operator=operator, reason=reason)
    return (await daemons.sender.call_async(daemons.sender_stub.Replay, request)).replayed


async def fetch_trace(
    daemons: Daemons, id: str, await_spans: Sequence[str], timeout: Duration | None
) -> GetTraceResponse:
    if await_spans:
        timeout = get_wait_seconds(timeout)
    request = build_message(GetTraceRequest, {}, id=id, await_spans=await_spans, timeout=timeout)
    return await daemons.verifier.call_async(daemons.trace_stub.GetTrace, request)


def _assert_state(record: pb.Delivery, expected: State.ValueType) -> pb.Delivery:
    __tracebackhide__ = True
    if record.state == expected:
        return record
    actual = State.Name(record.state)
    if record.outcome.reason:
        actual += f" ({DeadLetterReason.Name(record.outcome.reason)})"
    lines = [f"delivery {record.id} ended {actual}, not {State.Name(expected)}"]
    if record.outcome.detail:
        lines.append(record.outcome.detail)
    for attempt in record.attempts:
        lines.append(f"  attempt {attempt.number}: {attempt.reply.status or attempt.reply.detail}")
    raise AssertionError("\n".join(lines))
