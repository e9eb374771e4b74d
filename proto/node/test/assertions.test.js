import assert from "node:assert/strict";
import { mkdtempDisposableSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test as nodeTest } from "node:test";
import { Hookproof, State } from "hookproof";

const test = (name, body) => nodeTest(name, async (context) => body(await Hookproof.open(context)));
const assertFails = (promise, message = /./) => assert.rejects(promise, { name: "AssertionError", message });
const invoice = { type: "invoice.paid", data: { id: "inv_1", total: 100 } };

test("an application's delivery has all that send returns", async (hookproof) => {
  const inbox = await hookproof.inbox([503, 503, 200]);
  const tenant = hookproof.tenant();
  await tenant.endpoint(inbox, { schedule: ["1h"] });
  const { eventId, deliveries } = await tenant.publish("invoice.paid", invoice);
  const delivery = await inbox.delivery();
  assert.deepEqual([delivery.id, delivery.eventId], [deliveries[0].id, eventId]);
  await delivery.retryNow({ afterAttempt: 1 });
  await delivery.assertDeadLettered({ expectAttempts: 2 });
  assert.ok(await delivery.replay());
  assert.equal((await (await inbox.delivery({ eventId })).assertDelivered()).outcome.run, 2);
});

test("close cancels a delivery that was found", async (hookproof) => {
  const inner = new Hookproof(hookproof.daemons);
  const inbox = await inner.inbox([503]);
  await hookproof.send(inbox, invoice, { schedule: ["1h"] });
  const delivery = await inbox.delivery();
  await inner.close();
  assert.equal((await delivery.ended()).state, State.CANCELLED);
});

test("a missing delivery fails with the diagnosis", async (hookproof) => {
  const [inbox, otherInbox] = [await hookproof.inbox(), await hookproof.inbox()];
  const { eventId } = await hookproof.send(otherInbox, invoice);
  const diagnosis = new RegExp(RegExp.escape(otherInbox.name));
  await assertFails(inbox.delivery({ eventId, timeout: 10 }), diagnosis);
  await assertFails(inbox.assertDelivered({ eventId, timeout: 10 }), diagnosis);
});

test("single policy fields are compared", async (hookproof) => {
  const inbox = await hookproof.inbox([503, 200]);
  const delivery = await hookproof.send(inbox, invoice, { maxAttempts: 4, baseDelay: "10ms" });
  await delivery.assertDelivered({ expectPolicy: { maxAttempts: 4, baseDelay: 10 } });
  const expectPolicy = { maxAttempts: "unlimited" };
  await assertFails(delivery.assertDelivered({ expectPolicy }), /policy-mismatch.*unlimited_attempts/);
});

test("a contract file supplies the policy and the tolerances", async (hookproof) => {
  using directory = mkdtempDisposableSync(join(tmpdir(), "kit-"));
  const contract = join(directory.path, "contract.toml");
  writeFileSync(contract, '[policy]\nschedule = ["10ms"]\n[timing]\nearly = "7ms"\nlate = "9s"\n');
  const delivery = await hookproof.send(await hookproof.inbox([503, 200]), invoice, { schedule: [10] });
  const verdict = await delivery.assertDelivered({ contract, lateTolerance: "20s" });
  assert.deepEqual([verdict.earlyTolerance.nanos, verdict.lateTolerance.seconds], [7e6, 20n]);
  writeFileSync(contract, '[policy]\nschedule = ["1h"]\n');
  await assertFails(delivery.assertDelivered({ contract }), /retry-early/);
  await assert.rejects(delivery.assertDelivered({ contract, maxAttempts: 2 }), /already sets the policy/);
  await assert.rejects(delivery.assertDelivered({ contract: "missing.toml" }), /HookproofError.*missing\.toml/);
});

