"""Builds the calls of `send` and `publish`, for both the production client and the test fixture."""

import os
import pickle
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ._connection import Connection
from ._messages import build_message, convert_bytes
from ._options import Payload
from ._submit_queue import Call, QueueLimits, SubmitQueue
from .v1 import producer_pb2 as pb
from .v1.endpoint_pb2 import PublishRequest
from .v1.sender_pb2 import EnqueueRequest

_ITEM_KEYS = ("event_id", "ordering_key", "traceparent", "tracestate", "labels", "not_before")
#: The cache of targets is emptied when its keys reach this total size.
_MAX_CACHED_KEY_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class SendResult:
    delivery_id: str
    event_id: str
    #: True if the sender had already accepted this event for this URL.
    duplicate: bool


@dataclass(frozen=True, slots=True)
class PublishResult:
    event_id: str
    #: One for each endpoint that subscribes to the event's type.
    delivery_ids: list[str]
    #: True if the tenant already had this event.
    duplicate: bool


class _ProcessState:
    """What a forked child must not share with its parent."""

    def __init__(self, queue: SubmitQueue) -> None:
        self.queue = queue
        # `os.urandom` would release the GIL in each call, and the application may seed `random`.
        self.random = random.Random()


class Producer:
    def __init__(self, connect: Callable[[], Connection], limits: QueueLimits) -> None:
        """Calls `connect` now, and again in each forked child that uses this object."""
        self._connect = connect
        self._limits = limits
        self._states: dict[int, _ProcessState] = {}
        # Converting a policy costs more than the rest of a call, and most calls repeat one.
        self._targets: dict[bytes, tuple[pb.SubmitTarget, int]] = {}
        self._cached_key_bytes = 0
        self._get_state()

    @property
    def queue(self) -> SubmitQueue:
        return self._get_state().queue

    def build_call(
        self, destination: Mapping[str, Any], payload: Payload, options: Mapping[str, Any]
    ) -> Call:
        """`destination` has `url` for Enqueue, or `tenant` and `event_type` for Publish."""
        shared = {**destination, **options}
        fields = {key: shared.pop(key) for key in _ITEM_KEYS if key in shared}
        target, target_bytes = self._get_target("url" in destination, shared)
        if all(isinstance(value, str) for value in fields.values()) and not (
            "labels" in fields or "not_before" in fields
        ):
            item = pb.SubmitItem(**fields)
        else:
            item = build_message(pb.SubmitItem, fields)
        # The id is generated here, so that a call whose outcome is unknown can be repeated.
        if not item.event_id:
            item.event_id = f"evt_{self._get_state().random.getrandbits(128):032x}"
        byte_count = target_bytes + item.ByteSize()
        if payload is not None:
            item.payload = payload_bytes = convert_bytes("payload", payload)
            byte_count += len(payload_bytes)
        return Call(target, item, byte_count, item.ordering_key)

    def _get_state(self) -> _ProcessState:
        process_id = os.getpid()
        if state := self._states.get(process_id):
            return state
        # `setdefault` is atomic, so the threads of a child agree on one queue without a lock.
        state = _ProcessState(SubmitQueue(self._connect(), self._limits))
        return self._states.setdefault(process_id, state)

    def _get_target(self, is_enqueue: bool, fields: dict[str, Any]) -> tuple[pb.SubmitTarget, int]:
        """Returns the target and its encoded size."""
        try:
            key = pickle.dumps((is_enqueue, fields))
        except (pickle.PicklingError, TypeError, AttributeError):
            # A generator or a read-only mapping is a valid option, but cannot be part of a key.
            return _build_target(is_enqueue, fields)
        if cached := self._targets.get(key):
            return cached
        if self._cached_key_bytes >= _MAX_CACHED_KEY_BYTES:
            self._targets.clear()
            self._cached_key_bytes = 0
        self._cached_key_bytes += len(key)
        return self._targets.setdefault(key, _build_target(is_enqueue, fields))


def _build_target(is_enqueue: bool, fields: dict[str, Any]) -> tuple[pb.SubmitTarget, int]:
    # The error for an unknown option lists the fields of these requests, which are all the options.
    request = build_message(EnqueueRequest if is_enqueue else PublishRequest, fields)
    values: Any = {field.name: value for field, value in request.ListFields()}
    target = pb.SubmitTarget(enqueue=values) if is_enqueue else pb.SubmitTarget(publish=values)
    return target, target.ByteSize()
