// The Connect protocol of both daemons, with the official client and with bare HTTP requests.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import http from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import { after, test } from "node:test";
import { gzipSync } from "node:zlib";

import { Code, createClient } from "@connectrpc/connect";
import { compressionGzip, createConnectTransport } from "@connectrpc/connect-node";
import { State } from "hookproof/v1/contract_pb";
import { EndpointService } from "hookproof/v1/endpoint_pb";
import { ProducerService } from "hookproof/v1/producer_pb";
import { SenderService } from "hookproof/v1/sender_pb";
import { TraceService } from "hookproof/v1/trace_pb";
import { VerifierService } from "hookproof/v1/verifier_pb";

const KIB = 1024;
const directory = mkdtempSync(join(tmpdir(), "hookproof-connect-"));
const children = [];
after(async () => {
  await Promise.all(children.map((child) => child.kill() && once(child, "exit")));
  rmSync(directory, { recursive: true });
});

async function startProgram(name, ...flags) {
  const options = { stdio: ["ignore", "pipe", "inherit"] };
  const child = spawn(join(process.env.HOOKPROOF_BIN_DIR, name), flags, options);
  children.push(child);
  for await (const line of createInterface(child.stdout)) return JSON.parse(line);
  throw new Error(`${name} exited before it was ready`);
}

function startVerifier(...flags) {
  const listeners = ["--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"];
  return startProgram("hookproof-verifier", "--log", "error", ...listeners, ...flags);
}

function buildClient(service, address, options = {}) {
  const defaults = { baseUrl: `http://${address}`, httpVersion: "1.1" };
  return createClient(service, createConnectTransport({ ...defaults, ...options }));
}

/** Unlike fetch, this can set Host. An array as `body` is sent with no Content-Length. */
async function sendRequest(address, path, body, headers = {}, method = "POST") {
  const options = { method, headers: { "content-type": "application/json", ...headers } };
  const request = http.request(`http://${address}/hookproof.v1.${path}`, options);
  if (Array.isArray(body)) body.forEach((chunk) => request.write(chunk));
  request.end(Array.isArray(body) ? undefined : body);
  const [response] = await once(request, "response");
  return { status: response.statusCode, headers: response.headers, body: await text(response) };
}

function assertError(response, expectedStatus, expectedCode, expectedReason) {
  const { code, details } = JSON.parse(response.body);
  const reason = details.find((detail) => detail.type === "google.rpc.ErrorInfo").debug.reason;
  assert.deepEqual([response.status, code, reason], [expectedStatus, expectedCode, expectedReason]);
}

const daemons = await startProgram("hookproof", "up");

for (const httpVersion of ["1.1", "2"]) {
  for (const useBinaryFormat of [true, false]) {
    for (const sendCompression of [undefined, compressionGzip]) {
      const name = `${httpVersion}-${useBinaryFormat ? "proto" : "json"}-${sendCompression?.name}`;
      test(`a delivery is sent, watched and verified: ${name}`, async () => {
        const options = { httpVersion, useBinaryFormat, sendCompression, compressMinBytes: 0 };
        const sender = buildClient(SenderService, daemons.sender, options);
        const verifier = buildClient(VerifierService, daemons.verifier, options);
        const inbox = await verifier.createInbox({ script: [{ status: 500 }, { status: 200 }] });
        // This size takes the memory budget for large requests.
        const payload = randomBytes(300 * KIB);
        const policy = { baseDelay: { nanos: 1e6 } };
        await sender.enqueue({ url: inbox.url, eventId: name, payload, policy });

        const selector = { inbox: inbox.name, eventId: name };
        const events = await Array.fromAsync(verifier.watch(selector));
        assert.equal(events.at(-1).event.value.state, State.DELIVERED);
        const verdict = await verifier.verify({ ...selector, expectAttempts: 2 });
        assert.ok(verdict.passed, verdict.report);
        const { attempts } = await verifier.listAttempts({ ...selector, wholeBodies: true });
        assert.ok(payload.equals(attempts[1].body));

        const isNotFound = (error) =>
          error.code === Code.NotFound && error.details[0].type === "google.rpc.ErrorInfo";
        await assert.rejects(verifier.listAttempts({ inbox: "missing" }), isNotFound);
        await assert.rejects(Array.fromAsync(verifier.watch({ inbox: "missing" })), isNotFound);
      });
    }
  }
}

test("every method reaches its handler, but only on its own daemon", async () => {
  const { sender, verifier } = await startProgram("hookproof", "up");
  for (const [service, address, otherAddress] of [
    [SenderService, sender, verifier],
    [EndpointService, sender, verifier],
    [ProducerService, sender, verifier],
    [VerifierService, verifier, sender],
    [TraceService, verifier, sender],
  ]) {
    for (const method of service.methods) {
      const path = `${service.name}/${method.name}`;
      const response = await sendRequest(address, path, "{}", { "connect-timeout-ms": "200" });
      assert.match(response.headers["content-type"], /^application\/jsonl?$/, path);
      assert.doesNotMatch(response.body, /"code":"(unimplemented|internal|unknown)"/, path);
      const misdirected = await sendRequest(otherAddress, path, "{}");
      assertError(misdirected, 404, "unimplemented", "METHOD_NOT_FOUND");
    }
  }
  const response = await sendRequest(sender, "SenderService/Missing", "{}");
  assertError(response, 404, "unimplemented", "METHOD_NOT_FOUND");
});

