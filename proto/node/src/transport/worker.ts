/**
 * The worker thread that owns the HTTP/2 sessions. nock and msw patch `net.Socket` in the test's
 * thread, which breaks `node:http2`, and fake timers stop timeouts. Neither affects this thread.
 */

import { type ClientHttp2Session, type ClientHttp2Stream, connect, constants } from "node:http2";
import { parentPort } from "node:worker_threads";
import type { CallEvent, CallRequest, Command, HeaderRecord } from "./protocol.js";

/** A call may block for a long time, so pings detect a daemon that no longer responds. */
const PING_INTERVAL_MS = 30_000;
/** `setTimeout` replaces a longer delay with 1 ms. */
const MAX_TIMER_DELAY_MS = 2 ** 31 - 1;
const WINDOW_BYTES = 4 << 20;
/** Node's default, 10 MB, is below the maximum payload size. */
const MAX_SESSION_MEGABYTES = 4096;

const port = parentPort!;
const sessions = new Map<number, ClientHttp2Session>();
const streams = new Map<number, ClientHttp2Stream>();

port.on("message", (command: Command) => {
  switch (command.kind) {
    case "start":
      try {
        startCall(command.callId, command.request);
      } catch (error) {
        postEvent({ callId: command.callId, failure: describeConnectionError(error) });
      }
      break;
    case "resume":
      streams.get(command.callId)?.resume();
      break;
    case "cancel":
      // A paused stream emits "close" only after its buffered data has been read.
      streams.get(command.callId)?.removeAllListeners("data").resume().close(constants.NGHTTP2_CANCEL);
      break;
    case "close":
      sessions.get(command.sessionId)?.destroy(new Error("the client was closed"));
      sessions.delete(command.sessionId);
  }
});

function getSession({ sessionId, baseUrl, ca }: CallRequest): ClientHttp2Session {
  const existing = sessions.get(sessionId);
  if (existing && !existing.closed && !existing.destroyed) return existing;
  const session = connect(baseUrl, {
    ca,
    maxSessionMemory: MAX_SESSION_MEGABYTES,
    settings: { initialWindowSize: WINDOW_BYTES },
  });
  session.once("connect", () => session.setLocalWindowSize(WINDOW_BYTES));
  // Each open stream receives the session's error too, and reports it to its caller.
  session.on("error", () => {});
  let isPingPending = false;
  const timer = setInterval(() => {
    if (isPingPending) session.destroy(new Error(`no response for ${PING_INTERVAL_MS} ms`));
    isPingPending = true;
    if (!session.connecting && !session.destroyed) session.ping(() => (isPingPending = false));
  }, PING_INTERVAL_MS);
  session.once("close", () => clearInterval(timer));
  sessions.set(sessionId, session);
  return session;
}

function startCall(callId: number, request: CallRequest): void {
  const stream = getSession(request).request(request.headers);
  streams.set(callId, stream);
  const chunks: Buffer[] = [];
  let headers: HeaderRecord | undefined;
  let trailers: HeaderRecord | undefined;
  let failure: CallEvent["failure"];
  let timer: NodeJS.Timeout | undefined;
  if (request.timeoutMs !== undefined) {
    const expireCall = () => {
      failure = { cause: "timeout", message: `no response within ${request.timeoutMs} ms` };
      stream.close(constants.NGHTTP2_CANCEL);
    };
    timer = setTimeout(expireCall, Math.min(request.timeoutMs, MAX_TIMER_DELAY_MS));
  }

  stream.on("response", (received) => {
    headers = received;
    // A response that has no message carries its status in the headers.
    if ("grpc-status" in received) trailers = received;
    if (request.isStreaming) postEvent({ callId, headers });
  });
  stream.on("trailers", (received) => (trailers = received));
  stream.on("data", (chunk: Buffer) => {
    if (!request.isStreaming) return void chunks.push(chunk);
    stream.pause();
    postEvent({ callId, chunk: copyChunks([chunk]) });
  });
  stream.on("error", (error) => (failure ??= describeConnectionError(error)));
  stream.on("close", () => {
    clearTimeout(timer);
    streams.delete(callId);
    if (trailers) return postEvent({ callId, headers, chunk: copyChunks(chunks), trailers });
    const status = headers?.[":status"] ?? 200;
    const message = status === 200 ? "the connection was closed" : `HTTP status ${status}`;
    postEvent({ callId, failure: failure ?? { cause: "connection", message } });
  });
  stream.end(request.body);
}

/** A chunk is a view of a larger buffer, all of which `postMessage` would copy. */
function copyChunks(chunks: Buffer[]): Uint8Array<ArrayBuffer> {
  const bytes = new Uint8Array(chunks.reduce((length, chunk) => length + chunk.length, 0));
  let offset = 0;
  for (const chunk of chunks) offset += chunk.copy(bytes, offset);
  return bytes;
}

function describeConnectionError(error: unknown): CallEvent["failure"] {
  // A stream that was cancelled before its session connected has the socket's error as its cause.
  const { message, code } = ((error as Error).cause ?? error) as NodeJS.ErrnoException;
  return { cause: "connection", message: message || String(code) };
}

function postEvent(event: CallEvent): void {
  port.postMessage(event);
}
