"""The client that an application uses in production."""

import os
from collections.abc import Mapping
from typing import Any

from typing_extensions import Self, Unpack

from .._connection import Connection, OptionalPath
from .._messages import parse_duration
from .._options import Duration, Payload, PublishOptions, SendOptions
from .._producer import Producer, PublishResult, SendResult
from .._submit_queue import QueueLimits
from .._trace_context import load_trace_reader
from ..v1.endpoint_pb2_grpc import EndpointServiceStub
from ..v1.sender_pb2_grpc import SenderServiceStub


class AsyncClient:
    """Sends and publishes through a running sender. Concurrent calls share requests."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token_file: OptionalPath = None,
        ca_file: OptionalPath = None,
        timeout: Duration = "30s",
        max_queued_bytes: int = 256 << 20,
    ) -> None:
        """The defaults are HOOKPROOF_SENDER, HOOKPROOF_TOKEN_FILE and HOOKPROOF_CA_FILE.

        `timeout` limits a call's time in the queue, and then its request. A call fails with the
        reason QUEUE_FULL while `max_queued_bytes` are queued.
        """
        sender = address or os.environ.get("HOOKPROOF_SENDER")
        if not sender:
            raise ValueError(
                "give the sender's address as HOST:PORT or a URL, or set HOOKPROOF_SENDER"
            )
        token_file = token_file or os.environ.get("HOOKPROOF_TOKEN_FILE")
        ca_file = ca_file or os.environ.get("HOOKPROOF_CA_FILE")
        timeout_seconds = parse_duration(timeout).total_seconds()
        if timeout_seconds <= 0 or max_queued_bytes <= 0:
            raise ValueError(
                f"timeout ({timeout}) and max_queued_bytes ({max_queued_bytes}) must be above 0"
            )
        self._producer = Producer(
            lambda: Connection("sender", sender, token_file, ca_file),
            QueueLimits(timeout_seconds, max_queued_bytes),
        )
        self._read_trace_context = load_trace_reader()

    @property
    def sender(self) -> Connection:
        """The connection, whose `call(method, request)` adds the token to a stub's method."""
        return self._producer.queue.connection

    @property
    def sender_stub(self) -> SenderServiceStub:
        return SenderServiceStub(self.sender.channel)

    @property
    def endpoint_stub(self) -> EndpointServiceStub:
        return EndpointServiceStub(self.sender.channel)

    async def send(self, url: str, payload: Payload, **options: Unpack[SendOptions]) -> SendResult:
        """Enqueues a webhook, and returns once it is durable."""
        call = self._producer.build_call({"url": url}, payload, self._add_trace_context(options))
        result = await self._producer.queue.submit_async(call)
        return SendResult(result.delivery_ids[0], call.item.event_id, result.duplicate)

    async def publish(
        self, tenant: str, event_type: str, payload: Payload, **options: Unpack[PublishOptions]
    ) -> PublishResult:
        """Sends an event to each endpoint of `tenant` that subscribes to its type."""
        destination = {"tenant": tenant, "event_type": event_type}
        call = self._producer.build_call(destination, payload, self._add_trace_context(options))
        result = await self._producer.queue.submit_async(call)
        return PublishResult(call.item.event_id, list(result.delivery_ids), result.duplicate)

    async def close(self) -> None:
        """Rejects new calls, waits for the pending ones, and disconnects. It cancels nothing."""
        await self._producer.queue.close_async()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _add_trace_context(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds the caller's active span, unless `options` has a trace context."""
        if options.get("traceparent") is None and (context := self._read_trace_context()):
            return {**options, **context}
        return options