test("invalid JSON is refused, and its strings are not quoted", async () => {
  for (const [body, expectedPattern] of [
    ['{"expect_atempts": 3}', /expect_atempts/],
    ['{"signing": {"secrets": "MARKER"}}', /invalid type: string, expected .* line 1/],
    ['{"policy": {"base_delay": "100ms"}}', /in seconds, such as "0.1s"/],
    ['{"payload": {"a": 1}}', /as a base64 string/],
    ["{} {}", /trailing characters/],
    ["", /EOF/],
  ]) {
    const response = await sendRequest(daemons.sender, "SenderService/Enqueue", body);
    assertError(response, 400, "invalid_argument", "INVALID_FIELD");
    assert.match(JSON.parse(response.body).message, expectedPattern);
    assert.doesNotMatch(response.body, /MARKER/);
  }
  const manyValues = `{"deliveries":[${"{},".repeat(250_000)}{}]}`;
  const response = await sendRequest(daemons.sender, "SenderService/EnqueueBatch", manyValues);
  assertError(response, 400, "invalid_argument", "LIMIT_EXCEEDED");
  assert.match(response.body, /JSON values/);
});

test("the daemon enforces connect-timeout-ms on a call and on a stream", async () => {
  const headers = { "connect-timeout-ms": "500" };
  const wait = JSON.stringify({ id: "missing", await_spans: ["missing"], timeout: "3600s" });
  const response = await sendRequest(daemons.verifier, "TraceService/GetTrace", wait, headers);
  assertError(response, 504, "deadline_exceeded", "DEADLINE_EXCEEDED");
  // On a busy machine the timeout can precede the response's head, and then has no `error` key.
  const stream = await sendRequest(daemons.sender, "SenderService/WatchDeliveries", "{}", headers);
  const lastLine = JSON.parse(stream.body.trim().split("\n").at(-1));
  assert.equal((stream.status === 200 ? lastLine.error : lastLine).code, "deadline_exceeded");
});

test("--max-request applies to a declared, a chunked and a decompressed length", async () => {
  const { grpc } = await startVerifier("--max-request", "1KiB");
  for (const [length, isAccepted] of [
    [KIB, true],
    [KIB + 1, false],
  ]) {
    const body = "{}".padEnd(length);
    for (const [content, headers] of [
      [body, {}],
      [[body.slice(0, 500), body.slice(500)], {}],
      [gzipSync(body), { "content-encoding": "gzip" }],
    ]) {
      const response = await sendRequest(grpc, "VerifierService/ListInboxes", content, headers);
      if (isAccepted) assert.equal(response.status, 200, response.body);
      else assertError(response, 429, "resource_exhausted", "LIMIT_EXCEEDED");
    }
  }
  const sendEncoded = (encoding) =>
    sendRequest(grpc, "VerifierService/ListInboxes", "{}", { "content-encoding": encoding });
  assertError(await sendEncoded("gzip"), 400, "invalid_argument", "MESSAGE_MALFORMED");
  assertError(await sendEncoded("br"), 501, "unimplemented", "ENCODING_UNSUPPORTED");
});

test("no request that a web page can send is executed", async () => {
  const { grpc } = await startVerifier();
  for (const [method, headers, expectedStatus] of [
    ["POST", { "content-type": "text/plain" }, 415],
    ["POST", { "content-type": "application/x-www-form-urlencoded" }, 415],
    ["POST", { "content-type": "multipart/form-data; boundary=a" }, 415],
    ["POST", { host: "page.example" }, 403],
    ["POST", { origin: "http://page.example" }, 403],
    ["OPTIONS", { origin: "http://page.example", "access-control-request-method": "POST" }, 405],
  ]) {
    const allHeaders = { "content-length": 2, ...headers };
    const response = await sendRequest(grpc, "VerifierService/CreateInbox", "{}", allHeaders, method);
    assert.equal(response.status, expectedStatus, JSON.stringify(headers));
    assert.equal(response.headers["access-control-allow-origin"], undefined);
  }
  assert.deepEqual((await buildClient(VerifierService, grpc).listInboxes({})).inboxes, []);
});

test("the token and TLS apply to calls and streams, with any Host", async () => {
  const [token, cert, key] = ["token", "cert.pem", "key.pem"].map((name) => join(directory, name));
  writeFileSync(token, "secret");
  const opensslFlags = "req -x509 -newkey ed25519 -nodes -subj /CN=verifier.example".split(" ");
  execFileSync("openssl", [...opensslFlags, "-out", cert, "-keyout", key], { stdio: "ignore" });
  const { grpc } = await startVerifier("--token-file", token, "--tls-cert", cert, "--tls-key", key);
  for (const httpVersion of ["1.1", "2"]) {
    const nodeOptions = { ca: readFileSync(cert), servername: "verifier.example" };
    const options = { baseUrl: `https://${grpc}`, httpVersion, nodeOptions };
    const verifier = buildClient(VerifierService, grpc, options);
    const unauthenticated = { code: Code.Unauthenticated, rawMessage: /Bearer TOKEN/ };
    await assert.rejects(verifier.listInboxes({}), unauthenticated);
    await assert.rejects(Array.fromAsync(verifier.watch({})), unauthenticated);
    const headers = { authorization: "Bearer secret", host: "verifier.example" };
    assert.ok((await verifier.createInbox({}, { headers })).url);
  }
});
