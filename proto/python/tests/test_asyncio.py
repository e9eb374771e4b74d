"""The asyncio API. The blocking API is derived from it, so the other files test its logic too."""

import asyncio
import inspect
import re

import grpc
import pytest

import hookproof as package
from hookproof import AsyncHookproof, HookproofError, State


async def post_until_success(url):
    """A sender that makes progress only while the test's event loop runs."""
    host, port, path = re.fullmatch(r"http://(.*?):(\d+)(.*)", url).groups()
    for _ in range(2):
        await asyncio.sleep(0.01)
        reader, writer = await asyncio.open_connection(host, port)
        writer.write(f"POST {path} HTTP/1.1\r\nhost: a\r\nx-event-id: a\r\n\r\n".encode())
        await reader.readline()
        writer.close()


async def assert_sender_runs_during_assertion(hookproof):
    inbox = await hookproof.inbox(500, 200)
    sender = asyncio.create_task(post_until_success(inbox.url))
    await inbox.assert_delivered(windows=[(0, 20)], quiet_period=0.01, expect_attempts=2)
    await sender


@pytest.mark.asyncio
async def test_assertion_does_not_block_loop_of_pytest_asyncio(async_hookproof):
    await assert_sender_runs_during_assertion(async_hookproof)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_assertion_does_not_block_loop_of_anyio(async_hookproof):
    await assert_sender_runs_during_assertion(async_hookproof)


@pytest.mark.asyncio
async def test_concurrent_waits_are_not_limited_by_thread_pool(async_hookproof):
    inbox = await async_hookproof.inbox()
    # The default executor has at most 32 threads.
    waits = [asyncio.create_task(inbox.await_attempts(1, f"evt_{n}")) for n in range(40)]
    for n in reversed(range(40)):
        await async_hookproof.send(inbox, {"n": n}, event_id=f"evt_{n}")
        assert (await waits[n])[0].json == {"n": n}


@pytest.mark.asyncio
async def test_failures_raise_as_in_blocking_api(async_hookproof):
    inbox = await async_hookproof.inbox(400)
    with pytest.raises(AssertionError, match="attempts received: 0"):
        await inbox.await_attempts(timeout="10ms")
    with pytest.raises(AssertionError, match="outcome-mismatch"):
        await (await async_hookproof.send(inbox, b"{}")).assert_delivered()
    with pytest.raises(HookproofError, match=r"policy\.multiplier"):
        await async_hookproof.send(inbox, b"{}", multiplier=-1)


def test_cancelled_waits_end_and_close_cleans_up(hookproof):
    async def run_scenario():
        async with AsyncHookproof(hookproof.daemons) as kit:
            inbox = await kit.inbox(503)
            endpoint = await kit.tenant().endpoint(inbox)
            delivery = await kit.send(inbox, b"{}", base_delay="1h")
            for wait in (delivery.ended("1h"), inbox.await_attempts(2, timeout="1h")):
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(wait, 0.05)
        assert (await delivery.ended()).state == State.STATE_CANCELLED
        with pytest.raises(HookproofError) as error:
            await endpoint.get()
        assert error.value.code == grpc.StatusCode.NOT_FOUND

    asyncio.run(run_scenario())


@pytest.mark.parametrize("name", [name for name in package.__all__ if name.startswith("Async")])
def test_blocking_class_has_no_coroutine(name):
    for _, method in inspect.getmembers(getattr(package, name.removeprefix("Async"))):
        assert not inspect.iscoroutinefunction(method) and not inspect.isasyncgenfunction(method)
