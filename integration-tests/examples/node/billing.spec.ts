// Playwright Test: a receiver under forgeries, replays, duplicates, reordering and its own
// failures. BILLING_BUG enables a bug of fixtures/receivers/bugs.py, to show a test failing.

import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { createInterface } from "node:readline";
import type { Shot } from "hookproof";
import { expect, test as base } from "hookproof/playwright";

const signing = { scheme: "timestamped-hmac", secrets: ["example-new"] };
const createdState = { status: "active", version: 1, emails: 1 };

/** A new subscription: its events, and its state in the receiver. */
interface Subscription {
  created: object;
  buildEvent(type: string, status: string, version: number): object;
  /** Returns each response's `result` field, or its status if it has none. */
  fire(shots: Shot[], together?: boolean): Promise<(string | number)[]>;
  getState(): Promise<unknown>;
  failNext(): Promise<unknown>;
}

const test = base.extend<{ subscription: Subscription }, { origin: string }>({
  origin: [
    async ({}, use) => {
      const directory = mkdtempSync(`${tmpdir()}/billing-`);
      const program = process.env.BILLING_BUG ? ["bugs.py", process.env.BILLING_BUG] : ["billing.py"];
      const receiver = spawn("python3", [...program, "--port=0", `--database=${directory}/db`], {
        cwd: new URL("../../fixtures/receivers", import.meta.url),
        stdio: ["ignore", "pipe", "ignore"],
      });
      const [ready] = await once(createInterface(receiver.stdout), "line");
      await use(`http://${JSON.parse(ready).http}`);
      receiver.kill();
      rmSync(directory, { recursive: true });
    },
    { scope: "worker" },
  ],
  subscription: async ({ hookproof, origin }, use) => {
    const id = randomUUID();
    const buildEvent = (type: string, status: string, version: number) => ({
      id: `${id}-${version}`,
      type: `subscription.${type}`,
      data: { subscriptionId: id, status, version },
    });
    await use({
      buildEvent,
      created: buildEvent("created", "active", 1),
      async fire(shots, together) {
        const replies = await hookproof.fire(`${origin}/webhooks/billing`, shots, { signing, together });
        return replies.map((reply) => JSON.parse(Buffer.from(reply.body).toString()).result ?? reply.status);
      },
      getState: async () => (await fetch(`${origin}/state/${id}`)).json(),
      failNext: () => fetch(`${origin}/test/fail-next/${id}`, { method: "POST" }),
    });
  },
});

test("a genuine event is applied", async ({ subscription: { fire, created, getState } }) => {
  expect(await fire([{ payload: created }])).toEqual(["processed"]);
  expect(await getState()).toEqual(createdState);
});

test("a body changed after signing is rejected", async ({ subscription }) => {
  const payload = subscription.buildEvent("created", "canceled", 1);
  expect(await subscription.fire([{ payload, signedPayload: subscription.created }])).toEqual([401]);
  expect(await subscription.getState()).toBeNull();
});

for (const [name, override] of Object.entries({
  "a wrong secret": { secret: "wrong-secret" },
  "a stale timestamp": { timestampOffset: "-10m" },
})) {
  test(`${name} is rejected`, async ({ subscription: { fire, created, getState } }) => {
    expect(await fire([{ payload: created, ...override }])).toEqual([401]);
    expect(await getState()).toBeNull();
  });
}

test("a duplicate is acknowledged and ignored", async ({ subscription: { fire, created, getState } }) => {
  expect(await fire([{ payload: created }, { payload: created }])).toEqual(["processed", "duplicate"]);
  expect(await getState()).toEqual(createdState);
});

test("five concurrent copies send one email", async ({ subscription: { fire, created, getState } }) => {
  const results = await fire(Array(5).fill({ payload: created }), true);
  // A 409 requests a retry, in case the copy that is being processed fails.
  expect(results.filter((result) => result !== "duplicate" && result !== 409)).toEqual(["processed"]);
  expect(await getState()).toEqual(createdState);
});

test("a late older event does not undo a newer one", async ({ subscription }) => {
  const updated = subscription.buildEvent("updated", "past_due", 2);
  await subscription.fire([{ payload: updated }, { payload: subscription.created }]);
  expect(await subscription.getState()).toEqual({ status: "past_due", version: 2, emails: 1 });
});

test("a failure is reported, and the retry applies once", async ({ subscription }) => {
  await subscription.failNext();
  const results = await subscription.fire(Array(3).fill({ payload: subscription.created }));
  expect(results).toEqual([500, "processed", "duplicate"]);
  expect(await subscription.getState()).toEqual(createdState);
});
