/** One HTTP/2 request, which this thread's worker executes. */

import { Worker } from "node:worker_threads";
import packagePaths from "../package-paths.cjs";
import type { CallEvent, CallRequest, Command } from "./protocol.js";

const openCalls = new Map<number, Call>();
let worker: Worker | undefined;
let lastCallId = 0;
let readerCount = 0;

/** Returns the worker, and starts it on the first call. It never blocks the process's exit. */
export function getWorker(): Worker {
  if (worker) return worker;
  // Without the flags and NODE_OPTIONS, the worker does not load the test's preloaded mocks.
  const started = new Worker(packagePaths.transportWorker, { execArgv: [], env: {} });
  started.on("message", (event: CallEvent) => openCalls.get(event.callId)?.pushEvent(event));
  started.on("error", (error: Error) => {
    worker = undefined;
    const failure = { cause: "connection", message: `its worker failed: ${error.message}` } as const;
    for (const [callId, call] of openCalls) call.pushEvent({ callId, failure });
  });
  started.unref();
  return (worker = started);
}

/** Stops the worker unless a call is open. A later call starts a new one. */
export async function stopIdleWorker(): Promise<void> {
  if (openCalls.size > 0) return;
  const idleWorker = worker;
  worker = undefined;
  await idleWorker?.terminate();
}

/** Fails the session's open calls and closes it. A later call opens a new one. */
export function closeSession(sessionId: number): void {
  postCommand({ kind: "close", sessionId });
}

function postCommand(command: Command): void {
  worker?.postMessage(command);
}

export class Call {
  readonly #id = ++lastCallId;
  readonly #events: CallEvent[] = [];
  readonly #signal?: AbortSignal;
  #wakeReader?: () => void;

  constructor(request: CallRequest, signal?: AbortSignal) {
    this.#signal = signal;
    openCalls.set(this.#id, this);
    if (signal?.aborted) {
      this.cancel();
      return;
    }
    signal?.addEventListener("abort", this.cancel);
    getWorker().postMessage({ kind: "start", callId: this.#id, request } satisfies Command, [request.body.buffer]);
  }

  /** Waits for the next event. The process stays alive only while a reader is waiting. */
  async readEvent(): Promise<CallEvent> {
    if (this.#events.length === 0) {
      if (readerCount++ === 0) worker?.ref();
      await new Promise<void>((resolve) => (this.#wakeReader = resolve));
      if (--readerCount === 0) worker?.unref();
    }
    return this.#events.shift()!;
  }

  /** Requests the next chunk of a streaming call. */
  resume(): void {
    postCommand({ kind: "resume", callId: this.#id });
  }

  /** Has no effect on a call that has ended. */
  readonly cancel = (): void => {
    if (!openCalls.has(this.#id)) return;
    postCommand({ kind: "cancel", callId: this.#id });
    const failure = { cause: "cancelled", message: "the call was cancelled" } as const;
    this.pushEvent({ callId: this.#id, failure });
  };

  pushEvent(event: CallEvent): void {
    if (event.trailers || event.failure) {
      openCalls.delete(this.#id);
      this.#signal?.removeEventListener("abort", this.cancel);
    }
    this.#events.push(event);
    this.#wakeReader?.();
  }
}
