/** Deliveries that the sender has stored, and assertions on their outcomes. */

import assert from "node:assert";
import { Code } from "@connectrpc/connect";
import { hasCode } from "./errors.js";
import { DeadLetterReason, State } from "./hookproof/v1/contract_pb.js";
import * as pb from "./hookproof/v1/sender_pb.js";
import { GetTraceRequestSchema, type GetTraceResponse } from "./hookproof/v1/trace_pb.js";
import { buildMessage } from "./messages.js";
import type { Duration, Filter, ReplayOptions, Timeout, TraceOptions } from "./options.js";
import type { Scope } from "./scope.js";

export type EnqueueResult = Omit<pb.EnqueueResponse, "$typeName">;

/** The operations that do not depend on the destination. */
export class BaseDelivery {
  readonly id: string;
  readonly eventId: string;
  /** True if the sender had already accepted this event for this URL. */
  readonly duplicate: boolean;
  readonly #scope: Scope;
  readonly #connection;
  readonly #client;

  constructor(scope: Scope, accepted: EnqueueResult) {
    this.id = accepted.deliveryId;
    this.eventId = accepted.eventId;
    this.duplicate = accepted.duplicate;
    this.#scope = scope;
    this.#connection = scope.daemons.sender;
    this.#client = scope.daemons.senderClient;
  }

  /** Returns the sender's current record of the delivery. */
  async get(): Promise<pb.Delivery> {
    const response = await this.#connection.call(this.#client.getDelivery({ deliveryId: this.id }));
    return response.delivery!;
  }

  /** Waits up to `timeout` for any outcome, and returns the sender's record. */
  async ended({ timeout }: Timeout = {}): Promise<pb.Delivery> {
    const awaitOutcome = async (timeout: number) => {
      const request = buildMessage(pb.AwaitDeliveryRequestSchema, { deliveryId: this.id, timeout });
      return (await this.#connection.call(this.#client.awaitDelivery(request))).delivery!;
    };
    try {
      return await this.#scope.runWait(timeout, awaitOutcome, formatRecord);
    } catch (error) {
      if (hasCode(error, Code.DeadlineExceeded)) assert.fail(error.message);
      throw error;
    }
  }

  /** Skips the current wait, or the wait after `afterAttempt` even if that is in flight. */
  async retryNow({ afterAttempt }: { afterAttempt?: number } = {}): Promise<void> {
    await this.#connection.call(this.#client.retryNow({ deliveryId: this.id, afterAttempt }));
  }

  /** Cancels the delivery. Returns false if it had already ended. */
  async cancel(): Promise<boolean> {
    return (await cancelDeliveries(this.#scope, { deliveryIds: [this.id] })) > 0;
  }

  /** Starts a new run, which later assertions evaluate. Returns false if still pending. */
  async replay(options?: ReplayOptions): Promise<boolean> {
    return (await replayDeliveries(this.#scope, { deliveryIds: [this.id] }, options)) > 0;
  }

  /** Returns the trace once `awaitSpans` have arrived, by default the outcome span. */
  async trace(options: TraceOptions = {}): Promise<GetTraceResponse> {
    return await fetchTrace(this.#scope, this.id, { awaitSpans: ["outcome"], ...options });
  }
}

/** A delivery to any URL. Assertions check the sender's own record. */
export class Delivery extends BaseDelivery {
  /** Fails with the list of attempts unless the outcome is delivered. */
  async assertDelivered(options?: Timeout): Promise<pb.Delivery> {
    return assertState(await this.ended(rejectExpectations(options)), State.DELIVERED);
  }

  /** Fails with the list of attempts unless the outcome is dead-lettered. */
  async assertDeadLettered(options?: Timeout): Promise<pb.Delivery> {
    return assertState(await this.ended(rejectExpectations(options)), State.DEAD_LETTERED);
  }
}

export async function cancelDeliveries({ daemons }: Scope, filter: Filter): Promise<number> {
  const request = buildMessage(pb.CancelRequestSchema, { filter });
  return Number((await daemons.sender.call(daemons.senderClient.cancel(request))).cancelled);
}

export async function replayDeliveries(
  { daemons }: Scope,
  filter: Filter,
  { operator = "test", reason = "test" }: ReplayOptions = {},
): Promise<number> {
  const request = buildMessage(pb.ReplayRequestSchema, { filter, operator, reason });
  return Number((await daemons.sender.call(daemons.senderClient.replay(request))).replayed);
}

export async function fetchTrace(
  scope: Scope,
  id: string,
  options: TraceOptions,
): Promise<GetTraceResponse> {
  const { verifier, traceClient } = scope.daemons;
  const getTrace = (timeout?: Duration) =>
    verifier.call(traceClient.getTrace(buildMessage(GetTraceRequestSchema, { ...options, timeout, id })));
  if (!options.awaitSpans?.length) return await getTrace(options.timeout);
  return await scope.runWait(options.timeout, getTrace, () => `the spans of ${id} have arrived`);
}

/** Only an inbox records the attempts that an expectation would be evaluated against. */
function rejectExpectations(options: Timeout = {}): Timeout {
  const name = Object.keys(options).find((key) => key !== "timeout");
  if (name !== undefined) {
    throw new TypeError(`${name} needs a delivery to an inbox; pass the inbox to send, not its URL`);
  }
  return options;
}

function assertState(record: pb.Delivery, expected: State): pb.Delivery {
  if (record.state !== expected) assert.fail(formatRecord(record, `, not ${State[expected]}`));
  return record;
}

function formatRecord(record: pb.Delivery, headlineSuffix = ""): string {
  const reason = record.outcome?.reason ? ` (${DeadLetterReason[record.outcome.reason]})` : "";
  const lines = [
    `delivery ${record.id} ended ${State[record.state]}${reason}${headlineSuffix}`,
    record.outcome?.detail,
    ...record.attempts.map(
      ({ number, reply }) => `  attempt ${number}: ${reply?.status || reply?.detail}`,
    ),
  ];
  return lines.filter(Boolean).join("\n");
}
