import assert from "node:assert/strict";
import { test } from "node:test";
import { gzipSync, zstdCompressSync } from "node:zlib";
import { Hookproof } from "hookproof";

test("requests and replies have their headers by name, and their text and JSON", async (t) => {
  const hookproof = await Hookproof.open(t);
  const inbox = await hookproof.inbox([{ headers: { "X-Reply": "b" }, body: { ok: true } }]);
  const delivery = await hookproof.send(inbox, { name: "é" }, { headers: { "X-Shop": "a" } });
  const verdict = await delivery.assertDelivered();
  for (const request of [...(await inbox.attempts()), ...(await inbox.awaitAttempts())]) {
    assert.deepEqual([request.getHeader("X-SHOP"), request.getHeader("x-none")], ["a", undefined]);
    assert.deepEqual([request.text, request.json], ['{"name":"é"}', { name: "é" }]);
  }
  assert.equal(verdict.attempts[0].getHeader("x-shop"), "a");
  assert.throws(() => verdict.attempts[0].text, /0 of the body's 13 bytes.*inbox\.attempts/);
  const [reply] = await hookproof.fire(inbox, [{ eventId: "a" }]);
  assert.deepEqual([reply.getHeader("x-reply"), reply.json], ["b", { ok: true }]);
});

test("text follows the content encoding and the charset", async (t) => {
  const hookproof = await Hookproof.open(t);
  const inbox = await hookproof.inbox();
  const shots = [
    [gzipSync("é"), { "content-encoding": "gzip" }],
    [zstdCompressSync(gzipSync("é")), { "content-encoding": "GZIP, zstd" }],
    [Buffer.from("é", "latin1"), { "content-type": 'text/plain; charset="ISO-8859-1"' }],
  ].map(([payload, setHeaders]) => ({ eventId: "a", payload, setHeaders }));
  await hookproof.fire(inbox, shots);
  assert.deepEqual((await inbox.attempts()).map(({ text }) => text), ["é", "é", "é"]);
});