test("each request condition passes and fails", async (hookproof) => {
  const inbox = await hookproof.inbox();
  const delivery = await hookproof.send(inbox, invoice, { headers: { "x-shop": "a" } });
  for (const [name, matching, mismatching] of [
    ["headers", { "X-Shop": "a", "x-attempt": true, "x-none": null }, { "x-shop": "b" }],
    ["headers", { "x-none": false }, { "x-none": true }],
    ["headers", { "x-attempt": 1 }, { "x-shop": null }],
    ["body", { data: invoice.data, type: invoice.type }, {}],
    ["json", invoice, null],
    ["jsonSubset", '{"data": {"total": 1e2}}', { data: { total: 99 } }],
    ["jsonSchema", { required: ["type"] }, false],
  ]) {
    const option = `expect${name[0].toUpperCase()}${name.slice(1)}`;
    await delivery.assertDelivered({ [option]: matching });
    await assertFails(delivery.assertDelivered({ [option]: mismatching }), /request-mismatch/);
    assert.deepEqual((await inbox.assertEvent({ [name]: matching })).json, invoice);
    await assertFails(inbox.assertEvent({ [name]: mismatching, timeout: 10 }), /closest/i);
  }
});

test("events are counted without their retries", async (hookproof) => {
  const inbox = await hookproof.inbox([503, 200]);
  await inbox.assertNoEvent({ quietPeriod: 1 });
  for (const n of [0, 1]) await (await hookproof.send(inbox, { n }, { baseDelay: 1 })).assertDelivered();
  const fast = { timeout: 10, quietPeriod: 1 };
  assert.deepEqual((await inbox.assertEvents(2, fast)).map(({ json }) => json.n), [0, 1]);
  await inbox.assertEvents(1, { body: '{"n":1}', method: "post", path: "/", ...fast });
  await inbox.assertNoEvent({ json: { n: 2 }, ...fast });
  for (const count of [0, 1, 3]) await assertFails(inbox.assertEvents(count, fast));
  await assertFails(inbox.assertNoEvent({ json: { n: 1 }, ...fast }));
});

test("a condition that would be ignored is rejected", async (hookproof) => {
  const inbox = await hookproof.inbox();
  for (const [options, message] of [
    [{ jsonSubst: {} }, /has no "jsonSubst"/],
    [{ json: "" }, /json is empty/],
    [{ json: {}, body: {} }, /keep one/],
    [{ jsonSubset: { id: undefined } }, /"id" is undefined/],
    [{ jsonSchema: { type: "object", parse() {} } }, /validator/],
    [{ jsonSubset: { type: () => false } }, /is a function/],
    [{ headers: { a: undefined } }, /headers takes text/],
    [{ headers: new Headers({ a: "b" }) }, /headers takes a plain object/],
  ]) {
    await assert.rejects(inbox.assertNoEvent(options), { name: "TypeError", message });
  }
  await assert.rejects(inbox.assertEvents({ json: {} }), /count must be/);
  const expectPolicy = { capAfterJitter: false };
  await assert.rejects(inbox.assertDelivered({ expectPolicy }), /cannot compare capAfterJitter/);
  await assert.rejects(inbox.assertDelivered({ expectPolicy: { maxAge: null } }), /cannot compare maxAge/);
  const deliveryToUrl = await hookproof.send(inbox.url, invoice);
  await assert.rejects(deliveryToUrl.assertDelivered({ expectAttempts: 7 }), /needs a delivery to an inbox/);
});

test("a signed request passes its scheme's check", async (hookproof) => {
  for (const [scheme, payload] of [
    ["stripe", invoice],
    ["github", Uint8Array.of(0, 255)],
    ["mailgun", { "event-data": { id: "a" } }],
    ["twilio", invoice],
    ["twilio", new URLSearchParams({ Body: "é +" })],
  ]) {
    const signing = { scheme, secrets: ["whsec_example"] };
    const inbox = await hookproof.inbox([], { signing });
    const { url, headers, body } = await hookproof.sign(payload, signing, { url: inbox.url });
    assert.equal((await fetch(url, { method: "POST", headers, body })).status, 200, scheme);
  }
});
