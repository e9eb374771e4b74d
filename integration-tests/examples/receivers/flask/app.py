"""A Flask receiver for user events sent through Svix, verified by Svix's own SDK.

pip install flask svix
export WEBHOOK_SECRET=whsec_ZXhhbXBsZS1zZWNyZXQtZm9yLWZsYXNr
hookproof drill drill.toml
"""

import json
import os
import sqlite3
from contextlib import closing
from typing import Any

from flask import Flask, abort, request
from svix.webhooks import Webhook, WebhookVerificationError

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS events (id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS users (id TEXT PRIMARY KEY, name TEXT, version INTEGER);
CREATE TABLE IF NOT EXISTS welcomes (user TEXT);
"""

app = Flask(__name__)
webhook = Webhook(os.environ["WEBHOOK_SECRET"])


def open_database() -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(os.environ.get("DATABASE", "users.db")))


with open_database() as sql:
    sql.executescript(SCHEMA)


@app.post("/webhooks/users")
def receive_webhook() -> tuple[str, int]:
    try:
        # get_data, because the signature is over the bytes and not over the parsed JSON.
        webhook.verify(request.get_data(), dict(request.headers))
        event = json.loads(request.get_data())
    except (WebhookVerificationError, ValueError):
        # The SDK raises ValueError for a signature that it cannot parse.
        abort(400)
    if not isinstance(event, dict):
        abort(400)
    if event["type"] in ("user.created", "user.updated"):
        # Svix signs its id header, so it can be trusted.
        apply_event(request.headers["svix-id"], event)
    return "", 204


def apply_event(event_id: str, event: dict[str, Any]) -> None:
    """The claim and the work are one transaction, so a failure leaves neither."""
    with open_database() as sql, sql:
        if not sql.execute("INSERT OR IGNORE INTO events VALUES (?)", [event_id]).rowcount:
            return
        sql.execute(
            """INSERT INTO users VALUES (:id, :name, :version)
               ON CONFLICT (id) DO UPDATE SET name = :name, version = :version
               WHERE version < :version""",
            event["data"],
        )
        if event["type"] == "user.created":
            sql.execute("INSERT INTO welcomes VALUES (:id)", event["data"])


@app.get("/test/users/<user>")
def get_user_state(user: str) -> dict[str, object]:
    """The drill's probe. Serve it in tests only."""
    query = "SELECT name, (SELECT count(*) FROM welcomes WHERE user = id) FROM users WHERE id = ?"
    with open_database() as sql:
        name, welcomes = sql.execute(query, [user]).fetchone() or abort(404)
    return {"name": name, "welcomes": welcomes}
