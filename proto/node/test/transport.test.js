import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http2";
import { test } from "node:test";
import { Code, Daemons, Hookproof } from "hookproof";
import { encodeFrame, FrameDecoder } from "../dist/esm/transport/framing.js";

/** Returns a kit whose daemons are an HTTP/2 server that calls `handleStream`. */
async function openWithServer(t, handleStream) {
  const server = createServer().on("stream", (stream) => handleStream(stream.on("error", () => {})));
  await once(server.listen(0, "127.0.0.1"), "listening");
  const address = `127.0.0.1:${server.address().port}`;
  const daemons = new Daemons(address, address);
  t.after(() => daemons.close().then(() => server.close()));
  return new Hookproof(daemons);
}

test("frames are decoded at every chunk size", () => {
  const messages = [0, 1, 300, 0, 7].map((length) => new Uint8Array(length).fill(length));
  const bytes = Buffer.concat(messages.map(encodeFrame));
  for (let size = 1; size <= bytes.length; size++) {
    const decoder = new FrameDecoder();
    const decoded = [];
    for (let start = 0; start < bytes.length; start += size) {
      decoded.push(...decoder.decodeChunk(bytes.subarray(start, start + size)));
    }
    assert.deepEqual(decoded, messages);
  }
});

test("an error has the daemon's reason", async (t) => {
  const hookproof = await Hookproof.open(t);
  const expected = { code: Code.InvalidArgument, reason: "INVALID_FIELD", message: /"é%"/ };
  await assert.rejects(hookproof.send(await hookproof.inbox(), "", { preset: "é%" }), expected);
});

test("a daemon's own UNAVAILABLE has no advice on ports", async (t) => {
  const status = { "grpc-status": "14", "grpc-message": "the%20database%20is%20down" };
  const hookproof = await openWithServer(t, (stream) => stream.respond(status, { endStream: true }));
  await assert.rejects(hookproof.inbox(), { code: Code.Unavailable, message: "the database is down" });
});

test("a response that is not gRPC fails, and a lost connection is reopened", async (t) => {
  const handlers = [
    (stream) => stream.session.destroy(),
    (stream) => stream.respond({ ":status": 404 }, { endStream: true }),
  ];
  const hookproof = await openWithServer(t, (stream) => handlers.shift()(stream));
  await assert.rejects(hookproof.inbox(), { code: Code.Unavailable, message: /gRPC port/ });
  await assert.rejects(hookproof.inbox(), /HTTP status 404.*gRPC port/);
});

test("a generated client's timeout and signal cancel the call", async (t) => {
  const { promise: firstClose, resolve } = Promise.withResolvers();
  const controller = new AbortController();
  const { daemons } = await openWithServer(t, (stream) => {
    stream.on("close", resolve).resume();
    controller.abort();
  });
  const call = (options) => daemons.verifierClient.createInbox({}, options);
  await assert.rejects(call({ signal: controller.signal }), { code: Code.Canceled });
  await firstClose;
  await assert.rejects(call({ signal: controller.signal }), { code: Code.Canceled });
  await assert.rejects(call({ timeoutMs: 10 }), { code: Code.DeadlineExceeded });
});

test("a stream that is read late has every event, and blocks no other call", async (t) => {
  const hookproof = await Hookproof.open(t);
  const inbox = await hookproof.inbox();
  const payload = "a".repeat(1_000_000);
  await hookproof.send(inbox, payload);
  const events = inbox.events({ timeout: "2m" });
  await events.next();
  for (let count = 1; count < 10; count++) await (await hookproof.send(inbox, payload)).ended();
  let attemptCount = 1;
  for await (const { event } of events) {
    if (event.case !== "attempt") continue;
    assert.equal(event.value.text, payload);
    if (++attemptCount === 10) break;
  }
});
