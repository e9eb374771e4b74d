// The production client, against a sender process and against a server that a test controls.

import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { EventEmitter, on, once } from "node:events";
import { mkdtempDisposableSync } from "node:fs";
import { createServer } from "node:http2";
import { connect, createServer as createTcpServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { pipeline } from "node:stream";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";
import { promisify } from "node:util";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { Client, Code, State } from "hookproof";
import { SubmitRequestSchema, SubmitResponseSchema } from "hookproof/v1/producer_pb";
import { encodeFrame } from "../dist/esm/transport/framing.js";

/** No test lets a delivery to this URL become due. */
const url = "http://receiver.invalid/";
const notBefore = new Date(Date.now() + 86_400_000);

/** Starts a sender behind a proxy, whose address stays the same when the sender restarts. */
async function startSender(t, ...flags) {
  const directory = mkdtempDisposableSync(join(tmpdir(), "client-"));
  const binary = join(process.env.HOOKPROOF_BIN_DIR, "hookproof-sender");
  let child, port;
  async function startProcess() {
    child = spawn(binary, ["--listen", "127.0.0.1:0", "--data-dir", "store", ...flags], { cwd: directory.path });
    const [line] = await once(createInterface(child.stdout), "line");
    port = JSON.parse(line).grpc.split(":")[1];
  }
  const killProcess = () => child.kill("SIGKILL") && once(child, "exit");
  await startProcess();
  const proxy = createTcpServer({ noDelay: true }, (socket) =>
    pipeline(socket, connect({ port, host: "127.0.0.1", noDelay: true }), socket, () => {}),
  );
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  const address = `127.0.0.1:${proxy.address().port}`;
  const client = new Client(address);
  t.after(async () => {
    await client.close();
    proxy.close();
    await killProcess();
    directory.remove();
  });
  async function listDeliveries() {
    await using reader = new Client(address);
    return (await reader.senderClient.listDeliveries({ pageSize: 1000 })).deliveries;
  }
  return { address, client, startProcess, killProcess, listDeliveries };
}

/** `readRequest` returns the next Submit request, which waits until its `respond` is called. */
async function startMockSender(t, options) {
  const emitter = new EventEmitter();
  const requests = on(emitter, "request");
  const server = createServer().on("stream", async (stream) => {
    stream.on("error", () => {});
    // The body is incomplete if the client timed out.
    const body = await buffer(stream.iterator({ destroyOnReturn: false })).catch(() => {});
    if (!body || body.length < 5 || body.length < 5 + body.readUInt32BE(1)) return;
    const { targets, items } = fromBinary(SubmitRequestSchema, body.subarray(5));
    const respond = (results = items.map(({ eventId }) => ({ deliveryIds: [eventId] }))) => {
      stream.respond({}, { waitForTrailers: true });
      stream.on("wantTrailers", () => stream.sendTrailers({ "grpc-status": "0" }));
      stream.end(encodeFrame(toBinary(SubmitResponseSchema, create(SubmitResponseSchema, { results }))));
    };
    emitter.emit("request", { targets, eventIds: items.map((item) => item.eventId), respond });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const client = new Client(`127.0.0.1:${server.address().port}`, options);
  t.after(() => client.close().then(() => server.close()));
  return { client, readRequest: async () => (await requests.next()).value[0] };
}

test("a lone call is sent at once, and waiting calls share a request and their target", async (t) => {
  const { client, readRequest } = await startMockSender(t);
  const send = (eventId) => client.send(url, "{}", { eventId, maxAttempts: 3 });
  const calls = [send("a")];
  const first = await readRequest();
  calls.push(send("b"));
  const second = await readRequest();
  calls.push(send("c"), client.publish("acme", "paid", "{}", { eventId: "d" }), send("e"));
  second.respond();
  const third = await readRequest();
  assert.deepEqual([first.eventIds, second.eventIds, third.eventIds], [["a"], ["b"], ["c", "d", "e"]]);
  assert.deepEqual(third.targets.map(({ kind }) => kind.case), ["enqueue", "publish"]);

  third.respond([{ deliveryIds: ["c"] }, ...Array(2).fill({ error: { reason: "RESPONSE_FULL" } })]);
  const fourth = await readRequest();
  assert.deepEqual(fourth.eventIds, ["d", "e"]);
  for (const request of [fourth, first]) request.respond();
  const results = await Promise.all(calls);
  assert.deepEqual(results.flatMap((result) => result.deliveryIds ?? result.deliveryId), [..."abcde"]);
});

test("a call neither overtakes nor outlives a failed call with its ordering key", async (t) => {
  const { client, readRequest } = await startMockSender(t);
  const send = (eventId) => client.send(url, "{}", { eventId, orderingKey: eventId[0] });
  const failures = [assert.rejects(send("a1"), { code: Code.Unavailable, eventId: "a1" })];
  const first = await readRequest();
  failures.push(assert.rejects(send("a2"), { reason: "EARLIER_CALL_FAILED", eventId: "a2" }));
  const other = send("b1");
  first.respond([{ error: { code: Code.Unavailable, reason: "STORE_UNAVAILABLE" } }]);
  const second = await readRequest();
  assert.deepEqual(second.eventIds, ["b1"]);
  second.respond();
  await Promise.all([other, ...failures]);
});

test("a stalled sender causes timeouts and a full queue", async (t) => {
  const { client } = await startMockSender(t, { timeout: "50ms", maxQueuedBytes: 6 << 20 });
  const calls = Array.from({ length: 7 }, () => client.send(url, Buffer.alloc(1 << 20)));
  const errors = (await Promise.allSettled(calls)).map((result) => result.reason);
  assert.deepEqual(errors.map(({ code }) => code), [...Array(6).fill(Code.DeadlineExceeded), Code.ResourceExhausted]);
  assert.match(errors[5].message, /^not sent: the call was queued/);
  assert.equal(errors[6].reason, "QUEUE_FULL");
});

test("concurrent calls keep their order and fail alone, within the request limit", async (t) => {
  const { client, listDeliveries } = await startSender(t, "--max-request", "16KiB");
  const payload = "a".repeat(1000);
  const send = (eventId, options, body = payload) =>
    client.send(url, body, { eventId, notBefore, orderingKey: "key", headers: {}, ...options });
  const eventIds = Array.from({ length: 300 }, (_, index) => `evt_${index}`);
  await Promise.all([
    ...eventIds.slice(0, 9).map((eventId) => send(eventId)),
    assert.rejects(send("evt_0", {}, "different"), { reason: "EVENT_CONFLICT" }),
    assert.rejects(send("invalid", { multiplier: -1 }), { reason: "INVALID_FIELD" }),
    assert.rejects(send("large", {}, payload.repeat(20)), /--max-request/),
    assert.rejects(send("unencodable", { maxAttempts: 1.5 }), /max_attempts/),
    assert.rejects(send("map", { headers: new Map([["a", "b"]]) }), /plain object/),
    ...eventIds.slice(9).map((eventId) => send(eventId)),
  ]);
  assert.deepEqual((await listDeliveries()).map(({ eventId }) => eventId), eventIds);
  assert.equal((await send("evt_0")).duplicate, true);
});

test("close waits for pending calls, and cancels no delivery", async (t) => {
  const { client, listDeliveries } = await startSender(t);
  let settledCount = 0;
  for (const payload of ["{}", new Blob(["{}"])]) void client.send(url, payload, { notBefore }).then(() => settledCount++);
  await client.close();
  assert.equal(settledCount, 2);
  assert.deepEqual((await listDeliveries()).map(({ state }) => state), [State.SCHEDULED, State.SCHEDULED]);
  await assert.rejects(client.publish("acme", "paid", "{}"), { reason: "CLIENT_CLOSED" });
});

test("calls that a crash interrupts are stored once when they are repeated", async (t) => {
  const { client, startProcess, killProcess, listDeliveries } = await startSender(t);
  const eventIds = [];
  const send = async (eventId) => eventIds.push((await client.send(url, "{}", { eventId, notBefore })).eventId);
  let exit;
  async function runProducer() {
    for (;;) if ((await send()) === 100) exit = killProcess();
  }
  const results = await Promise.allSettled(Array.from({ length: 40 }, runProducer));
  await exit;
  await startProcess();
  for (const { reason } of results) {
    assert.equal(reason.code, Code.Unavailable);
    await send(reason.eventId);
  }
  assert.deepEqual((await listDeliveries()).map(({ eventId }) => eventId).sort(), eventIds.sort());
});

test("a long-lived client does not grow, and does not keep its process alive", async (t) => {
  const { address } = await startSender(t);
  // Every call has its own URL and ordering key, so that each cache and set gets new entries.
  const source = `
    import { Client } from "hookproof";
    const client = new Client();
    let count = 0;
    async function measureHeap(total) {
      const runProducer = async () => {
        while (count++ < total) {
          const options = { notBefore: new Date(${+notBefore}), orderingKey: "k".repeat(900) + count };
          await client.send("${url}" + "a".repeat(1500) + count, "{}", options);
        }
      };
      await Promise.all(Array.from({ length: 64 }, runProducer));
      gc();
      return process.memoryUsage().heapUsed;
    }
    const initialBytes = await measureHeap(500);
    console.log((await measureHeap(4000)) - initialBytes);`;
  const { stdout } = await promisify(execFile)(
    process.execPath,
    ["--expose-gc", "--input-type=module", "--eval", source],
    { env: { ...process.env, HOOKPROOF_SENDER: address }, timeout: 120_000 },
  );
  assert.ok(Number.parseInt(stdout) < 2.5 * 2 ** 20, `the heap grew by ${stdout}`);
});

test("an invalid setting is rejected at once", () => {
  assert.throws(() => new Client(""), /HOOKPROOF_SENDER/);
  assert.throws(() => new Client("host:1", { token: "a" }), /no option "token"/);
  assert.throws(() => new Client("host:1", { timeout: 0 }), /above 0/);
});
