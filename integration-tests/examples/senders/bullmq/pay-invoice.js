// The trigger: an action that causes two events, with ids that the product generates.
import { randomUUID } from "node:crypto";

import { Queue } from "bullmq";

import { QUEUE, connection } from "./queue.js";

const queue = new Queue(QUEUE, { connection });
for (const type of ["payment.succeeded", "invoice.paid"]) {
  const id = `evt_${randomUUID()}`;
  const retries = { attempts: 4, backoff: { type: "exponential", delay: 750 } };
  await queue.add(type, { body: JSON.stringify({ id, type }) }, { jobId: id, ...retries });
}
await connection.quit();
