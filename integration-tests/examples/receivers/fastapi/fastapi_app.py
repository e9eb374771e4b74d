"""A FastAPI receiver for Stripe's customer events, verified by Stripe's own SDK.

pip install fastapi stripe uvicorn && hookproof drill drill.toml
"""

import os
import sqlite3
from contextlib import closing

import stripe
from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS events (id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS customers (
    id TEXT PRIMARY KEY, name TEXT, changed_at INTEGER, emails INTEGER, is_deleted INTEGER
);
"""

app = FastAPI()
secret = os.environ["STRIPE_WEBHOOK_SECRET"]


def open_database() -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(os.environ.get("DATABASE", "customers.db")))


with open_database() as sql:
    sql.executescript(SCHEMA)


@app.post("/webhooks/stripe")
async def receive_webhook(request: Request) -> None:
    signature = request.headers.get("stripe-signature", "")
    try:
        event = stripe.Webhook.construct_event(await request.body(), signature, secret)
    except (ValueError, stripe.SignatureVerificationError) as error:
        raise HTTPException(400) from error
    if event.type in ("customer.created", "customer.updated", "customer.deleted"):
        await run_in_threadpool(apply_event, event)


def apply_event(event: stripe.Event) -> None:
    customer = event.data.object
    row = {"id": customer["id"], "name": customer["name"], "time": event.created}
    with open_database() as sql, sql:
        if not sql.execute("INSERT OR IGNORE INTO events VALUES (?)", [event.id]).rowcount:
            return
        if event.type == "customer.created":
            sql.execute(
                """INSERT INTO customers VALUES (:id, :name, :time, 1, FALSE)
                   ON CONFLICT (id) DO UPDATE SET emails = emails + 1""",
                row,
            )
        elif event.type == "customer.updated":
            update = "UPDATE customers SET name = :name, changed_at = :time"
            if not sql.execute("SELECT 1 FROM customers WHERE id = :id", row).fetchone():
                # Stripe redelivers after any failure. The exception also rolls back the claim.
                raise HTTPException(409, "the customer has not been created yet")
            sql.execute(f"{update} WHERE id = :id AND changed_at <= :time", row)
        else:
            # The row remains as a tombstone, so that a late event cannot recreate the customer.
            sql.execute(
                """INSERT INTO customers VALUES (:id, NULL, :time, 0, TRUE)
                   ON CONFLICT (id) DO UPDATE SET is_deleted = TRUE""",
                row,
            )


@app.get("/state/{customer_id}")
def get_customer_state(customer_id: str) -> dict[str, object]:
    """The drill's probe. Serve it in tests only."""
    query = "SELECT name, emails FROM customers WHERE id = ? AND NOT is_deleted"
    with open_database() as sql:
        if row := sql.execute(query, [customer_id]).fetchone():
            return {"name": row[0], "emails": row[1]}
    raise HTTPException(404)
