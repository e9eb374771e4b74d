const { Hookproof } = require("hookproof");
const { test: testWithFixtures } = require("hookproof/jest");
const { assertRetryAndTimeout, assertWaitIsLimited, sendPendingDelivery } = require("./scenarios.cjs");

jest.setTimeout(100_000);
afterEach(() => jest.useRealTimers());

testWithFixtures("the kit works under fake timers", async ({ hookproof }) => {
  jest.useFakeTimers();
  await assertRetryAndTimeout(hookproof);
});

testWithFixtures.each([[400, 1], [503, 2]])("%d takes %d attempts", async (status, count, { hookproof }) => {
  const delivery = await hookproof.send(await hookproof.inbox([status]), "", { schedule: [1] });
  await delivery.assertDeadLettered({ expectAttempts: count });
});

testWithFixtures("the file's timeout limits a wait", ({ hookproof }) => assertWaitIsLimited(hookproof, 97));

testWithFixtures.concurrent("the test's timeout limits a wait", async ({ hookproof }) => {
  await assertWaitIsLimited(hookproof, 297);
}, 300_000);

test("Hookproof.open reads the timeout of Jest's own test", async () => {
  const hookproof = await Hookproof.open();
  await assertWaitIsLimited(hookproof, 297);
  await hookproof.close();
}, 300_000);

testWithFixtures("fails", async ({ hookproof }) => {
  await (await sendPendingDelivery(hookproof)).assertDelivered();
}, 5000);
