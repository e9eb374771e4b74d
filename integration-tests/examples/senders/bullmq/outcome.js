// The outcome command. BullMQ's set of failed jobs is this sender's dead-letter store.
import { Queue } from "bullmq";

import { QUEUE, connection } from "./queue.js";

/** @type {Record<string, string>} */
const OUTCOMES = { completed: "delivered", failed: "dead_lettered" };

const queue = new Queue(QUEUE, { connection });
const state = await queue.getJobState(process.env.HOOKPROOF_EVENT_ID ?? "");
console.log(OUTCOMES[state] ?? "pending");
await connection.quit();
