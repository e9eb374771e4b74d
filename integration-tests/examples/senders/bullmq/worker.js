// A typical production sender: a long-running worker whose URL comes from its configuration.
import { createHmac } from "node:crypto";

import { UnrecoverableError, Worker } from "bullmq";

import { QUEUE, connection } from "./queue.js";

const url = process.env.WEBHOOK_URL ?? "http://127.0.0.1:9000/webhooks";
const secret = process.env.WEBHOOK_SECRET ?? "whsec_example";

/** @param {import("bullmq").Job<{ body: string }>} job */
async function deliverJob({ data: { body } }) {
  const timestamp = Math.floor(Date.now() / 1000);
  const mac = createHmac("sha256", secret).update(`${timestamp}.${body}`).digest("hex");
  const response = await fetch(url, {
    method: "POST",
    body,
    headers: { "content-type": "application/json", "stripe-signature": `t=${timestamp},v1=${mac}` },
    redirect: "manual",
    signal: AbortSignal.timeout(1000),
  });
  await response.body?.cancel();
  if (response.ok) return;
  const retryable = response.status === 429 || response.status >= 500;
  throw new (retryable ? Error : UnrecoverableError)(`response status ${response.status}`);
}

// The job of a crashed worker is retried once its lock has expired and a check has found it
// stalled. With the defaults, 30 s each, that takes up to a minute.
new Worker(QUEUE, deliverJob, {
  connection,
  concurrency: 50,
  lockDuration: 3000,
  stalledInterval: 1000,
});
