"""Tenants, their endpoints, and fan-out."""

from dataclasses import dataclass
from typing import Any

from typing_extensions import Unpack

from .._daemons import Daemons
from .._messages import build_message
from .._options import Duration, EndpointOptions, Payload, PublishOptions
from ..v1 import endpoint_pb2 as pb
from ._delivery import AsyncDelivery, replay_deliveries
from ._inbox import AsyncInbox, get_destination_fields
from ._scope import AsyncScope


@dataclass(frozen=True)
class AsyncPublished:
    """One event, with a delivery for each endpoint that subscribes to its type."""

    event_id: str
    deliveries: list[AsyncDelivery]
    duplicate: bool


class AsyncEndpoint:
    """A registered destination."""

    def __init__(self, daemons: Daemons, tenant: str) -> None:
        self.tenant = tenant
        self.id = ""
        #: The newest secret that the sender generated, if any.
        self.secret = ""
        self._settings: dict[str, Any] = {}
        self._daemons = daemons
        self._connection = daemons.sender
        self._stub = daemons.endpoint_stub

    def __repr__(self) -> str:
        return f"<Endpoint {self.id} of tenant {self.tenant}>"

    async def get(self) -> pb.Endpoint:
        """Returns the sender's record, which includes `disabled` and `disabled_reason`."""
        request = pb.GetEndpointRequest(tenant=self.tenant, id=self.id)
        return (await self._connection.call_async(self._stub.GetEndpoint, request)).endpoint

    async def update(
        self, to: AsyncInbox | str | None = None, **changes: Unpack[EndpointOptions]
    ) -> None:
        """Applies `changes` to the settings. This enables the endpoint unless `disabled` is set."""
        settings = {**self._settings, **(get_destination_fields(to) if to else {}), **changes}
        fields = {"id": self.id, **settings, "tenant": self.tenant}
        request = pb.PutEndpointRequest(endpoint=build_message(pb.Endpoint, fields))
        response = await self._connection.call_async(self._stub.PutEndpoint, request)
        self.id = response.endpoint.id
        self.secret = response.generated_secret or self.secret
        # The secrets are not retained, so that the next update does not undo a rotation.
        signing = {**(settings.get("signing") or {}), "secrets": None}
        self._settings = {**settings, "id": self.id, "signing": signing}

    async def rotate_secret(self, secret: str = "", *, overlap: Duration | None = None) -> str:
        """Sets and returns a new secret. The previous secret also signs during `overlap`."""
        key_fields = {"tenant": self.tenant, "id": self.id}
        request = build_message(pb.RotateSecretRequest, key_fields, secret=secret, overlap=overlap)
        self.secret = (
            await self._connection.call_async(self._stub.RotateSecret, request)
        ).generated_secret
        return secret or self.secret

    async def replay(self, *, operator: str = "test", reason: str = "test") -> int:
        """Replays the endpoint's dead letters, and returns their number."""
        labels = {"tenant": self.tenant, "endpoint": self.id}
        return await replay_deliveries(self._daemons, {"labels": labels}, operator, reason)

    async def delete(self) -> None:
        """Deletes the endpoint, and cancels its pending deliveries."""
        request = pb.DeleteEndpointRequest(tenant=self.tenant, id=self.id)
        await self._connection.call_async(self._stub.DeleteEndpoint, request)


class AsyncTenant:
    """One customer's endpoints."""

    def __init__(self, scope: AsyncScope, name: str) -> None:
        self.name = name
        self._scope = scope

    async def endpoint(
        self, to: AsyncInbox | str, **options: Unpack[EndpointOptions]
    ) -> AsyncEndpoint:
        """Registers an inbox or a URL. Without `signing`, the sender generates a secret."""
        daemons = self._scope.daemons
        endpoint = AsyncEndpoint(daemons, self.name)
        await endpoint.update(to, **options)
        request = pb.DeleteEndpointRequest(tenant=self.name, id=endpoint.id)
        self._scope.register_deletion(daemons.sender, daemons.endpoint_stub.DeleteEndpoint, request)
        return endpoint

    async def publish(
        self, event_type: str, payload: Payload, **options: Unpack[PublishOptions]
    ) -> AsyncPublished:
        """Sends an event to each endpoint that subscribes to its type."""
        daemons = self._scope.daemons
        destination = {"tenant": self.name, "event_type": event_type}
        call = daemons.producer.build_call(destination, payload, options)
        result = await daemons.producer.queue.submit_async(call)
        event_id = call.item.event_id
        deliveries = [
            AsyncDelivery(daemons, id, event_id, result.duplicate) for id in result.delivery_ids
        ]
        return AsyncPublished(event_id, deliveries, result.duplicate)
