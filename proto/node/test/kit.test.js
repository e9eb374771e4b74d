import assert from "node:assert/strict";
import { test as nodeTest } from "node:test";
import { Code, Daemons, Hookproof, SignatureCheck, State } from "hookproof";

const signing = { scheme: "stripe", secrets: ["whsec_example"] };
const test = (name, body) => nodeTest(name, async (context) => body(await Hookproof.open(context)));
const assertFails = (promise, message) =>
  assert.rejects(promise, { name: "AssertionError", message });

test("a failed assertion contains the verifier's report", async (hookproof) => {
  const delivery = await hookproof.send(await hookproof.inbox([500]), "{}", { schedule: [1] });
  await assertFails(delivery.assertDelivered(), /outcome-mismatch/);
  await assertFails(delivery.assertDeadLettered({ expectAttempts: 3 }), /attempts-mismatch/);
  assert.equal((await delivery.assertDeadLettered()).attempts.length, 2);
  const delivered = await hookproof.send(await hookproof.inbox(), "{}");
  await assertFails(delivered.assertDeadLettered(), /outcome-mismatch/);
});

test("an inconclusive verdict fails the assertion", async (hookproof) => {
  const delivery = await hookproof.send(await hookproof.inbox([500]), "{}", { baseDelay: "1h" });
  assert.ok((await delivery.verify({ timeout: 50 })).inconclusive);
  await assertFails(delivery.assertDelivered({ timeout: 50 }), /inconclusive/i);
});

test("assertions on a delivery to a URL check the sender's record", async (hookproof) => {
  const url = new URL((await hookproof.inbox([503])).url);
  const delivery = await hookproof.send(url, "{}", { schedule: ["1ms"] });
  assert.equal((await delivery.assertDeadLettered()).attempts.length, 2);
  await assertFails(delivery.assertDelivered(), /EXHAUSTED.*attempt 2: 503/s);
  const pending = await hookproof.send(url, "{}", { baseDelay: "1h" });
  await assertFails(pending.assertDeadLettered({ timeout: 50 }), /./);
});

test("the event stream for one id ends at its outcome", async (hookproof) => {
  const inbox = await hookproof.inbox(["reset", 200]);
  const { eventId } = await hookproof.send(inbox, "{}", { baseDelay: 1 });
  const kinds = await Array.fromAsync(inbox.events({ eventId }), ({ event }) => event.case);
  assert.deepEqual(kinds, ["attempt", "answered", "attempt", "answered", "outcome"]);
  await assertFails(inbox.awaitAttempts(3, { eventId }), /after 2 of 3 attempts/);
  await assertFails(inbox.awaitAttempts(3, { timeout: "50ms" }), /still waiting/);
});

test("an external sender is verified against its declared policy", async (hookproof) => {
  const inbox = await hookproof.inbox([500, 200], { eventId: { jsonPointer: "/id" } });
  for (let n = 0; n < 2; n++) await fetch(inbox.url, { method: "POST", body: '{"id":"evt_1"}' });
  await assertFails(inbox.assertDelivered({ windows: [["1h", "2h"]] }), /retry-early/);
  const verdict = await inbox.assertDelivered({ windows: [[0, "10s"]], quietPeriod: 50 });
  assert.equal(verdict.eventId, "evt_1");
});

test("a barrier blocks only its ordering key", async (hookproof) => {
  const inbox = await hookproof.inbox();
  await inbox.script([{ barrier: "gate" }], { eventId: "a1" });
  const sendEvent = (eventId) => hookproof.send(inbox, "{}", { eventId, orderingKey: eventId[0] });
  const [first, second] = [await sendEvent("a1"), await sendEvent("a2")];
  await inbox.awaitAttempts(1, { eventId: "a1" });
  await (await sendEvent("b1")).assertDelivered();
  assert.equal((await first.get()).state, State.IN_FLIGHT);
  assert.equal(await inbox.release("gate"), 1);
  await second.assertDelivered();
  assert.deepEqual((await inbox.attempts()).map(({ eventId }) => eventId), ["a1", "b1", "a2"]);
});

test("requests use the inbox's signing by default", async (hookproof) => {
  const inbox = await hookproof.inbox([], { signing });
  const payload = { id: "evt_1" };
  const replies = [
    ...(await hookproof.fire(inbox, [{ payload }, { payload, secret: "other" }])),
    ...(await hookproof.fire(inbox, [{ payload }], { signing: null })),
  ];
  assert.deepEqual(replies.map((reply) => reply.status), [200, 401, 401]);
});

test("a trace contains the spans of both daemons", async (hookproof) => {
  const delivery = await hookproof.send(await hookproof.inbox(), "{}");
  const { spans } = await delivery.trace({ awaitSpans: ["outcome", "hookproof-verifier:POST"] });
  const services = new Set(spans.map((span) => span.service));
  assert.deepEqual(services, new Set(["hookproof-sender", "hookproof-verifier"]));
  assert.equal((await hookproof.trace(delivery.eventId)).traceId, (await delivery.get()).traceId);
});

test("retryNow skips a scheduled delay, and cancel ends the delivery", async (hookproof) => {
  const inbox = await hookproof.inbox([500]);
  const delivery = await hookproof.send(inbox, "{}", { baseDelay: "1 day" });
  await delivery.retryNow({ afterAttempt: 1 });
  await inbox.awaitAttempts(2);
  assert.equal(await delivery.replay(), false);
  assert.equal(await delivery.cancel(), true);
  assert.equal((await delivery.ended()).state, State.CANCELLED);
  assert.equal(await delivery.cancel(), false);
});

