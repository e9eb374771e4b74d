// A Stripe receiver on a node-postgres pool. The claim and the effect are one transaction.
import { readFile } from "node:fs/promises";

import pg from "pg";

import { serveWebhooks } from "../stripe-server.js";

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
await pool.query(await readFile(new URL("../schema.sql", import.meta.url), "utf8"));

serveWebhooks(async ({ id, type, data: { object: invoice } }) => {
  const client = await pool.connect();
  try {
    await client.query("BEGIN");
    const claim = await client.query("INSERT INTO stripe_events VALUES ($1) ON CONFLICT DO NOTHING", [id]);
    await client.query("INSERT INTO invoices VALUES ($1, 'open') ON CONFLICT DO NOTHING", [invoice.id]);
    if (claim.rowCount === 1 && type === "invoice.paid") {
      await client.query("UPDATE invoices SET status = 'paid' WHERE id = $1", [invoice.id]);
      const values = [invoice.id, invoice.amount_paid];
      await client.query("INSERT INTO credits (invoice_id, amount) VALUES ($1, $2)", values);
    }
    await client.query("COMMIT");
    client.release();
  } catch (error) {
    // Destroying the connection rolls its transaction back.
    client.release(true);
    throw error;
  }
});
