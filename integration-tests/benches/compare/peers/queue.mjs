// A webhook sender on a job queue, written as its users would: `queue.mjs KIND CONNECTION ROLE...`.
// The kind `hookproof` has only the producer, so that both sides of a comparison share its loop.
// A worker signs and posts each job. A producer enqueues the workload that is posted to its port.

import { createHmac, randomBytes } from "node:crypto";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { Agent, request } from "undici";

/**
 * @typedef {{ id: string, url: string, body: string }} Job
 * @typedef {{ url: string, total: number, batch: number, producers: number, rate: number | null }} Workload
 * @typedef {{ startWorker?(): Promise<unknown>, createProducer(): Promise<(jobs: Job[]) => Promise<unknown>> }} Queue
 */

const [kind, connection = "", ...roles] = process.argv.slice(2);
const CONCURRENCY = 50;
const key = randomBytes(32);
const dispatcher = new Agent({ connections: CONCURRENCY });

/** @param {Job} job */
async function deliverJob({ id, url, body }) {
  const timestamp = String(Math.floor(Date.now() / 1000));
  const signature = createHmac("sha256", key).update(`${id}.${timestamp}.${body}`).digest("base64");
  const headers = {
    "content-type": "application/json",
    "x-event-id": id,
    "webhook-id": id,
    "webhook-timestamp": timestamp,
    "webhook-signature": `v1,${signature}`,
  };
  const response = await request(url, { method: "POST", headers, body, dispatcher });
  await response.body.dump();
  if (response.statusCode >= 300) throw new Error(`status ${response.statusCode}`);
}

/** @returns {Promise<Queue>} */
async function connectBullmq() {
  const { Queue, Worker } = await import("bullmq");
  const options = { connection: { host: "127.0.0.1", port: Number(connection) } };
  const opts = { attempts: 3, backoff: { type: "fixed", delay: 1000 }, removeOnComplete: true };
  return {
    startWorker: () => new Worker("hooks", (job) => deliverJob(job.data), { ...options, concurrency: CONCURRENCY }).waitUntilReady(),
    async createProducer() {
      const queue = new Queue("hooks", options);
      return (jobs) =>
        jobs.length === 1 ? queue.add("hook", jobs[0], opts) : queue.addBulk(jobs.map((data) => ({ name: "hook", data, opts })));
    },
  };
}

/** @returns {Promise<Queue>} */
async function connectGraphile() {
  const { Logger, makeWorkerUtils, run } = await import("graphile-worker");
  const options = { connectionString: connection, logger: new Logger(() => () => {}) };
  const batching = { localQueue: { size: 500 }, completeJobBatchDelay: 0, failJobBatchDelay: 0 };
  return {
    startWorker: () =>
      run({
        ...options,
        concurrency: CONCURRENCY,
        pollInterval: 100,
        preset: { worker: batching },
        taskList: { hook: (job) => deliverJob(/** @type {Job} */ (job)) },
      }),
    async createProducer() {
      const utils = await makeWorkerUtils(options);
      return (jobs) =>
        jobs.length === 1 ? utils.addJob("hook", jobs[0]) : utils.addJobs(jobs.map((payload) => ({ identifier: "hook", payload })));
    },
  };
}

/** @returns {Promise<Queue>} */
async function connectRedisStreams() {
  const { Redis } = await import("ioredis");
  const redis = new Redis({ host: "127.0.0.1", port: Number(connection), enableAutoPipelining: roles.includes("producer") });
  // The server may not be listening yet, and the client then reconnects.
  redis.on("error", () => {});
  async function consumeStream() {
    for (;;) {
      const reply = await redis.xreadgroup("GROUP", "workers", "one", "COUNT", CONCURRENCY, "BLOCK", 0, "STREAMS", "hooks", ">");
      const [[, entries]] = /** @type {[string, [string, string[]][]][]} */ (reply);
      await Promise.all(entries.map(([, [, id, , url, , body]]) => deliverJob({ id, url, body })));
      // Without an await, this shares one round trip and one sync with the next read.
      void redis.xack("hooks", "workers", ...entries.map(([entryId]) => entryId));
    }
  }
  return {
    startWorker: () => redis.xgroup("CREATE", "hooks", "workers", "0", "MKSTREAM").then(() => void consumeStream()),
    createProducer: async () => createBatchEnqueuer(({ id, url, body }) => redis.xadd("hooks", "*", "id", id, "url", url, "body", body)),
  };
}

/** @returns {Promise<Queue>} */
async function connectHookproof() {
  const { Client } = await import("hookproof");
  const client = new Client(connection);
  const signing = { scheme: "standard-webhooks", secrets: [`whsec_${key.toString("base64")}`] };
  return {
    createProducer: async () =>
      createBatchEnqueuer(({ id, url, body }) => client.send(url, body, { eventId: id, signing, maxAttempts: 3, schedule: ["1s"] })),
  };
}

/**
 * @param {(job: Job) => Promise<unknown>} enqueue
 * @returns {(jobs: Job[]) => Promise<unknown>}
 */
function createBatchEnqueuer(enqueue) {
  return (jobs) => (jobs.length === 1 ? enqueue(jobs[0]) : Promise.all(jobs.map(enqueue)));
}

/**
 * @param {(jobs: Job[]) => Promise<unknown>} enqueue
 * @param {Workload} workload
 */
async function produceWorkload(enqueue, { url, total, batch, producers, rate }) {
  const bodies = Array.from({ length: total }, () => `{"data":"${randomBytes(768).toString("base64").slice(11)}"}`);
  const startedAt = performance.now();
  let nextIndex = 0;
  const runProducer = async () => {
    while (nextIndex < total) {
      const firstIndex = nextIndex;
      nextIndex += batch;
      if (rate) await sleep(startedAt + (firstIndex * 1000) / rate - performance.now());
      const now = process.hrtime.bigint();
      await enqueue(bodies.slice(firstIndex, firstIndex + batch).map((body, index) => ({ id: `${firstIndex + index}-${now}`, url, body })));
    }
  };
  await Promise.all(Array.from({ length: producers }, runProducer));
}

/** @type {Record<string, () => Promise<Queue>>} */
const CONNECTORS = {
  bullmq: connectBullmq,
  "graphile-worker": connectGraphile,
  hookproof: connectHookproof,
  "redis-streams": connectRedisStreams,
};
const queue = await CONNECTORS[kind]();
if (roles.includes("worker")) await queue.startWorker?.();
const enqueue = roles.includes("producer") ? await queue.createProducer() : undefined;
const server = createServer(async (incoming, response) => {
  if (enqueue) await produceWorkload(enqueue, /** @type {Workload} */ (await json(incoming)));
  response.end();
});
server.listen(0, "127.0.0.1", () => console.log(JSON.stringify(server.address())));
