// An Express receiver for Discord's entitlement events, verified by Discord's own SDK.
//
//   npm install express discord-interactions && hookproof drill drill.toml
import { hash } from "node:crypto";
import { DatabaseSync } from "node:sqlite";
import { verifyKey } from "discord-interactions";
import express from "express";

const database = new DatabaseSync(process.env.DATABASE ?? "entitlements.db");
database.exec(`
  PRAGMA journal_mode = WAL;
  CREATE TABLE IF NOT EXISTS events (digest TEXT PRIMARY KEY, entitlement_id TEXT, type TEXT);
  CREATE INDEX IF NOT EXISTS events_by_entitlement ON events (entitlement_id);
`);
const sql = database.createTagStore();

const app = express();

// The SDK's verifyWebhookEventMiddleware responds with 204 before the handler runs, so a crash
// loses an acknowledged event. This route calls verifyKey, and responds after the insert.
app.post("/webhooks/discord", express.raw({ type: "application/json" }), async (request, response) => {
  const signature = request.get("x-signature-ed25519") ?? "";
  const timestamp = request.get("x-signature-timestamp") ?? "";
  if (!(await verifyKey(request.body, signature, timestamp, process.env.DISCORD_PUBLIC_KEY ?? ""))) {
    return response.sendStatus(401);
  }
  let event;
  try {
    ({ event } = JSON.parse(request.body));
  } catch {
    return response.sendStatus(400);
  }
  // Discord's events have no id, so a digest of the signed body identifies one.
  if (["ENTITLEMENT_CREATE", "ENTITLEMENT_DELETE"].includes(event?.type)) {
    sql.run`INSERT OR IGNORE INTO events VALUES (${hash("sha256", request.body)}, ${event.data.id}, ${event.type})`;
  }
  response.sendStatus(204);
});

// The drill's probe. Serve it in tests only.
app.get("/state/:id", (request, response) => {
  const types = sql.all`SELECT type FROM events WHERE entitlement_id = ${request.params.id}`.map(({ type }) => type);
  if (types.length === 0) return response.sendStatus(404);
  response.json({
    status: types.includes("ENTITLEMENT_DELETE") ? "deleted" : "active",
    emails: types.filter((type) => type === "ENTITLEMENT_CREATE").length,
  });
});

app.listen(Number(process.env.PORT), "127.0.0.1", (error) => {
  if (error) throw error;
});
