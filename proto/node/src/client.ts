/** The client that an application uses in production. */

import { type Client as ServiceClient, Code, createClient } from "@connectrpc/connect";
import { Connection, type Credentials } from "./connection.js";
import { HookproofError } from "./errors.js";
import { EndpointService } from "./hookproof/v1/endpoint_pb.js";
import { SenderService } from "./hookproof/v1/sender_pb.js";
import { parseMilliseconds } from "./messages.js";
import loadTraceApi from "./opentelemetry.cjs";
import type { Duration, Payload, PublishOptions, SendOptions, TraceContext } from "./options.js";
import { Producer, type PublishResult, type SendResult } from "./producer.js";
import { getWorker } from "./transport/call.js";

export interface ClientOptions extends Credentials {
  /** Limits a call's time in the queue, and then its request. Default: 30 s. */
  timeout?: Duration;
  /** A call fails with the reason QUEUE_FULL while this much is queued. Default: 256 MiB. */
  maxQueuedBytes?: number;
}

/** Sends and publishes through a running sender. Concurrent calls share requests. */
export class Client {
  /** The generated clients, for the rest of the sender's API. */
  readonly senderClient: ServiceClient<typeof SenderService>;
  readonly endpointClient: ServiceClient<typeof EndpointService>;
  readonly #connection: Connection;
  readonly #producer: Producer;
  readonly #traceApi = loadTraceApi();
  #pendingCount = 0;
  #drained?: PromiseWithResolvers<void>;

  /** The defaults are HOOKPROOF_SENDER, HOOKPROOF_TOKEN_FILE and HOOKPROOF_CA_FILE. */
  constructor(address = process.env.HOOKPROOF_SENDER, options: ClientOptions = {}) {
    const { env } = process;
    const {
      tokenFile = env.HOOKPROOF_TOKEN_FILE,
      caFile = env.HOOKPROOF_CA_FILE,
      timeout = "30s",
      maxQueuedBytes = 256 << 20,
      ...unknownOptions
    } = options;
    if (!address || typeof address !== "string") {
      throw new TypeError("give the sender's address as HOST:PORT or a URL, or set HOOKPROOF_SENDER");
    }
    for (const name of Object.keys(unknownOptions)) {
      throw new TypeError(`Client has no option "${name}"; it has tokenFile, caFile, timeout, maxQueuedBytes`);
    }
    const limits = { timeoutMs: parseMilliseconds(timeout), maxQueuedBytes };
    if (!(limits.timeoutMs > 0 && maxQueuedBytes > 0)) {
      throw new RangeError(`timeout (${timeout}) and maxQueuedBytes (${maxQueuedBytes}) must be above 0`);
    }
    this.#connection = new Connection("sender", address, { tokenFile, caFile });
    this.#producer = new Producer(this.#connection, limits);
    this.senderClient = createClient(SenderService, this.#connection.transport);
    this.endpointClient = createClient(EndpointService, this.#connection.transport);
    // The worker starts now, so that the first call does not wait for it.
    getWorker();
  }

  /** Enqueues a webhook, and returns once it is durable. */
  async send(url: string | URL, payload: Payload, options?: SendOptions): Promise<SendResult> {
    this.#startCall();
    try {
      const fields = { url: url instanceof URL ? url.href : url, payload, ...this.#addTraceContext(options) };
      const { deliveryId, eventId, duplicate } = await this.#producer.send(fields);
      return { deliveryId, eventId, duplicate };
    } finally {
      this.#endCall();
    }
  }

  /** Sends an event to each endpoint of `tenant` that subscribes to its type. */
  async publish(
    tenant: string,
    eventType: string,
    payload: Payload,
    options?: PublishOptions,
  ): Promise<PublishResult> {
    this.#startCall();
    try {
      return await this.#producer.publish({ tenant, eventType, payload, ...this.#addTraceContext(options) });
    } finally {
      this.#endCall();
    }
  }

  /** Rejects new calls, waits for the pending ones, and disconnects. It cancels no delivery. */
  async close(): Promise<void> {
    this.#drained ??= Promise.withResolvers();
    if (this.#pendingCount > 0) await this.#drained.promise;
    this.#connection.close();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.close();
  }

  #startCall(): void {
    if (this.#drained) {
      throw new HookproofError("not sent: the client is closed", Code.FailedPrecondition, "CLIENT_CLOSED");
    }
    this.#pendingCount++;
  }

  #endCall(): void {
    if (--this.#pendingCount === 0) this.#drained?.resolve();
  }

  /** Adds the caller's active span, unless `options` has a trace context. */
  #addTraceContext<Options extends TraceContext>(options?: Options): Options | TraceContext | undefined {
    const span = options?.traceparent == null && this.#traceApi?.getActiveSpan()?.spanContext();
    if (!span) return options;
    const flags = span.traceFlags.toString(16).padStart(2, "0");
    const traceparent = `00-${span.traceId}-${span.spanId}-${flags}`;
    return { ...options, traceparent, tracestate: span.traceState?.serialize() };
  }
}
