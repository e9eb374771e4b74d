// A long-running BullMQ worker that sends each job as a webhook.
import { Worker } from "bullmq";
import { Redis } from "ioredis";

/** @param {import("bullmq").Job<{ url: string, id: string, body: string }>} job */
async function deliverJob({ data }) {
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

const connection = new Redis({ path: "redis.sock", maxRetriesPerRequest: null });
new Worker("webhooks", deliverJob, { connection, concurrency: 50 });
