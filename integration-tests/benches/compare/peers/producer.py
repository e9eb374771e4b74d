"""Python producers, like those of queue.mjs: `producer.py hookproof|redis-streams ADDRESS STYLE`.

STYLE is `asyncio` or `threads`. The program enqueues the workload that is posted to its port.
"""

import asyncio
import base64
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import redis
import redis.asyncio
import uvloop
from redis.utils import HIREDIS_AVAILABLE

from hookproof import AsyncClient, Client, Signing

KIND, ADDRESS, STYLE = sys.argv[1:]
SIGNING: Signing = {"scheme": "standard-webhooks", "secrets": ["whsec_" + "a" * 44]}

#: Takes an event id, a URL and a body. With asyncio, its result must be awaited.
Enqueue = Callable[[str, str, bytes], Any]


def connect_client() -> Enqueue:
    if KIND == "hookproof":
        client = AsyncClient(ADDRESS) if STYLE == "asyncio" else Client(ADDRESS)
        return lambda event_id, url, body: client.send(
            url, body, event_id=event_id, signing=SIGNING, max_attempts=3, schedule=["1s"]
        )
    assert HIREDIS_AVAILABLE
    module: Any = redis.asyncio if STYLE == "asyncio" else redis
    pool = module.Redis(host="127.0.0.1", port=int(ADDRESS))
    return lambda event_id, url, body: pool.xadd(
        "hooks", {"id": event_id, "url": url, "body": body}
    )


def run_producer(url: str, bodies: Iterator[tuple[int, bytes]]) -> None:
    for index, body in bodies:
        enqueue(f"{index}-{time.monotonic_ns()}", url, body)


async def run_async_producer(url: str, bodies: Iterator[tuple[int, bytes]]) -> None:
    for index, body in bodies:
        await enqueue(f"{index}-{time.monotonic_ns()}", url, body)


def produce_workload(url: str, total: int, producer_count: int) -> None:
    texts = (base64.b64encode(os.urandom(768))[11:] for _ in range(total))
    bodies = enumerate([b'{"data":"' + text + b'"}' for text in texts])
    if STYLE == "asyncio":
        tasks = [loop.create_task(run_async_producer(url, bodies)) for _ in range(producer_count)]
        loop.run_until_complete(asyncio.gather(*tasks))
        return
    with ThreadPoolExecutor(producer_count) as executor:
        list(executor.map(lambda _: run_producer(url, bodies), range(producer_count)))


class WorkloadHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        workload = json.loads(self.rfile.read(int(self.headers["content-length"])))
        produce_workload(workload["url"], workload["total"], workload["producers"])
        self.send_response(204)
        self.end_headers()


loop = uvloop.new_event_loop()
enqueue = connect_client()
server = HTTPServer(("127.0.0.1", 0), WorkloadHandler)
print(json.dumps({"port": server.server_port}), flush=True)
server.serve_forever()
