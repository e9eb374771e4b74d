/** Inboxes: HTTP endpoints that send scripted responses and record requests for evaluation. */

import assert from "node:assert";
import { durationFromMs } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import { BaseDelivery, type EnqueueResult } from "./delivery.js";
import { hasCode } from "./errors.js";
import { buildMatchRequest, buildVerifyRequest } from "./expectations.js";
import * as pb from "./hookproof/v1/verifier_pb.js";
import { addAccessors, type RecordedRequest } from "./http-message.js";
import { buildMessage } from "./messages.js";
import type { Ending, OutcomeOptions, Script, Signing } from "./options.js";
import type { MatchOptions, Timeout, VerifyOptions, WatchOptions } from "./options.js";
import { encodeScript } from "./payload.js";
import type { Scope } from "./scope.js";

/** The verifier's result. Its `attempts` have headers, but no bodies. */
export type Verdict = { attempts: RecordedRequest[] } & pb.VerifyResponse;
export type InboxEvent = pb.WatchResponse & {
  event: { case: "attempt"; value: RecordedRequest } | { case: "answered" | "outcome" | undefined };
};

/** An endpoint on the verifier. Point a sender at `url`. */
export class Inbox {
  readonly #scope: Scope;
  readonly #connection;
  readonly #client;

  constructor(
    scope: Scope,
    readonly name: string,
    readonly url: string,
    readonly signing?: Signing,
  ) {
    this.#scope = scope;
    this.#connection = scope.daemons.verifier;
    this.#client = scope.daemons.verifierClient;
  }

  /** Sets the script of one event, of the next new event (`once`), or of all new events. */
  async script(script: Script, options: { eventId?: string; once?: boolean } = {}): Promise<void> {
    const fields = { ...options, inbox: this.name, script: await encodeScript(script) };
    const request = buildMessage(pb.SetScriptRequestSchema, fields);
    await this.#connection.call(this.#client.setScript(request));
  }

