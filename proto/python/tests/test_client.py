"""The production client, against a sender process and against a server that a test controls."""

import asyncio
import gc
import json
import multiprocessing
import os
import queue
import socket
import subprocess
import tracemalloc
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime, timedelta
from pathlib import Path

import grpc
import pytest
from opentelemetry.sdk.trace import TracerProvider

from hookproof import AsyncClient, Client, HookproofError, State
from hookproof.v1.producer_pb2 import SubmitResponse
from hookproof.v1.producer_pb2_grpc import add_ProducerServiceServicer_to_server
from hookproof.v1.sender_pb2 import ListDeliveriesRequest

#: No test lets a delivery to this URL become due.
URL = "http://receiver.invalid/"
TOMORROW = datetime.now() + timedelta(days=1)
TIMEOUT_SECONDS = 60


class Sender:
    """A sender process on a reserved port, so that it can restart at the same address."""

    def __init__(self, address, directory):
        self.address = address
        self.directory = directory
        self.process = None

    def start(self, *flags):
        binary = Path(os.environ["HOOKPROOF_BIN_DIR"], "hookproof-sender")
        command = [binary, "--listen", self.address, "--data-dir", self.directory, *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        with self.process.stdout as stdout:
            assert json.loads(stdout.readline())["grpc"] == self.address
        return self.address

    def kill(self):
        self.process.kill()
        self.process.wait()

    def list_deliveries(self):
        with Client(self.address) as client:
            request = ListDeliveriesRequest(page_size=1000)
            return client.sender_stub.ListDeliveries(request, wait_for_ready=True).deliveries

    def list_event_ids(self):
        return [delivery.event_id for delivery in self.list_deliveries()]


@pytest.fixture
def sender(tmp_path):
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        sender = Sender(f"127.0.0.1:{reservation.getsockname()[1]}", tmp_path / "store")
        yield sender
        sender.kill()


class MockSender:
    def __init__(self):
        self.requests = queue.Queue()

    def Submit(self, request, context):
        results = Future()
        context.add_callback(results.cancel)
        self.requests.put((request, results))
        return SubmitResponse(results=results.result())

    async def read_request(self):
        """Returns the next request, its event ids, and the function that responds to it."""
        request, results = await asyncio.to_thread(self.requests.get, timeout=TIMEOUT_SECONDS)
        event_ids = [item.event_id for item in request.items]
        successes = [{"delivery_ids": [event_id]} for event_id in event_ids]
        return request, event_ids, lambda *custom: results.set_result(custom or successes)


@pytest.fixture
def mock_sender():
    mock, server = MockSender(), grpc.server(ThreadPoolExecutor(4))
    add_ProducerServiceServicer_to_server(mock, server)
    mock.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield mock
    server.stop(None).wait()


@pytest.mark.asyncio
async def test_lone_call_is_sent_at_once_and_waiting_calls_share_a_request(mock_sender):
    async with AsyncClient(mock_sender.address) as client:

        def send(event_id):
            return asyncio.create_task(client.send(URL, b"{}", event_id=event_id, max_attempts=3))

        tasks = [send("a")]
        _, first_ids, respond_to_first = await mock_sender.read_request()
        cancelled = send("b")
        _, second_ids, respond = await mock_sender.read_request()
        publish = client.publish("acme", "paid", b"{}", event_id="d")
        tasks += [send("c"), asyncio.create_task(publish), send("e")]
        cancelled.cancel()
        await asyncio.sleep(0)
        respond()
        request, third_ids, respond = await mock_sender.read_request()
        assert [first_ids, second_ids, third_ids] == [["a"], ["b"], ["c", "d", "e"]]
        assert [target.WhichOneof("kind") for target in request.targets] == ["enqueue", "publish"]

        respond({"delivery_ids": ["c"]}, *[{"error": {"reason": "RESPONSE_FULL"}}] * 2)
        _, fourth_ids, respond = await mock_sender.read_request()
        assert fourth_ids == ["d", "e"]
        respond()
        respond_to_first()
        a, c, d, e = await asyncio.gather(*tasks)
        assert [a.delivery_id, c.delivery_id, *d.delivery_ids, e.delivery_id] == list("acde")


@pytest.mark.asyncio
async def test_call_neither_overtakes_nor_outlives_failed_call_with_its_key(mock_sender):
    async with AsyncClient(mock_sender.address) as client:

        def send(event_id):
            call = client.send(URL, b"{}", event_id=event_id, ordering_key=event_id[0])
            return asyncio.create_task(call)

        tasks = [send("a1")]
        _, _, respond = await mock_sender.read_request()
        tasks += [send("a2"), send("b1")]
        await asyncio.sleep(0)
        respond({"error": {"code": 14, "reason": "STORE_UNAVAILABLE"}})
        _, event_ids, respond = await mock_sender.read_request()
        respond()
        assert event_ids == ["b1"]
        first, second, _ = await asyncio.gather(*tasks, return_exceptions=True)
        assert (first.code, first.event_id) == (grpc.StatusCode.UNAVAILABLE, "a1")
        assert (second.reason, second.event_id) == ("EARLIER_CALL_FAILED", "a2")


@pytest.mark.asyncio
async def test_stalled_sender_causes_timeouts_and_full_queue(mock_sender):
    async with AsyncClient(mock_sender.address, timeout="100ms", max_queued_bytes=1) as client:
        calls = [client.send(URL, b"{}") for _ in range(100)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {(error.code, error.reason) for error in errors} == {
        (grpc.StatusCode.DEADLINE_EXCEEDED, ""),
        (grpc.StatusCode.RESOURCE_EXHAUSTED, "QUEUE_FULL"),
    }


@pytest.mark.asyncio
async def test_concurrent_calls_keep_order_and_fail_alone_within_request_limit(sender):
    async with AsyncClient(sender.start("--max-request", "16KiB")) as client:

        def send(event_id, size=1000, **options):
            options |= {"event_id": event_id, "not_before": TOMORROW, "ordering_key": "key"}
            return client.send(URL, b"a" * size, **options)

        event_ids = [f"evt_{index}" for index in range(300)]
        calls = [send(event_id) for event_id in event_ids]
        calls[9:9] = [
            send("evt_0", size=1),
            send("invalid", multiplier=-1),
            send("large", size=20_000),
            send("unencodable", max_attempts=-1),
        ]
        results = await asyncio.gather(*calls, return_exceptions=True)
        reasons = [error.reason for error in results[9:12]]
        assert reasons == ["EVENT_CONFLICT", "INVALID_FIELD", "LIMIT_EXCEEDED"]
        assert isinstance(results[12], ValueError)
        assert sender.list_event_ids() == event_ids
        assert (await send("evt_0")).duplicate


@pytest.mark.asyncio
async def test_each_caller_has_its_own_trace_and_close_cancels_nothing(sender):
    tracer, trace_ids = TracerProvider().get_tracer("test"), []

    async def send_in_span():
        with tracer.start_as_current_span("caller") as span:
            trace_ids.append(f"{span.get_span_context().trace_id:032x}")
            await client.send(URL, b"{}", not_before=TOMORROW, ordering_key="key")

    async with AsyncClient(sender.start()) as client:
        tasks = [asyncio.create_task(send_in_span()) for _ in range(5)]
    deliveries = sender.list_deliveries()
    await asyncio.gather(*tasks)
    assert [delivery.trace_id for delivery in deliveries] == trace_ids
    assert {delivery.state for delivery in deliveries} == {State.STATE_SCHEDULED}
    with pytest.raises(HookproofError, match="the client is closed"):
        await client.publish("acme", "paid", b"{}")


def test_calls_that_crash_interrupts_are_stored_once_when_repeated(sender):
    event_ids = []

    def run_producer(_):
        try:
            while True:
                event_ids.append(client.send(URL, b"{}", not_before=TOMORROW).event_id)
                if len(event_ids) >= 100:
                    sender.kill()
        except HookproofError as error:
            assert error.code == grpc.StatusCode.UNAVAILABLE
            return error.event_id

    with Client(sender.start()) as client, ThreadPoolExecutor(40) as executor:
        failed_ids = list(executor.map(run_producer, range(40)))
        sender.start()
        grpc.channel_ready_future(client.sender.channel).result(TIMEOUT_SECONDS)
        for event_id in failed_ids:
            client.send(URL, b"{}", event_id=event_id, not_before=TOMORROW)
    assert sorted(sender.list_event_ids()) == sorted(event_ids + failed_ids)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_children_send_through_client_of_their_parent(sender):
    with Client(sender.start()) as client, ExitStack() as cleanups:

        def send():
            client.send(URL, b"{}", not_before=TOMORROW)

        send()
        for _ in range(2):
            child = multiprocessing.get_context("fork").Process(target=send)
            child.start()
            cleanups.callback(child.kill)
            child.join(TIMEOUT_SECONDS)
            assert child.exitcode == 0
        send()
    assert len(sender.list_event_ids()) == 4


@pytest.mark.asyncio
async def test_long_lived_client_does_not_grow(sender):
    async def measure_memory(numbers):
        # Every call has its own URL and ordering key, so that each cache and set gets new entries.
        async def run_producer():
            for number in numbers:
                url, key = f"{URL}{number:01500}", f"{number:0900}"
                await client.send(url, b"{}", ordering_key=key, not_before=TOMORROW)

        await asyncio.gather(*(run_producer() for _ in range(64)))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    async with AsyncClient(sender.start()) as client:
        tracemalloc.start()
        try:
            initial_bytes = await measure_memory(iter(range(200)))
            assert await measure_memory(iter(range(200, 3500))) - initial_bytes < 2 << 20
        finally:
            tracemalloc.stop()
