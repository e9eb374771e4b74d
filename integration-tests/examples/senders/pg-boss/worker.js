// A long-running pg-boss worker that sends each job as a webhook.
import { PgBoss } from "pg-boss";

/** @param {import("pg-boss").Job<{ url: string, id: string, body: string }>[]} jobs */
async function deliverJob([{ data }]) {
  const response = await fetch(data.url, {
    method: "POST",
    body: data.body,
    headers: { "content-type": "application/json", "x-event-id": data.id },
    redirect: "manual",
    signal: AbortSignal.timeout(2000),
  });
  await response.body?.cancel();
  if (!response.ok) throw new Error(`response status ${response.status}`);
}

// The job of a crashed worker is retried once the supervisor finds it expired. With the default
// intervals and expireInSeconds, that takes over 15 minutes.
const boss = new PgBoss({
  connectionString: process.env.DATABASE_URL,
  superviseIntervalSeconds: 1,
  monitorIntervalSeconds: 1,
});
await boss.start();
await boss.createQueue("webhooks", {
  retryLimit: 2,
  retryDelay: 1,
  retryBackoff: true,
  expireInSeconds: 3,
});
await boss.work("webhooks", { localConcurrency: 30, pollingIntervalSeconds: 0.5 }, deliverJob);