  /** Opens `barrier` for held and later requests. Returns the number that it held. */
  async release(barrier: string): Promise<number> {
    const request = { inbox: this.name, barrier };
    return (await this.#connection.call(this.#client.release(request))).released;
  }

  /**
   * Yields past and then live events, each an `attempt`, `answered` or `outcome`. With `eventId`,
   * the iteration ends at that event's outcome. It fails if it has not ended within `timeout`.
   */
  async *events(options: WatchOptions = {}): AsyncGenerator<InboxEvent, void> {
    const { timeout, ...fields } = options;
    const values = { ...fields, inbox: this.name, wholeBodies: true };
    const request = buildMessage(pb.WatchRequestSchema, values);
    const timeoutMs = Math.max(this.#scope.limitTimeout(timeout), 1);
    let attemptCount = 0;
    const formatProgress = (elapsed = "") =>
      `still waiting on inbox ${this.name}${elapsed}; attempts received: ${attemptCount}`;
    using _ = this.#scope.registerWait(formatProgress);
    // Connect's client does not end the call when a loop over its responses exits early.
    const controller = new AbortController();
    const callOptions = { signal: controller.signal, timeoutMs };
    try {
      for await (const response of this.#client.watch(request, callOptions)) {
        if (response.event.case === "attempt") {
          addAccessors(response.event.value);
          attemptCount += 1;
        }
        yield response as InboxEvent;
      }
    } catch (cause) {
      const error = this.#connection.convertError(cause);
      if (hasCode(error, Code.DeadlineExceeded)) assert.fail(formatProgress(` after ${timeoutMs}ms`));
      throw error;
    } finally {
      controller.abort();
    }
  }

  /** Returns the first `count` requests as they arrive, without waiting for responses. */
  async awaitAttempts(count = 1, options: WatchOptions = {}): Promise<RecordedRequest[]> {
    const attempts: RecordedRequest[] = [];
    for await (const { event } of this.events(options)) {
      if (event.case !== "attempt") continue;
      attempts.push(event.value);
      if (attempts.length >= count) return attempts;
    }
    assert.fail(`the run ended after ${attempts.length} of ${count} attempts`);
  }

  /** Returns the requests recorded so far, with their complete bodies. */
  async attempts({ eventId }: { eventId?: string } = {}): Promise<RecordedRequest[]> {
    const request = { inbox: this.name, eventId, pageSize: 1000, wholeBodies: true, pageToken: "" };
    const attempts: RecordedRequest[] = [];
    do {
      const page = await this.#connection.call(this.#client.listAttempts(request));
      attempts.push(...page.attempts.map(addAccessors));
      request.pageToken = page.nextPageToken;
    } while (request.pageToken);
    return attempts;
  }

  /** Reports to the verifier the outcome that your own sender recorded for `eventId`. */
  async report(eventId: string, state: Ending, details: OutcomeOptions = {}): Promise<void> {
    const fields = { inbox: this.name, eventId, outcome: { ...details, state } };
    const request = buildMessage(pb.ReportOutcomeRequestSchema, fields);
    await this.#connection.call(this.#client.reportOutcome(request));
  }

  /**
   * Waits until the sender has a delivery to this inbox, such as one that your application
   * enqueued or published. Otherwise it fails with the cause.
   */
  async delivery(options: Timeout & { eventId?: string } = {}): Promise<InboxDelivery> {
    const findDelivery = (timeout: number) => {
      const request = buildMessage(pb.FindDeliveryRequestSchema, { ...options, timeout, inbox: this.name });
      return this.#connection.call(this.#client.findDelivery(request));
    };
    const { deliveryId, eventId, report } = await this.#scope.runWait(options.timeout, findDelivery, getReport);
    if (!deliveryId) assert.fail(report);
    this.#scope.registerDelivery(deliveryId);
    return new InboxDelivery(this.#scope, { deliveryId, eventId, duplicate: false }, this);
  }

  /** Waits for a request that matches, and returns it. Fails with the closest request. */
  async assertEvent(options: MatchOptions = {}): Promise<RecordedRequest> {
    return (await this.#assertMatches(undefined, options))[0];
  }

  /** Asserts that exactly `count` events match, and returns a request of each, up to 100. */
  async assertEvents(count: number, options: MatchOptions = {}): Promise<RecordedRequest[]> {
    if (!Number.isInteger(count) || count < 0) {
      throw new TypeError("count must be a whole number that is not negative");
    }
    return await this.#assertMatches(count, options);
  }

  /** Asserts that no event matches, up to the end of `quietPeriod`. */
  async assertNoEvent(options: MatchOptions = {}): Promise<void> {
    await this.#assertMatches(0, options);
  }

  /** Evaluates `eventId`, or else the first event. For your own sender's retries, give a policy. */
  async verify(options: VerifyOptions & { expectState?: Ending } = {}): Promise<Verdict> {
    const request = await buildVerifyRequest(this.name, options);
    const requestVerdict = (timeoutMs: number) =>
      this.#connection.call(this.#client.verify({ ...request, timeout: durationFromMs(timeoutMs) }));
    const verdict = await this.#scope.runWait(options.timeout, requestVerdict, getReport);
    return { ...verdict, attempts: verdict.attempts.map(addAccessors) };
  }

  /** Fails with the verifier's report unless the event was delivered with no violation. */
  async assertDelivered(options: VerifyOptions = {}): Promise<Verdict> {
    return assertPassed(await this.verify({ ...options, expectState: "delivered" }));
  }

  /** Like `assertDelivered`, for a dead letter. For your own sender, `report` it first. */
  async assertDeadLettered(options: VerifyOptions = {}): Promise<Verdict> {
    return assertPassed(await this.verify({ ...options, expectState: "dead_lettered" }));
  }

  async #assertMatches(count: number | undefined, options: MatchOptions): Promise<RecordedRequest[]> {
    const request = await buildMatchRequest(this.name, count, options);
    const matchEvents = (timeoutMs: number, hasTestEnded?: boolean) => {
      const timeout = durationFromMs(timeoutMs);
      const quietPeriod = hasTestEnded ? timeout : request.quietPeriod;
      return this.#connection.call(this.#client.matchEvents({ ...request, timeout, quietPeriod }));
    };
    const result = await this.#scope.runWait(options.timeout, matchEvents, getReport);
    return assertPassed(result).matches.map(addAccessors);
  }
}

/** A delivery to an inbox. The verifier checks its latest run's policy, and a payload from `send`. */
export class InboxDelivery extends BaseDelivery {
  readonly #scope: Scope;
  readonly #payload?: Uint8Array;

  constructor(
    scope: Scope,
    accepted: EnqueueResult,
    readonly inbox: Inbox,
    payload?: Uint8Array,
  ) {
    super(scope, accepted);
    this.#scope = scope;
    this.#payload = payload;
  }

  /** Returns the verdict without asserting that it passed. */
  async verify(options?: VerifyOptions): Promise<Verdict> {
    return this.#registerOutcome(await this.inbox.verify(this.#addDefaultOptions(options)));
  }

  /** Fails with the verifier's report unless it was delivered according to its policy. */
  async assertDelivered(options?: VerifyOptions): Promise<Verdict> {
    return this.#registerOutcome(await this.inbox.assertDelivered(this.#addDefaultOptions(options)));
  }

  /** Fails with the verifier's report unless it was dead-lettered according to its policy. */
  async assertDeadLettered(options?: VerifyOptions): Promise<Verdict> {
    return this.#registerOutcome(await this.inbox.assertDeadLettered(this.#addDefaultOptions(options)));
  }

  #registerOutcome(verdict: Verdict): Verdict {
    if (verdict.outcome) this.#scope.registerOutcome(this.id);
    return verdict;
  }

  #addDefaultOptions(options?: VerifyOptions): VerifyOptions {
    return { eventId: this.eventId, expectBody: this.#payload, ...options };
  }
}

function assertPassed<Result extends { passed: boolean; report: string }>(result: Result): Result {
  if (!result.passed) assert.fail(result.report);
  return result;
}

function getReport({ report }: { report: string }): string {
  return report;
}

/** Returns a request's `url` and, for an inbox that verifies signatures, its `signing`. */
export function getDestinationFields(to: Inbox | string | URL): { url: string; signing?: Signing } {
  if (!(to instanceof Inbox)) return { url: to instanceof URL ? to.href : to };
  return to.signing ? { url: to.url, signing: to.signing } : { url: to.url };
}
