"""Lets concurrent calls share Submit requests, from any thread or event loop."""

import asyncio
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field

import grpc

from ._connection import Connection
from ._errors import HookproofError
from .v1.producer_pb2 import SubmitItem, SubmitRequest, SubmitResult, SubmitTarget
from .v1.producer_pb2_grpc import ProducerServiceStub

#: With two, this process prepares one request while the sender commits the other.
_MAX_REQUESTS_IN_FLIGHT = 2
#: A request takes no item that would exceed either limit, except as its first.
_MAX_REQUEST_ITEMS = 256
_MAX_REQUEST_BYTES = 1 << 20
#: Fewer calls are not worth two requests.
_MIN_ITEMS_TO_SPLIT = 32
#: The approximate memory of a queued call in addition to its encoded size.
_CALL_OVERHEAD_BYTES = 1024
#: An idle thread exits after this long, so that a client that is never closed can be collected.
_THREAD_IDLE_SECONDS = 10
#: A call that fails for one of these reasons is not repeated, so later calls need not wait for it.
_PERMANENT_REASONS = ("INVALID_FIELD", "LIMIT_EXCEEDED", "EVENT_CONFLICT")
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}


@dataclass(frozen=True)
class QueueLimits:
    #: Applies to a call's time in the queue, and then to its request.
    timeout_seconds: float | None = None
    max_queued_bytes: int | None = None


