/** Lets concurrent calls share Submit requests. */

import { Code, type Client } from "@connectrpc/connect";
import type { Connection } from "./connection.js";
import { HookproofError } from "./errors.js";
import type { ProducerService, SubmitItem, SubmitResult, SubmitTarget } from "./hookproof/v1/producer_pb.js";
import { getCurrentTime } from "./test-runner.js";

/** With two, this process prepares one request while the sender commits the other. */
const MAX_REQUESTS_IN_FLIGHT = 2;
/** A request takes no item that would exceed either limit, except as its first. */
const MAX_REQUEST_ITEMS = 256;
const MAX_REQUEST_BYTES = 1 << 20;
/** Fewer calls are not worth two requests. */
const MIN_ITEMS_TO_SPLIT = 32;
/** The approximate memory of a queued call in addition to its encoded size. */
const CALL_OVERHEAD_BYTES = 1024;
/** A call that fails for one of these reasons is not repeated, so later calls need not wait for it. */
const PERMANENT_REASONS = ["INVALID_FIELD", "LIMIT_EXCEEDED", "EVENT_CONFLICT"];

export interface QueueLimits {
  /** Applies to a call's time in the queue, and then to its request. */
  timeoutMs: number;
  maxQueuedBytes: number;
}

export interface Submission {
  /** Submissions with the same object send it once. */
  target: SubmitTarget;
  item: SubmitItem;
  /** The approximate encoded size of `target` and `item`. */
  byteCount: number;
}

interface QueuedCall {
  submission: Submission;
  queuedAt: number;
  resolve(result: SubmitResult): void;
  reject(error: unknown): void;
}

export class SubmitQueue {
  readonly #connection: Connection;
  readonly #client: Client<typeof ProducerService>;
  readonly #limits: QueueLimits;
  #calls: QueuedCall[] = [];
  #queuedBytes = 0;
  #requestCount = 0;
  #isDispatchScheduled = false;
  readonly #keysInFlight = new Set<string>();
  /** The ordering keys of calls that failed since the last dispatch, and may be repeated. */
  readonly #failedKeys = new Set<string>();

  constructor(connection: Connection, client: Client<typeof ProducerService>, limits: QueueLimits) {
    this.#connection = connection;
    this.#client = client;
    this.#limits = limits;
  }

