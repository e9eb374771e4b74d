"""A Flask receiver for Twilio's message status callbacks, verified by Twilio's own SDK.

pip install flask twilio && hookproof drill drill.toml
"""

import os
import sqlite3
from contextlib import closing

from flask import Flask, abort, request
from twilio.request_validator import RequestValidator

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS callbacks (token TEXT PRIMARY KEY, message_id TEXT, status TEXT);
CREATE INDEX IF NOT EXISTS callbacks_by_message ON callbacks (message_id);
"""
# A callback has no version or time, but a message only moves forward through these statuses.
STATUS_ORDER = ["queued", "sent", "failed", "undelivered", "delivered", "read"]

app = Flask(__name__)
validator = RequestValidator(os.environ["TWILIO_AUTH_TOKEN"])


def open_database() -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(os.environ.get("DATABASE", "messages.db")))


with open_database() as sql:
    sql.executescript(SCHEMA)


@app.post("/webhooks/twilio")
def receive_webhook() -> tuple[str, int]:
    # Twilio signs the URL that it called. Behind a proxy, request.url must still be that URL.
    if not validator.validate(
        request.url, request.form, request.headers.get("X-Twilio-Signature", "")
    ):
        abort(403)
    token = request.headers["I-Twilio-Idempotency-Token"]
    if (status := request.form["MessageStatus"]) in STATUS_ORDER:
        row = [token, request.form["MessageSid"], status]
        with open_database() as sql, sql:
            sql.execute("INSERT OR IGNORE INTO callbacks VALUES (?, ?, ?)", row)
    return "", 204


@app.get("/state/<message_id>")
def get_message_state(message_id: str) -> dict[str, object]:
    """The drill's probe. Serve it in tests only."""
    with open_database() as sql:
        rows = sql.execute("SELECT status FROM callbacks WHERE message_id = ?", [message_id])
        statuses = [status for (status,) in rows] or abort(404)
    return {"status": max(statuses, key=STATUS_ORDER.index), "emails": statuses.count("sent")}