@dataclass(slots=True)
class Call:
    #: Calls with the same object send it once.
    target: SubmitTarget
    item: SubmitItem
    #: The approximate encoded size of `target` and `item`.
    byte_count: int
    ordering_key: str
    queued_at: float = field(default_factory=time.monotonic)
    #: A lock that the caller's thread is waiting to acquire, or the future that its task awaits.
    waiter: "threading.Lock | asyncio.Future[None]" = field(init=False)
    outcome: SubmitResult | Exception = field(init=False)

    def get_result(self) -> SubmitResult:
        """Raises an error of this call's own, with the event id that makes a repeat safe."""
        __tracebackhide__ = True
        outcome = self.outcome
        if isinstance(outcome, HookproofError):
            raise HookproofError(str(outcome), outcome.code, outcome.reason, self.item.event_id)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class SubmitQueue:
    """Each request blocks one of this queue's threads, so no caller's interruption affects it."""

    def __init__(self, connection: Connection, limits: QueueLimits) -> None:
        self.connection = connection
        self._stub = ProducerServiceStub(connection.channel)
        self._limits = limits
        # The lock protects all attributes below.
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._calls: deque[Call] = deque()
        self._queued_bytes = 0
        self._keys_in_flight: set[str] = set()
        self._request_count = 0
        self._threads: set[threading.Thread] = set()
        self._is_closed = False

    def submit(self, call: Call) -> SubmitResult:
        """Returns once the item is durable."""
        __tracebackhide__ = True
        call.waiter = lock = threading.Lock()
        lock.acquire()
        if self._append_call(call):
            lock.acquire()
        return call.get_result()

    async def submit_async(self, call: Call) -> SubmitResult:
        """Like `submit`. If the task is cancelled, the item is still sent."""
        __tracebackhide__ = True
        call.waiter = future = asyncio.get_running_loop().create_future()
        if self._append_call(call):
            await future
        return call.get_result()

    def close(self) -> None:
        """Rejects new calls, waits for the pending ones, and disconnects."""
        with self._lock:
            self._is_closed = True
            self._has_work.notify_all()
            threads = list(self._threads)
        for thread in threads:
            thread.join()
        self.connection.channel.close()

    async def close_async(self) -> None:
        # Tasks that were created before this call have not started, and must not be rejected.
        await asyncio.sleep(0)
        await asyncio.to_thread(self.close)

    def _append_call(self, call: Call) -> bool:
        """Returns False if it rejected `call`."""
        max_bytes = self._limits.max_queued_bytes
        with self._lock:
            if self._is_closed:
                message = "not sent: the client is closed"
                code = grpc.StatusCode.FAILED_PRECONDITION
                call.outcome = HookproofError(message, code, "CLIENT_CLOSED")
                return False
            if max_bytes is not None and self._queued_bytes >= max_bytes:
                message = (
                    f"not sent: {len(self._calls)} calls are queued, which reaches "
                    f"max_queued_bytes ({max_bytes}); wait for earlier calls, or raise that limit"
                )
                code = grpc.StatusCode.RESOURCE_EXHAUSTED
                call.outcome = HookproofError(message, code, "QUEUE_FULL")
                return False
            if not self._calls:
                self._wake_thread()
            self._calls.append(call)
            self._queued_bytes += call.byte_count + _CALL_OVERHEAD_BYTES
        return True

    def _wake_thread(self) -> None:
        if len(self._threads) > self._request_count:
            self._has_work.notify()
        elif len(self._threads) < _MAX_REQUESTS_IN_FLIGHT and not self._is_closed:
            thread = threading.Thread(target=self._run_thread, name="hookproof", daemon=True)
            thread.start()
            self._threads.add(thread)

    def _run_thread(self) -> None:
        while calls := self._wait_for_calls():
            self._execute_calls(calls)
            with self._lock:
                self._request_count -= 1
                self._keys_in_flight.difference_update(call.ordering_key for call in calls)
                stale_calls = self._remove_stale_calls(calls)
            _wake_callers(calls + stale_calls)
            # An idle thread must not retain the payloads of its last request.
            del calls, stale_calls

    def _wait_for_calls(self) -> list[Call]:
        """Returns the calls of the next request, or none if this thread must exit."""
        with self._lock:
            is_idle = False
            while not (calls := self._take_next_calls()):
                # A call that is still queued waits for the other thread's request, and that
                # thread then takes it.
                if self._is_closed or is_idle:
                    self._threads.remove(threading.current_thread())
                    return []
                is_idle = not self._has_work.wait(_THREAD_IDLE_SECONDS)
            self._request_count += 1
            self._keys_in_flight.update(call.ordering_key for call in calls if call.ordering_key)
            if self._calls:
                self._wake_thread()
            return calls

    def _take_next_calls(self) -> list[Call]:
        """Two requests can be committed in either order, so they never share an ordering key."""
        max_count = len(self._calls)
        if self._request_count == 0 and max_count >= _MIN_ITEMS_TO_SPLIT:
            max_count = (max_count + 1) // 2
        calls: list[Call] = []
        request_bytes = 0
        for _ in range(min(max_count, _MAX_REQUEST_ITEMS)):
            call = self._calls[0]
            if calls and request_bytes + call.byte_count > _MAX_REQUEST_BYTES:
                break
            if call.ordering_key in self._keys_in_flight:
                break
            request_bytes += call.byte_count
            calls.append(self._calls.popleft())
        self._queued_bytes -= request_bytes + len(calls) * _CALL_OVERHEAD_BYTES
        return calls

    def _remove_stale_calls(self, settled_calls: list[Call]) -> list[Call]:
        """Fails the calls that have timed out, and those that would overtake a failed call."""
        failed_keys = {
            call.ordering_key
            for call in settled_calls
            if isinstance(call.outcome, Exception)
            and getattr(call.outcome, "reason", "") not in _PERMANENT_REASONS
        } - {""}
        timeout = self._limits.timeout_seconds
        oldest_time = time.monotonic() - (timeout or float("inf"))
        if not self._calls or (not failed_keys and self._calls[0].queued_at >= oldest_time):
            return []
        stale_calls = []
        calls, self._calls = self._calls, deque()
        for call in calls:
            if call.queued_at < oldest_time:
                message = f"not sent: the call was queued for its whole timeout of {timeout} s"
                call.outcome = HookproofError(message, grpc.StatusCode.DEADLINE_EXCEEDED)
                failed_keys.add(call.ordering_key)
            elif call.ordering_key and call.ordering_key in failed_keys:
                message = (
                    "not sent: an earlier call with this ordering_key failed; repeat both in order"
                )
                code = grpc.StatusCode.ABORTED
                call.outcome = HookproofError(message, code, "EARLIER_CALL_FAILED")
            else:
                self._calls.append(call)
                continue
            self._queued_bytes -= call.byte_count + _CALL_OVERHEAD_BYTES
            stale_calls.append(call)
        return stale_calls

    def _execute_calls(self, calls: list[Call]) -> None:
        """Sets each outcome, with as many consecutive requests as the sender's limits require."""
        max_count = len(calls)
        while calls:
            outcomes: list[SubmitResult | Exception]
            try:
                outcomes = self._send_request(calls[:max_count])
            except Exception as error:
                is_too_large = getattr(error, "reason", "") == "LIMIT_EXCEEDED"
                if is_too_large and max_count > 1:
                    max_count = (max_count + 1) // 2
                    continue
                outcomes = [error] * (1 if is_too_large else len(calls))
            for call, outcome in zip(calls, outcomes, strict=False):
                call.outcome = outcome
            calls = calls[len(outcomes) :]

    def _send_request(self, calls: list[Call]) -> list[SubmitResult | Exception]:
        """Returns the outcomes of the first `calls`, as many as the sender executed."""
        request = SubmitRequest()
        target_indexes: dict[int, int] = {}
        for call in calls:
            if (index := target_indexes.get(id(call.target))) is None:
                index = target_indexes[id(call.target)] = len(target_indexes)
                request.targets.append(call.target)
            call.item.target_index = index
            request.items.append(call.item)
        response = self.connection.call(self._stub.Submit, request, self._limits.timeout_seconds)
        outcomes: list[SubmitResult | Exception] = []
        for _, result in zip(calls, response.results, strict=True):
            if not result.HasField("error"):
                outcomes.append(result)
            elif (error := result.error).reason == "RESPONSE_FULL":
                break
            else:
                code = _STATUS_CODES[error.code]
                outcomes.append(HookproofError(error.message, code, error.reason))
        return outcomes


def _wake_callers(calls: list[Call]) -> None:
    """Wakes each event loop once, since that takes a system call."""
    futures_by_loop = defaultdict(list)
    for call in calls:
        if isinstance(call.waiter, asyncio.Future):
            futures_by_loop[call.waiter.get_loop()].append(call.waiter)
        else:
            call.waiter.release()
    for loop, futures in futures_by_loop.items():
        # After a cancellation, the loop may already be closed.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(_complete_futures, futures)


def _complete_futures(futures: "list[asyncio.Future[None]]") -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)
