// A Stripe receiver on the Drizzle ORM and Postgres.js, which prepares and pipelines statements.
import { eq } from "drizzle-orm";
import { integer, pgTable, text } from "drizzle-orm/pg-core";
import { drizzle } from "drizzle-orm/postgres-js";
import postgres from "postgres";

import { serveWebhooks } from "../stripe-server.js";

const stripeEvents = pgTable("stripe_events", { id: text().primaryKey() });
const invoices = pgTable("invoices", { id: text().primaryKey(), status: text().notNull() });
const credits = pgTable("credits", { invoiceId: text("invoice_id"), amount: integer() });

const client = postgres(process.env.DATABASE_URL ?? "", { onnotice() {} });
await client.file(`${import.meta.dirname}/../schema.sql`);
const database = drizzle({ client });

serveWebhooks(({ id, type, data: { object: invoice } }) =>
  database.transaction(async (transaction) => {
    const claims = await transaction.insert(stripeEvents).values({ id }).onConflictDoNothing().returning();
    if (claims.length === 0) return;
    await transaction.insert(invoices).values({ id: invoice.id, status: "open" }).onConflictDoNothing();
    if (type !== "invoice.paid") return;
    await transaction.update(invoices).set({ status: "paid" }).where(eq(invoices.id, invoice.id));
    await transaction.insert(credits).values({ invoiceId: invoice.id, amount: invoice.amount_paid });
  }),
);
