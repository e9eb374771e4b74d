"""The daemons and the cleanup list that the objects of one test share."""

import os
from contextlib import AsyncExitStack
from typing import Any

import grpc

from .._connection import Connection
from .._daemons import Daemons
from .._errors import HookproofError
from ..v1.sender_pb2 import CancelRequest, DeliveryFilter

_MAX_IDS_PER_FILTER = 1000


class AsyncScope:
    def __init__(self, daemons: Daemons | None) -> None:
        """Without `daemons`, calls `Daemons.join_or_start` and closes the result on `close`."""
        self._exit_stack = AsyncExitStack()
        self._delivery_ids: list[str] = []
        self._process_id = os.getpid()
        self.daemons = daemons or self._exit_stack.enter_context(Daemons.join_or_start())

    def register_delivery(self, delivery_id: str) -> None:
        """Makes `close` cancel the delivery if it is still pending."""
        self._delivery_ids.append(delivery_id)

    def register_deletion(self, connection: Connection, method: Any, request: object) -> None:
        """Makes `close` call `method`, ignoring a resource that the test already deleted."""

        async def delete_if_exists() -> None:
            try:
                await connection.call_async(method, request)
            except HookproofError as error:
                if error.code != grpc.StatusCode.NOT_FOUND:
                    raise

        self._exit_stack.push_async_callback(delete_if_exists)

    async def close(self) -> None:
        # A forked child that leaves a `with` block must not delete its parent's resources.
        if os.getpid() != self._process_id:
            return
        async with self._exit_stack:
            while ids := self._delivery_ids[-_MAX_IDS_PER_FILTER:]:
                del self._delivery_ids[-_MAX_IDS_PER_FILTER:]
                request = CancelRequest(filter=DeliveryFilter(delivery_ids=ids))
                await self.daemons.sender.call_async(self.daemons.sender_stub.Cancel, request)
