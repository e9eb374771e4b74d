// Test bodies that every runner shares.

const assert = require("node:assert/strict");

/** Asserts that a wait of an hour is shortened to at most `maxSeconds`. */
exports.assertWaitIsLimited = async (hookproof, maxSeconds) => {
  // This client replaces the shared one, to record the request's timeout.
  const { verifierClient } = hookproof.daemons;
  let timeout;
  const verify = (request) => (({ timeout } = request), verifierClient.verify(request));
  hookproof.daemons.verifierClient = { ...verifierClient, verify };
  try {
    await (await hookproof.send(await hookproof.inbox(), {})).assertDelivered({ timeout: "1h" });
  } finally {
    hookproof.daemons.verifierClient = verifierClient;
  }
  const seconds = Number(timeout.seconds) + timeout.nanos / 1e9;
  assert.ok(seconds > maxSeconds / 2 && seconds <= maxSeconds, `the timeout is ${seconds} s`);
};

/** Returns a delivery whose first attempt has failed, and whose second is due in an hour. */
exports.sendPendingDelivery = async (hookproof) => {
  const delivery = await hookproof.send(await hookproof.inbox([503]), {}, { baseDelay: "1h" });
  for await (const { event } of delivery.inbox.events()) if (event.case === "answered") break;
  return delivery;
};

exports.assertRetryAndTimeout = async (hookproof) => {
  const inbox = await hookproof.inbox([500, 200]);
  await (await hookproof.send(inbox, new Map([["a", 1]]), { baseDelay: "1ms" })).assertDelivered();
  assert.equal((await inbox.awaitAttempts())[0].json.a, 1);
  await assert.rejects(inbox.awaitAttempts(3, { timeout: 10 }), /still waiting/);
};
