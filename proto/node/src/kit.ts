/** The entry point of the kit. */

import { isUtf8 } from "node:buffer";
import { randomUUID } from "node:crypto";
import { audit, drill, type Report } from "./checks.js";
import type { Daemons } from "./daemons.js";
import { cancelDeliveries, Delivery, fetchTrace, replayDeliveries } from "./delivery.js";
import * as pb from "./hookproof/v1/sender_pb.js";
import type { GetTraceResponse } from "./hookproof/v1/trace_pb.js";
import { CreateInboxRequestSchema, SignRequestSchema } from "./hookproof/v1/verifier_pb.js";
import { addAccessors, type RecordedReply } from "./http-message.js";
import { getDestinationFields, Inbox, InboxDelivery } from "./inbox.js";
import { buildMessage, parseMilliseconds } from "./messages.js";
import type { AuditOptions, CheckOptions, DrillOptions, FilePath } from "./options.js";
import type { Filter, FireOptions, InboxOptions, Payload, ReplayOptions } from "./options.js";
import type { Script, SendOptions, Shot, Signing, SignOptions, TraceOptions } from "./options.js";
import { encodeBodyField, encodeScript, encodeShots } from "./payload.js";
import { Scope } from "./scope.js";
import { getSharedDaemons } from "./shared-daemons.js";
import { Tenant } from "./tenant.js";
import { getJestTiming, type TestRunner } from "./test-runner.js";

/** A request for a test client to send. */
export interface SignedRequest {
  /** The scheme's headers and content-type. */
  headers: Record<string, string>;
  /** Text unless it is not UTF-8, because supertest would encode a Buffer as JSON again. */
  body: string | Buffer<ArrayBuffer>;
  /** The `url` option, to which a scheme can add a query parameter. */
  url: string;
  eventId: string;
}

/** The members of node:test's context that the kit uses. */
interface TestContext {
  after(cleanup: () => Promise<void>): void;
  diagnostic?(message: string): void;
}

/** Creates inboxes, deliveries and endpoints, and cleans them up on `close`. */
export class Hookproof {
  readonly #scope: Scope;

  /** `runner` supplies the test's timeout, which limits each wait. */
  constructor(
    readonly daemons: Daemons,
    runner: TestRunner = {},
  ) {
    this.#scope = new Scope(daemons, runner);
  }

  /** Uses this process's daemons. Given a node:test context, it closes when that test ends. */
  static async open(test?: TestContext): Promise<Hookproof> {
    // node:test does not expose a test's timeout, so there `close` prints the report.
    const runner = { getTiming: getJestTiming, printReport: test?.diagnostic?.bind(test) };
    const hookproof = new Hookproof(await getSharedDaemons(), runner);
    test?.after(() => hookproof.close());
    return hookproof;
  }

