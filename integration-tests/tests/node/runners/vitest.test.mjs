import { setTimeout as sleep } from "node:timers/promises";
import { test as base } from "hookproof/vitest";
import { onTestFinished, vi } from "vitest";
import { assertRetryAndTimeout, assertWaitIsLimited, sendPendingDelivery } from "./scenarios.cjs";

const test = base.extend({ slowSeconds: async ({}, use) => await use(await sleep(1010, 1)) });

test("the kit works under fake timers", { timeout: 100_000 }, async ({ hookproof }) => {
  vi.useFakeTimers();
  onTestFinished(() => vi.useRealTimers());
  await assertRetryAndTimeout(hookproof);
});

test("an earlier fixture shortens a wait", { timeout: 100_000 }, async ({ slowSeconds, hookproof }) => {
  await assertWaitIsLimited(hookproof, 97 - slowSeconds);
});

test("fails", async ({ hookproof }) => {
  await (await sendPendingDelivery(hookproof)).assertDelivered();
});
