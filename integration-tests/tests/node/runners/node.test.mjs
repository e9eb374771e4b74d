import { test } from "node:test";
import { Hookproof } from "hookproof";
import { sendPendingDelivery } from "./scenarios.cjs";

// The delivery is set up outside the test, so that the test's timeout expires during its waits.
let delivery;
test.beforeEach(async (t) => (delivery = await sendPendingDelivery(await Hookproof.open(t))));

test("fails", { timeout: 200 }, async () => {
  await Promise.all([delivery.assertDelivered(), delivery.inbox.awaitAttempts(2)]);
});
