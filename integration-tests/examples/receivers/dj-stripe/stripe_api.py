"""A mock of the two resources that dj-stripe fetches from Stripe's API for a customer event."""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import urlsplit

# The `before` commands in drill.toml write each customer's current email address here.
CUSTOMER_DIRECTORY = Path(os.environ["CUSTOMER_DIRECTORY"])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        name = Path(urlsplit(self.path).path).name
        if name == "account":
            resource = {"id": "acct_example", "object": "account"}
        else:
            email = (CUSTOMER_DIRECTORY / name).read_text().strip()
            resource = {"id": name, "object": "customer", "email": email}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({**resource, "livemode": False, "metadata": {}}).encode())


def start_mock_api() -> str:
    """Returns the base URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"
