"""The entry point of the kit."""

import uuid
from typing import overload

from typing_extensions import Self, Unpack

from .._daemons import Daemons
from .._messages import build_message
from .._options import (
    Duration,
    Fault,
    Filter,
    FireOptions,
    InboxOptions,
    Payload,
    SendOptions,
    Shot,
    Signing,
    SignOptions,
    Step,
)
from .._signed_request import SignedRequest
from ..v1 import sender_pb2 as pb
from ..v1.trace_pb2 import GetTraceResponse
from ..v1.verifier_pb2 import CreateInboxRequest, DeleteInboxRequest, SignRequest
from ._checks import audit_async, drill_async
from ._delivery import (
    AsyncDelivery,
    cancel_deliveries,
    fetch_trace,
    replay_deliveries,
)
from ._inbox import AsyncInbox, AsyncInboxDelivery, get_destination_fields
from ._scope import AsyncScope
from ._tenant import AsyncTenant


class AsyncHookproof:
    """Creates inboxes, deliveries and endpoints, and cleans them up on `close`."""

    audit = staticmethod(audit_async)
    drill = staticmethod(drill_async)

    def __init__(self, daemons: Daemons | None = None) -> None:
        """Without `daemons`, calls `Daemons.join_or_start` and closes the result on `close`."""
        self._scope = AsyncScope(daemons)
        self.daemons = self._scope.daemons

    async def inbox(
        self, *script: int | Fault | Step, **options: Unpack[InboxOptions]
    ) -> AsyncInbox:
        """Creates an inbox that responds to each event with `script`. The last step repeats."""
        __tracebackhide__ = True
        verifier = self.daemons.verifier
        stub = self.daemons.verifier_stub
        request = build_message(CreateInboxRequest, options, script=script)
        created = await verifier.call_async(stub.CreateInbox, request)
        self._scope.register_deletion(
            verifier, stub.DeleteInbox, DeleteInboxRequest(inbox=created.name)
        )
        return AsyncInbox(self._scope, created.name, created.url, options.get("signing"))

    @overload
    async def send(
        self, to: AsyncInbox, payload: Payload, **options: Unpack[SendOptions]
    ) -> AsyncInboxDelivery: ...
    @overload
    async def send(
        self, to: str, payload: Payload, **options: Unpack[SendOptions]
    ) -> AsyncDelivery: ...
    async def send(
        self, to: AsyncInbox | str, payload: Payload, **options: Unpack[SendOptions]
    ) -> AsyncInboxDelivery | AsyncDelivery:
        """Enqueues a webhook on the sender, and returns once it is stored."""
        __tracebackhide__ = True
        call = self.daemons.producer.build_call(get_destination_fields(to), payload, options)
        result = await self.daemons.producer.queue.submit_async(call)
        delivery_id, item = result.delivery_ids[0], call.item
        if not result.duplicate:
            self._scope.register_delivery(delivery_id)
        if isinstance(to, AsyncInbox):
            return AsyncInboxDelivery(
                to, delivery_id, item.event_id, result.duplicate, item.payload
            )
        return AsyncDelivery(self.daemons, delivery_id, item.event_id, result.duplicate)

    async def fire(
        self, to: AsyncInbox | str, *shots: Shot, **options: Unpack[FireOptions]
    ) -> list[pb.Reply]:
        """Sends each of `shots` once, exactly as specified, and returns the replies in order.

        A reply has at most the first 4 KiB of its body.
        """
        __tracebackhide__ = True
        request = build_message(
            pb.FireRequest, {**get_destination_fields(to), **options}, shots=shots
        )
        response = await self.daemons.sender.call_async(self.daemons.sender_stub.Fire, request)
        return [result.reply for result in response.results]

    async def sign(
        self, payload: Payload, signing: Signing, **options: Unpack[SignOptions]
    ) -> SignedRequest:
        """Signs `payload` without sending it, for a client such as FastAPI's TestClient."""
        __tracebackhide__ = True
        request = build_message(SignRequest, options, payload=payload, signing=signing)
        signed = await self.daemons.verifier.call_async(self.daemons.verifier_stub.Sign, request)
        return SignedRequest(dict(signed.headers), signed.body, signed.url, signed.event_id)

    def tenant(self, name: str = "") -> AsyncTenant:
        """Returns the tenant `name`, or a tenant with a unique name."""
        return AsyncTenant(self._scope, name or f"test-{uuid.uuid4().hex}")

    async def deliveries(self, **filter: Unpack[Filter]) -> list[pb.Delivery]:
        """Returns the sender's records that match `filter`, including those of other tests."""
        request = build_message(pb.ListDeliveriesRequest, {}, filter=filter, page_size=1000)
        records: list[pb.Delivery] = []
        while True:
            page = await self.daemons.sender.call_async(
                self.daemons.sender_stub.ListDeliveries, request
            )
            records += page.deliveries
            if not page.next_page_token:
                return records
            request.page_token = page.next_page_token

    async def replay(
        self, *, operator: str = "test", reason: str = "test", **filter: Unpack[Filter]
    ) -> int:
        """Replays the dead letters that match `filter`, and returns their number."""
        return await replay_deliveries(self.daemons, filter, operator, reason)

    async def cancel(self, **filter: Unpack[Filter]) -> int:
        """Cancels the pending deliveries that match `filter`, and returns their number."""
        return await cancel_deliveries(self.daemons, filter)

    async def trace(
        self, id: str, *await_spans: str, timeout: Duration | None = None
    ) -> GetTraceResponse:
        """Returns the trace of a trace, delivery or event `id` once `await_spans` have arrived."""
        return await fetch_trace(self.daemons, id, await_spans, timeout)

    async def close(self) -> None:
        """Cancels this object's pending deliveries, and deletes its endpoints and inboxes."""
        await self._scope.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
