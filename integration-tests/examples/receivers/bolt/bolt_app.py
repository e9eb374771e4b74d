"""A Slack Bolt app for channel events, served by Flask.

pip install flask slack-bolt && hookproof drill drill.toml
"""

import os
import sqlite3
from contextlib import closing
from typing import Any

from flask import Flask, Response, abort, request
from slack_bolt import App
from slack_bolt.adapter.flask import SlackRequestHandler
from slack_bolt.authorization import AuthorizeResult

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS events (id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS channels (id TEXT PRIMARY KEY, status TEXT, emails INTEGER);
"""


def open_database() -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(os.environ.get("DATABASE", "channels.db")))


with open_database() as sql:
    sql.executescript(SCHEMA)


def authorize_team(team_id: str) -> AuthorizeResult:
    """Replaces Bolt's default, which calls Slack's API to check a bot token."""
    return AuthorizeResult(enterprise_id=None, team_id=team_id)


# By default Bolt responds before a listener runs, so a crash loses an acknowledged event.
bolt = App(authorize=authorize_team, process_before_response=True)


@bolt.event("channel_created")
def store_channel(body: dict[str, Any], event: dict[str, Any]) -> None:
    with open_database() as sql, sql:
        if sql.execute("INSERT OR IGNORE INTO events VALUES (:event_id)", body).rowcount:
            sql.execute(
                """INSERT INTO channels VALUES (:id, 'active', 1)
                   ON CONFLICT (id) DO UPDATE SET emails = emails + 1""",
                event["channel"],
            )


@bolt.event("channel_archive")
def archive_channel(event: dict[str, Any]) -> None:
    with open_database() as sql, sql:
        sql.execute(
            """INSERT INTO channels VALUES (:channel, 'archived', 0)
               ON CONFLICT (id) DO UPDATE SET status = 'archived'""",
            event,
        )


app = Flask(__name__)
handler = SlackRequestHandler(bolt)


@app.post("/webhooks/slack")
def receive_webhook() -> Response:
    # Bolt parses the body before it verifies the signature, and does not catch the errors.
    if request.is_json and not isinstance(request.get_json(), dict):
        abort(400)
    return handler.handle(request)


@app.get("/state/<channel_id>")
def get_channel_state(channel_id: str) -> dict[str, object]:
    """The drill's probe. Serve it in tests only."""
    query = "SELECT status, emails FROM channels WHERE id = ?"
    with open_database() as sql:
        status, emails = sql.execute(query, [channel_id]).fetchone() or abort(404)
    return {"status": status, "emails": emails}
