// An Express receiver for Stripe's invoice events, verified by Stripe's own SDK.
//
//   npm install express stripe && hookproof drill drill.toml
import { DatabaseSync } from "node:sqlite";
import express from "express";
import Stripe from "stripe";

const secret = process.env.STRIPE_WEBHOOK_SECRET;
if (!secret) throw new Error("set STRIPE_WEBHOOK_SECRET");

// Stripe's events carry no version, but an invoice only moves forward through these statuses.
const STATUS_ORDER = ["draft", "open", "uncollectible", "paid", "void"];

const database = new DatabaseSync(process.env.DATABASE ?? "invoices.db");
database.exec(`
  PRAGMA journal_mode = WAL;
  CREATE TABLE IF NOT EXISTS events (id TEXT PRIMARY KEY, invoice_id TEXT, status TEXT);
  CREATE INDEX IF NOT EXISTS events_by_invoice ON events (invoice_id);
`);
const sql = database.createTagStore();

const app = express();

// express.raw, because the signature is over the bytes that express.json would discard.
app.post("/webhooks/stripe", express.raw({ type: "application/json" }), (request, response) => {
  let event;
  try {
    const signature = request.get("stripe-signature") ?? "";
    event = Stripe.webhooks.constructEvent(request.body, signature, secret);
  } catch {
    return response.sendStatus(400);
  }
  // The SDK returns whatever JSON was signed, even null.
  if (typeof event?.type !== "string") return response.sendStatus(400);
  if (event.type === "invoice.finalized" || event.type === "invoice.paid") {
    // The primary key makes this one statement both the claim and the work.
    const { id, status } = event.data.object;
    sql.run`INSERT OR IGNORE INTO events VALUES (${event.id}, ${id}, ${status})`;
  }
  response.sendStatus(200);
});

// The drill's probe. Serve it in tests only.
app.get("/test/invoices/:id", (request, response) => {
  const statuses = sql.all`SELECT status FROM events WHERE invoice_id = ${request.params.id}`.map((row) => row.status);
  if (statuses.length === 0) return response.sendStatus(404);
  response.json({
    status: STATUS_ORDER.findLast((status) => statuses.includes(status)),
    receipts: statuses.filter((status) => status === "paid").length,
  });
});

app.listen(Number(process.env.PORT), "127.0.0.1", (error) => {
  if (error) throw error;
});
