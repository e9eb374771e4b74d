// node:test: verifies your own sender against its declared policy.

import assert from "node:assert/strict";
import { test } from "node:test";
import { durationMs, Hookproof } from "hookproof";
import { deliverEvent } from "./sender.js";

const policy = {
  maxAttempts: 4,
  baseDelay: "100ms",
  multiplier: 2,
  maxDelay: "300ms",
  retryOn: [408, 429, 500, 502, 503, 504, "connection"],
  // This sender shares its thread with the tests, on a machine that may be busy.
  lateTolerance: "500ms",
};
const event = { id: "evt_1", type: "invoice.paid" };
const getStatuses = (verdict) => verdict.attempts.map((attempt) => attempt.answer.status);

async function deliverWithScript(t, script) {
  const inbox = await (await Hookproof.open(t)).inbox(script);
  await inbox.report(event.id, await deliverEvent(inbox.url, event));
  return inbox;
}

test("a 500 is retried with backoff and the same bytes", async (t) => {
  const inbox = await deliverWithScript(t, [500, 500, 200]);
  const verdict = await inbox.assertDelivered({ ...policy, expectBody: event });
  assert.deepEqual(getStatuses(verdict), [500, 500, 200]);
});

test("a reset connection is retried", async (t) => {
  const inbox = await deliverWithScript(t, ["reset", 204]);
  await inbox.assertDelivered({ ...policy, expectAttempts: 2 });
});

test("a 400 is not retried", async (t) => {
  const inbox = await deliverWithScript(t, [400, 200]);
  assert.deepEqual(getStatuses(await inbox.assertDeadLettered(policy)), [400]);
});

test("waits stop growing at the cap, and attempts at the limit", async (t) => {
  const inbox = await deliverWithScript(t, [{ status: 503, times: 4 }, 200]);
  const { waits } = await inbox.assertDeadLettered({ ...policy, expectAttempts: 4 });
  assert.deepEqual(waits.map((wait) => durationMs(wait.allowed.max)), [100, 200, 300]);
});

test("Retry-After is honoured", async (t) => {
  const inbox = await deliverWithScript(t, [{ status: 429, retryAfter: "1s" }, 204]);
  const { waits } = await inbox.assertDelivered(policy);
  assert.equal(durationMs(waits[0].allowed.min), 1000);
});

test("jitter stays in its range for concurrent events", async (t) => {
  const inbox = await (await Hookproof.open(t)).inbox([500, 200]);
  const ids = Array.from({ length: 20 }, (_, index) => `evt_${index}`);
  await Promise.all(ids.map((id) => deliverEvent(inbox.url, { id }, 0.2)));
  const verdicts = await Promise.all(
    ids.map((eventId) => inbox.assertDelivered({ ...policy, jitterRatio: 0.2, eventId })),
  );
  assert.ok(new Set(verdicts.map(({ waits }) => durationMs(waits[0].observed))).size > 1);
});

test("a sender that is faster than its policy fails", async (t) => {
  const inbox = await deliverWithScript(t, [500, 200]);
  await assert.rejects(inbox.assertDelivered({ schedule: ["1m"] }), /retry-early/);
});
