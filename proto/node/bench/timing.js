// Times this kit for the benchmark: `timing.js BYTES ATTEMPTS RUNS` prints median milliseconds.

import { randomBytes } from "node:crypto";
import { Daemons, Hookproof } from "hookproof";

/**
 * @param {number} runCount
 * @param {() => Promise<unknown>} operation
 */
async function measureMedianMs(runCount, operation) {
  const durations = [];
  while (durations.length < runCount) {
    const start = performance.now();
    await operation();
    durations.push(performance.now() - start);
  }
  return durations.sort((a, b) => a - b)[Math.floor(runCount / 2)];
}

/**
 * @param {Daemons} daemons
 * @param {Uint8Array} payload
 * @param {number} attemptCount
 */
async function runDeliveryTest(daemons, payload, attemptCount) {
  const hookproof = new Hookproof(daemons);
  const inbox = await hookproof.inbox([...Array(attemptCount - 1).fill(500), 200]);
  const policy = { maxAttempts: attemptCount, schedule: ["0s"] };
  const delivery = await hookproof.send(inbox, payload, policy);
  await delivery.assertDelivered();
  await hookproof.close();
}

async function startAndDeliver() {
  const daemons = await Daemons.start();
  await runDeliveryTest(daemons, Buffer.from("{}"), 1);
  await daemons.close();
}

const [payloadBytes, attemptCount, runCount] = process.argv.slice(2).map(Number);
const daemons = await Daemons.start();
const payload = randomBytes(payloadBytes);
const runTest = () => runDeliveryTest(daemons, payload, attemptCount);
const testMs = await measureMedianMs(runCount, runTest);
await daemons.close();
console.log(JSON.stringify({ test: testMs, start: await measureMedianMs(5, startAndDeliver) }));
