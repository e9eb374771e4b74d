// A long-running pg-boss worker that sends each job as a webhook.
import { PgBoss } from "pg-boss";

/** @param {import("pg-boss").Job<{ url: string, id: string, body: string }>[]} jobs */
async function deliverJob([{ data }]) {
  const response = await fetch(data.url, {
    method: "POST",
    body: data.body,
    headers: { "x-event-id": data.id },
    redirect: "manual",
    signal: AbortSignal.timeout(15_000),
  });
  await response.body?.cancel();
  if (!response.ok) throw new Error(`response status ${response.status}`);
}

const boss = new PgBoss({ user: "postgres" });
boss.on("error", console.error);
await boss.start();
await boss.createQueue("webhooks", { retryLimit: 8, retryDelay: 60, retryBackoff: true });
await boss.work("webhooks", { localConcurrency: 30 }, deliverJob);
