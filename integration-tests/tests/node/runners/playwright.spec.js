const { setTimeout: sleep } = require("node:timers/promises");
const { test } = require("hookproof/playwright");
const { assertWaitIsLimited, sendPendingDelivery } = require("./scenarios.cjs");

test.describe(() => {
  test.describe.configure({ timeout: 100_000 });
  test.beforeEach(() => sleep(1010));
  test("an earlier hook shortens a wait", ({ hookproof }) => assertWaitIsLimited(hookproof, 96));
});

test("fails", async ({ hookproof }) => {
  test.setTimeout(5000);
  await (await sendPendingDelivery(hookproof)).assertDelivered();
});
