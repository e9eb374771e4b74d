"""A thin client of Hookproof's sender and verifier. The daemons do all evaluation.

Under pytest, request the `hookproof` or `async_hookproof` fixture. Elsewhere, use
`with Hookproof() as hookproof` or `async with AsyncHookproof() as hookproof`.
In production, use `Client` or `AsyncClient`.
"""

from ._async._checks import audit_async, drill_async
from ._async._client import AsyncClient
from ._async._delivery import AsyncDelivery
from ._async._inbox import AsyncInbox, AsyncInboxDelivery
from ._async._kit import AsyncHookproof
from ._async._tenant import AsyncEndpoint, AsyncPublished, AsyncTenant
from ._daemons import Daemons
from ._errors import HookproofError
from ._http_message import add_accessors
from ._options import CustomScheme, Duration, Locator, Payload, Policy, Shot, Signing, Step
from ._producer import PublishResult, SendResult
from ._report import Check, Report
from ._signed_request import SignedRequest
from ._sync._checks import audit, drill
from ._sync._client import Client
from ._sync._delivery import Delivery
from ._sync._inbox import Inbox, InboxDelivery
from ._sync._kit import Hookproof
from ._sync._tenant import Endpoint, Published, Tenant
from .v1.contract_pb2 import DeadLetterReason, State
from .v1.sender_pb2 import Reply
from .v1.verifier_pb2 import ReceivedAttempt

add_accessors(ReceivedAttempt)
add_accessors(Reply)

__all__ = [
    "AsyncClient",
    "AsyncDelivery",
    "AsyncEndpoint",
    "AsyncHookproof",
    "AsyncInbox",
    "AsyncInboxDelivery",
    "AsyncPublished",
    "AsyncTenant",
    "Check",
    "Client",
    "CustomScheme",
    "Daemons",
    "DeadLetterReason",
    "Delivery",
    "Duration",
    "Endpoint",
    "Hookproof",
    "HookproofError",
    "Inbox",
    "InboxDelivery",
    "Locator",
    "Payload",
    "Policy",
    "PublishResult",
    "Published",
    "ReceivedAttempt",
    "Reply",
    "Report",
    "SendResult",
    "Shot",
    "SignedRequest",
    "Signing",
    "State",
    "Step",
    "Tenant",
    "audit",
    "audit_async",
    "drill",
    "drill_async",
]