test("assertions evaluate the latest run", async (hookproof) => {
  const inbox = await hookproof.inbox([500, 500, 200]);
  const delivery = await hookproof.send(inbox, "{}", { maxAttempts: 1 });
  const { cursor } = await delivery.assertDeadLettered();
  assert.ok(await delivery.replay());
  assert.equal((await delivery.assertDeadLettered()).outcome.run, 2);
  const filter = { urlPrefix: inbox.url, states: ["dead_lettered"] };
  assert.equal((await hookproof.deliveries(filter)).length, 1);
  assert.equal(await hookproof.replay({ urlPrefix: inbox.url }), 1);
  assert.equal((await delivery.assertDelivered()).outcome.run, 3);
  assert.equal((await delivery.assertDeadLettered({ run: 1 })).outcome.run, 1);
  assert.equal((await delivery.assertDeadLettered({ afterCursor: cursor })).outcome.run, 2);
});

test("the daemons expand a preset", async (hookproof) => {
  const inbox = await hookproof.inbox([400]);
  const options = { preset: "slack", maxAttempts: 2 };
  const { policy } = await (await hookproof.send(inbox, "{}", options)).get();
  assert.deepEqual(policy.schedule.map(({ seconds }) => seconds), [0n, 60n, 300n]);
  // Unlike the default policy, this preset retries a 400.
  await inbox.assertDeadLettered({ ...options, lateTolerance: "20s" });
  await assert.rejects(hookproof.send(inbox, "{}", { preset: "acme" }), /policy\.preset/);
});

test("a re-enabled endpoint replays its dead letters", async (hookproof) => {
  const tenant = hookproof.tenant();
  const endpoint = await tenant.endpoint(await hookproof.inbox([410, 200]));
  await tenant.endpoint(await hookproof.inbox(), { eventTypes: ["user.*"] });
  const { deliveries } = await tenant.publish("invoice.paid", {}, { orderingKey: "customer" });
  assert.equal(deliveries.length, 1);
  await deliveries[0].assertDeadLettered();
  assert.ok((await endpoint.get()).disabled);
  await endpoint.update({ disabled: false });
  assert.equal(await endpoint.replay(), 1);
  await deliveries[0].assertDelivered();
});

test("update preserves a rotated secret", async (hookproof) => {
  const tenant = hookproof.tenant();
  const endpoint = await tenant.endpoint(await hookproof.inbox([], { signing }));
  const secrets = [await endpoint.rotateSecret({ overlap: 1 })];
  const newInbox = await hookproof.inbox([], { signing: { ...signing, secrets } });
  await endpoint.update({ to: await hookproof.inbox() });
  await endpoint.update({ to: newInbox.url });
  await tenant.publish("ping", { id: "evt_1" });
  assert.equal((await newInbox.awaitAttempts())[0].signature, SignatureCheck.VALID);
});

test("close cancels deliveries and deletes resources", async (hookproof) => {
  const inbox = await hookproof.inbox();
  const delivery = await hookproof.send(inbox, "{}", { notBefore: new Date(Date.now() + 3.6e6) });
  const endpoint = await hookproof.tenant().endpoint(inbox);
  await (await hookproof.tenant().endpoint(inbox)).delete();
  await hookproof.close();
  assert.equal((await delivery.ended()).state, State.CANCELLED);
  await assert.rejects(inbox.attempts(), { code: Code.NotFound });
  await assert.rejects(endpoint.get(), { code: Code.NotFound });
});

test("attempts returns every page", async (hookproof) => {
  const inbox = await hookproof.inbox();
  for (let n = 0; n < 2; n++) await hookproof.fire(inbox, Array(501).fill({ eventId: "same" }));
  assert.equal((await inbox.attempts()).length, 1002);
});

test("a payload over Node's default maxSessionMemory is returned complete", async (hookproof) => {
  const inbox = await hookproof.inbox();
  const payload = Buffer.alloc(12_000_000, "\x00\xff\x01", "latin1");
  await (await hookproof.send(inbox, payload)).assertDelivered();
  assert.ok(payload.equals((await inbox.attempts())[0].body));
});

test("a duration is accepted in each format", async (hookproof) => {
  const inbox = await hookproof.inbox();
  const schedule = ["1.5s", "1500 ms", " 1.5S\r\n", "1s 500ms", "1.5 seconds", 1500];
  const { policy } = await (await hookproof.send(inbox, "{}", { schedule, seed: 7 })).get();
  const delays = policy.schedule.map(({ seconds, nanos }) => [seconds, nanos]);
  assert.deepEqual(delays, Array(6).fill([1n, 5e8]));
});

test("the error for an invalid option names the cause", async (hookproof) => {
  const inbox = await hookproof.inbox();
  const invalidDurations = ["", "100", "1,5s", "1 fortnight", NaN];
  for (const [options, message] of [
    [{ max_attempts: 1 }, /has no "max_attempts"; it has .*maxAttempts/],
    [{ signing: { secrets: "hunter2" } }, /^secrets takes an array, not String$/],
    [{ headers: new Headers({ a: "b" }) }, /headers takes a plain object/],
    [{ jitter: "some" }, /not one of none, ratio, full, equal/],
    [{ multiplier: -1 }, /^policy\.multiplier/],
    ...invalidDurations.map((baseDelay) => [{ baseDelay }, /not a duration/]),
  ]) {
    await assert.rejects(hookproof.send(inbox, "{}", options), { message });
  }
  await assert.rejects(hookproof.send(hookproof.inbox(), "{}"), /url takes text, not Promise/);
});

nodeTest("calls fail after close, and start fails on an unknown flag", async () => {
  const daemons = await Daemons.start();
  await daemons.close();
  await assert.rejects(new Hookproof(daemons).inbox(), /cannot use the verifier/);
  await assert.rejects(Daemons.start("--no-such-flag"), /exited with status 2/);
});
