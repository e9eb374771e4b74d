// Vitest: one event to several endpoints, in order, through a failure.

import { expect, test } from "hookproof/vitest";

test("a failing endpoint keeps its order and blocks no other endpoint", async ({ hookproof }) => {
  const tenant = hookproof.tenant();
  const [flaky, healthy] = [await hookproof.inbox(), await hookproof.inbox()];
  await flaky.script([{ barrier: "outage", status: 503 }, 200], { eventId: "created" });
  for (const inbox of [flaky, healthy]) {
    await tenant.endpoint(inbox, { eventTypes: ["invoice.*"], baseDelay: "10ms" });
  }

  for (const eventId of ["created", "paid"]) {
    await tenant.publish(`invoice.${eventId}`, { invoice: 1 }, { eventId, orderingKey: "1" });
  }
  await healthy.assertDelivered({ eventId: "paid" });
  await flaky.release("outage");

  const attempts = await flaky.awaitAttempts(3);
  expect(attempts.map((attempt) => attempt.eventId)).toEqual(["created", "created", "paid"]);
});

test("a wait ends with a report before the test times out", { timeout: 3000 }, async ({ hookproof }) => {
  const delivery = await hookproof.send(await hookproof.inbox([503]), {}, { baseDelay: "1h" });
  await expect(delivery.assertDelivered()).rejects.toThrow(/inconclusive/i);
});
