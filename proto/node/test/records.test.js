import assert from "node:assert/strict";
import { test as nodeTest } from "node:test";
import { Hookproof } from "hookproof";

const test = (name, body) => nodeTest(name, async (context) => body(await Hookproof.open(context)));
/** More than `Delivery.replays` lists. */
const REPLAY_COUNT = 102;

test("an inbox and a delivery evaluate the latest run", async (hookproof) => {
  const inbox = await hookproof.inbox([{ status: 200, times: REPLAY_COUNT }, 400]);
  const delivery = await hookproof.send(inbox, {});
  for (let run = 1; run <= REPLAY_COUNT; run++) {
    assert.equal((await delivery.ended()).run, run);
    await delivery.replay();
  }
  for (const subject of [inbox, delivery]) {
    assert.equal((await subject.assertDeadLettered()).outcome.run, REPLAY_COUNT + 1);
    assert.equal((await subject.assertDelivered({ run: 1 })).outcome.run, 1);
  }
});

test("a streamed attempt has its whole body", async (hookproof) => {
  const inbox = await hookproof.inbox();
  await hookproof.send(inbox, "a".repeat(300_000));
  assert.equal((await inbox.awaitAttempts())[0].body.length, 300_000);
});
