// The trigger: enqueues one webhook, and exits.
import { Queue } from "bullmq";
import { Redis } from "ioredis";

const { HOOKPROOF_URL: url, HOOKPROOF_EVENT_ID: id, HOOKPROOF_PAYLOAD: body } = process.env;
const connection = new Redis({ path: "redis.sock" });
const retries = { attempts: 11, backoff: { type: "exponential", delay: 60_000 } };
await new Queue("webhooks", { connection }).add("webhook", { url, id, body }, retries);
await connection.quit();