  /** Resolves once the item is durable. */
  submitItem(submission: Submission): Promise<SubmitResult> {
    return new Promise((resolve, reject) => {
      const call = { submission, queuedAt: getCurrentTime(), resolve, reject };
      if (this.#queuedBytes >= this.#limits.maxQueuedBytes) {
        const message =
          `not sent: ${this.#calls.length} calls are queued, which reaches maxQueuedBytes ` +
          `(${this.#limits.maxQueuedBytes}); await earlier calls, or raise that limit`;
        return rejectCall(call, new HookproofError(message, Code.ResourceExhausted, "QUEUE_FULL"));
      }
      this.#calls.push(call);
      this.#queuedBytes += getQueuedBytes(call);
      if (this.#isDispatchScheduled) return;
      this.#isDispatchScheduled = true;
      // This runs after the calls that are already runnable, and fake timers cannot delay it.
      void Promise.resolve().then(() => {
        this.#isDispatchScheduled = false;
        this.#dispatchRequests();
      });
    });
  }

  #dispatchRequests(): void {
    this.#rejectStaleCalls();
    while (this.#requestCount < MAX_REQUESTS_IN_FLIGHT) {
      const calls = this.#takeNextCalls();
      if (calls.length === 0) return;
      const keys = calls.map((call) => call.submission.item.orderingKey).filter(Boolean);
      for (const key of keys) this.#keysInFlight.add(key);
      this.#requestCount++;
      void this.#executeCalls(calls).then(() => {
        for (const key of keys) this.#keysInFlight.delete(key);
        this.#requestCount--;
        this.#dispatchRequests();
      });
    }
  }

  /** Rejects the calls that have timed out, and those that would overtake a failed call. */
  #rejectStaleCalls(): void {
    const { timeoutMs } = this.#limits;
    const oldestTime = getCurrentTime() - timeoutMs;
    if (this.#failedKeys.size === 0 && !(this.#calls[0]?.queuedAt < oldestTime)) return;
    this.#calls = this.#calls.filter((call) => {
      if (call.queuedAt < oldestTime) {
        const message = `not sent: the call was queued for its whole timeout of ${timeoutMs} ms`;
        this.#failCall(call, new HookproofError(message, Code.DeadlineExceeded));
      } else if (this.#failedKeys.has(call.submission.item.orderingKey)) {
        const message = "not sent: an earlier call with this orderingKey failed; repeat both in order";
        rejectCall(call, new HookproofError(message, Code.Aborted, "EARLIER_CALL_FAILED"));
      } else {
        return true;
      }
      this.#queuedBytes -= getQueuedBytes(call);
      return false;
    });
    this.#failedKeys.clear();
  }

  /** Two requests can be committed in either order, so they never share an ordering key. */
  #takeNextCalls(): QueuedCall[] {
    const { length } = this.#calls;
    const shouldSplit = this.#requestCount === 0 && length >= MIN_ITEMS_TO_SPLIT;
    const maxCount = Math.min(shouldSplit ? Math.ceil(length / 2) : length, MAX_REQUEST_ITEMS);
    let count = 0;
    for (let requestBytes = 0; count < maxCount; count++) {
      const call = this.#calls[count];
      requestBytes += call.submission.byteCount;
      if (count > 0 && requestBytes > MAX_REQUEST_BYTES) break;
      if (this.#keysInFlight.has(call.submission.item.orderingKey)) break;
      this.#queuedBytes -= getQueuedBytes(call);
    }
    return this.#calls.splice(0, count);
  }

  /** Settles each of `calls`, with as many consecutive requests as the sender's limits require. */
  async #executeCalls(calls: QueuedCall[]): Promise<void> {
    for (let maxCount = calls.length; calls.length > 0; ) {
      let results: SubmitResult[];
      try {
        results = await this.#sendRequest(calls.slice(0, maxCount));
      } catch (cause) {
        const error = this.#connection.convertError(cause);
        const isTooLarge = error instanceof HookproofError && error.reason === "LIMIT_EXCEEDED";
        if (isTooLarge && maxCount > 1) maxCount = Math.ceil(maxCount / 2);
        else for (const call of calls.splice(0, isTooLarge ? 1 : Infinity)) this.#failCall(call, error);
        continue;
      }
      let settledCount = 0;
      for (const result of results) {
        const { error } = result;
        if (error?.reason === "RESPONSE_FULL") break;
        const call = calls[settledCount++];
        if (error) this.#failCall(call, new HookproofError(error.message, error.code, error.reason));
        else call.resolve(result);
      }
      calls.splice(0, settledCount);
    }
  }

  async #sendRequest(calls: QueuedCall[]): Promise<SubmitResult[]> {
    const targetIndexes = new Map<SubmitTarget, number>();
    const items = calls.map(({ submission: { target, item } }) => {
      item.targetIndex = targetIndexes.getOrInsert(target, targetIndexes.size);
      return item;
    });
    const request = { targets: [...targetIndexes.keys()], items };
    const { results } = await this.#client.submit(request, { timeoutMs: this.#limits.timeoutMs });
    if (results.length === calls.length) return results;
    throw new HookproofError(`the sender returned ${results.length} results for ${calls.length} items`, Code.Internal);
  }

  #failCall(call: QueuedCall, error: unknown): void {
    const { orderingKey } = call.submission.item;
    if (orderingKey && !PERMANENT_REASONS.includes((error as HookproofError).reason)) this.#failedKeys.add(orderingKey);
    rejectCall(call, error);
  }
}

function getQueuedBytes(call: QueuedCall): number {
  return call.submission.byteCount + CALL_OVERHEAD_BYTES;
}

/** Each caller gets its own error, with the event id that makes a repeat safe. */
function rejectCall(call: QueuedCall, error: unknown): void {
  if (!(error instanceof HookproofError)) return call.reject(error);
  call.reject(new HookproofError(error.message, error.code, error.reason, call.submission.item.eventId));
}
