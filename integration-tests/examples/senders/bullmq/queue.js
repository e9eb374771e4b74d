// The queue name and connection that the worker, the trigger and the outcome command share.
import { Redis } from "ioredis";

export const QUEUE = "webhooks";

export const connection = new Redis(process.env.REDIS_URL ?? "redis://127.0.0.1:6379", {
  maxRetriesPerRequest: null,
});
