// An Express receiver for Shopify's order events, verified by Shopify's own SDK.
//
//   npm install express @shopify/shopify-api && hookproof drill drill.toml
import { DatabaseSync } from "node:sqlite";
import "@shopify/shopify-api/adapters/node";
import { ApiVersion, shopifyApi } from "@shopify/shopify-api";
import express from "express";

const database = new DatabaseSync(process.env.DATABASE ?? "orders.db");
database.exec(`
  PRAGMA journal_mode = WAL;
  CREATE TABLE IF NOT EXISTS events (id TEXT PRIMARY KEY);
  CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, status TEXT, updated_at REAL, emails INTEGER);
`);
const sql = database.createTagStore();

const shopify = shopifyApi({
  apiKey: "example",
  apiSecretKey: process.env.SHOPIFY_API_SECRET ?? "",
  apiVersion: ApiVersion.October26,
  hostName: "localhost",
  isEmbeddedApp: false,
});

/**
 * @param {string} eventId
 * @param {string} topic
 * @param {{id: number, financial_status: string, updated_at: string}} order
 */
function applyEvent(eventId, topic, order) {
  // Shopify's times have the shop's UTC offset, so they cannot be compared as text.
  const updatedAt = Date.parse(order.updated_at);
  database.exec("BEGIN");
  try {
    if (sql.run`INSERT OR IGNORE INTO events VALUES (${eventId})`.changes) {
      sql.run`INSERT OR IGNORE INTO orders VALUES (${order.id}, '', 0, 0)`;
      sql.run`UPDATE orders SET status = ${order.financial_status}, updated_at = ${updatedAt}
              WHERE id = ${order.id} AND updated_at <= ${updatedAt}`;
      if (topic === "ORDERS_CREATE") sql.run`UPDATE orders SET emails = emails + 1 WHERE id = ${order.id}`;
    }
    database.exec("COMMIT");
  } finally {
    if (database.isTransaction) database.exec("ROLLBACK");
  }
}

const app = express();

// The default limit of 100 kB rejects an order with many items.
app.post("/webhooks/shopify", express.text({ type: "*/*", limit: "5mb" }), async (request, response) => {
  const result = await shopify.webhooks.validate({ rawBody: request.body, rawRequest: request, rawResponse: response });
  if (!result.valid) return response.sendStatus(401);
  let order;
  try {
    order = JSON.parse(request.body);
  } catch {
    return response.sendStatus(400);
  }
  if (["ORDERS_CREATE", "ORDERS_PAID"].includes(result.topic)) {
    const eventId = request.get("x-shopify-event-id");
    if (typeof order?.id !== "number" || !eventId) return response.sendStatus(400);
    applyEvent(eventId, result.topic, order);
  }
  response.sendStatus(200);
});

// The drill's probe. Serve it in tests only.
app.get("/state/:id", (request, response) => {
  const order = sql.get`SELECT status, emails FROM orders WHERE id = ${request.params.id}`;
  response.status(order ? 200 : 404).json(order);
});

app.listen(Number(process.env.PORT), "127.0.0.1", (error) => {
  if (error) throw error;
});