  /** Creates an inbox that responds to each event with `script`. The last step repeats. */
  async inbox(script: Script = [], options: InboxOptions = {}): Promise<Inbox> {
    const { verifier, verifierClient } = this.daemons;
    const fields = { ...options, script: await encodeScript(script) };
    const request = buildMessage(CreateInboxRequestSchema, fields);
    const { name, url } = await verifier.call(verifierClient.createInbox(request));
    this.#scope.registerCleanup(() => verifier.call(verifierClient.deleteInbox({ inbox: name })));
    return new Inbox(this.#scope, name, url, options.signing);
  }

  /** Enqueues a webhook on the sender, and returns once it is stored. */
  send(to: Inbox, payload: Payload, options?: SendOptions): Promise<InboxDelivery>;
  send(to: string | URL, payload: Payload, options?: SendOptions): Promise<Delivery>;
  async send(
    to: Inbox | string | URL,
    payload: Payload,
    options?: SendOptions,
  ): Promise<InboxDelivery | Delivery> {
    const accepted = await this.daemons.producer.send({ ...getDestinationFields(to), ...options, payload });
    if (!accepted.duplicate) this.#scope.registerDelivery(accepted.deliveryId);
    return to instanceof Inbox
      ? new InboxDelivery(this.#scope, accepted, to, accepted.payload)
      : new Delivery(this.#scope, accepted);
  }

  /**
   * Sends each of `shots` once, exactly as specified, and returns the replies in order. A reply has
   * at most the first 4 KiB of its body.
   */
  async fire(
    to: Inbox | string | URL,
    shots: readonly Shot[],
    options?: FireOptions,
  ): Promise<RecordedReply[]> {
    const fields = { ...getDestinationFields(to), ...options, shots: await encodeShots(shots) };
    const request = buildMessage(pb.FireRequestSchema, fields);
    const { results } = await this.daemons.sender.call(this.daemons.senderClient.fire(request));
    return results.map((result) => addAccessors(result.reply!));
  }

  /** Signs `payload` without sending it, for a client such as supertest. */
  async sign(payload: Payload, signing: Signing, options: SignOptions = {}): Promise<SignedRequest> {
    const { verifier, verifierClient } = this.daemons;
    const fields = { payload, headers: {} as Record<string, string> };
    const encoded = await encodeBodyField(fields, "payload", "headers");
    const request = buildMessage(SignRequestSchema, {
      ...options,
      contentType: options.contentType ?? encoded.headers["content-type"],
      url: options.url?.toString(),
      payload: encoded.payload,
      signing,
    });
    const { headers, body, url, eventId } = await verifier.call(verifierClient.sign(request));
    const bytes = Buffer.from(body);
    return { headers, body: isUtf8(bytes) ? bytes.toString() : bytes, url, eventId };
  }

  /** Returns the tenant `name`, or a tenant with a unique name. */
  tenant(name = `test-${randomUUID()}`): Tenant {
    return new Tenant(this.#scope, name);
  }

  /** Returns the sender's records that match `filter`, including those of other tests. */
  async deliveries(filter: Filter = {}): Promise<pb.Delivery[]> {
    const { sender, senderClient } = this.daemons;
    const request = buildMessage(pb.ListDeliveriesRequestSchema, { filter, pageSize: 1000 });
    const records: pb.Delivery[] = [];
    do {
      const page = await sender.call(senderClient.listDeliveries(request));
      records.push(...page.deliveries);
      request.pageToken = page.nextPageToken;
    } while (request.pageToken);
    return records;
  }

  /** Replays the dead letters that match `filter`, and returns their number. */
  async replay(filter: Filter, options?: ReplayOptions): Promise<number> {
    return await replayDeliveries(this.#scope, filter, options);
  }

  /** Cancels the pending deliveries that match `filter`, and returns their number. */
  async cancel(filter: Filter): Promise<number> {
    return await cancelDeliveries(this.#scope, filter);
  }

  /** Returns the trace of a trace, delivery or event `id` once `awaitSpans` have arrived. */
  async trace(id: string, options: TraceOptions = {}): Promise<GetTraceResponse> {
    return await fetchTrace(this.#scope, id, options);
  }

  /** Like the function `audit`, but the command stops when the test does. */
  async audit(file: FilePath, options: AuditOptions = {}): Promise<Report> {
    return await this.#runChecks(audit, file, options);
  }

  /** Like the function `drill`, but the command stops when the test does. */
  async drill(file: FilePath, options: DrillOptions = {}): Promise<Report> {
    return await this.#runChecks(drill, file, options);
  }

  /** Cancels this object's pending deliveries, and deletes its endpoints and inboxes. */
  async close(): Promise<void> {
    await this.#scope.close();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.close();
  }

  async #runChecks(run: typeof audit, file: FilePath, options: CheckOptions): Promise<Report> {
    const requestedMs = options.timeout == null ? Infinity : parseMilliseconds(options.timeout);
    const timeoutMs = Math.min(requestedMs, this.#scope.remainingMs);
    const controller = new AbortController();
    const pending = run(file, {
      ...options,
      timeout: Number.isFinite(timeoutMs) ? timeoutMs : undefined,
      signal: AbortSignal.any([controller.signal, options.signal ?? []].flat()),
    });
    using _ = this.#scope.registerWait(async () => {
      controller.abort();
      return `${(await pending).checks.length} checks finished with no failure`;
    });
    return await pending;
  }
}
