import assert from "node:assert/strict";
import { Readable } from "node:stream";
import { test as nodeTest } from "node:test";
import { Hookproof } from "hookproof";

const test = (name, body) => nodeTest(name, async (context) => body(await Hookproof.open(context)));
const getText = ({ body }) => Buffer.from(body).toString();
const getContentType = ({ headers }) =>
  headers.find(({ name }) => name.toLowerCase() === "content-type")?.value;

test("send, fire, publish and a step encode each payload type", async (hookproof) => {
  const json = "application/json";
  const form = "application/x-www-form-urlencoded;charset=UTF-8";
  for (const [createPayload, text, contentType] of [
    [() => new URLSearchParams({ a: "b c" }), "a=b+c", form],
    [() => new Blob(["a,b"], { type: "text/csv" }), "a,b", "text/csv"],
    [() => new Blob(["[1]"]).stream(), "[1]", json],
    [() => Readable.from([Buffer.from("["), Buffer.from("]")]), "[]", json],
    [() => new Map([["a", { b: new Set([new Map([[1, {}]])]) }]]), '{"a":{"b":[{"1":{}}]}}', json],
    [() => ({ at: new Date(0) }), '{"at":"1970-01-01T00:00:00.000Z"}', json],
  ]) {
    const inbox = await hookproof.inbox([{ body: createPayload() }]);
    const delivery = await hookproof.send(inbox, createPayload());
    await delivery.assertDelivered({ expectBody: createPayload() });
    const [reply] = await hookproof.fire(inbox, [{ eventId: "a", payload: createPayload() }]);
    const tenant = hookproof.tenant();
    await tenant.endpoint(inbox);
    await tenant.publish("type", createPayload());
    const attempts = await inbox.awaitAttempts(3);
    assert.deepEqual([...attempts, reply].map(getText), [text, text, text, text]);
    assert.deepEqual(attempts.slice(0, 2).map(getContentType), [contentType, contentType]);
  }
});

test("FormData is sent as the same multipart body each time", async (hookproof) => {
  const form = new FormData();
  form.set("file", new Blob([Uint8Array.of(0, 255)]));
  const inbox = await hookproof.inbox();
  await (await hookproof.send(inbox, form)).assertDelivered({ expectBody: form });
  const [attempt] = await inbox.attempts();
  const headers = { "content-type": getContentType(attempt) };
  const received = await new Response(attempt.body, { headers }).formData();
  assert.deepEqual([...(await received.get("file").bytes())], [0, 255]);
});

test("an explicit content type overrides the payload's", async (hookproof) => {
  const inbox = await hookproof.inbox();
  await hookproof.send(inbox, new URLSearchParams(), { headers: { "Content-Type": "a/b" } });
  assert.deepEqual((await inbox.awaitAttempts()).map(getContentType), ["a/b"]);
});

test("a payload that JSON cannot represent is rejected", async (hookproof) => {
  const inbox = await hookproof.inbox();
  const payloads = [Promise.resolve({}), new Error("a"), /a/, new Headers({ a: "b" }), () => {}];
  for (const payload of [...payloads, new Map([[{}, 1]]), { file: new Blob(["a"]) }]) {
    const expected = { name: "TypeError", message: /^payload: JSON cannot represent/ };
    await assert.rejects(hookproof.send(inbox, payload), expected);
  }
});
