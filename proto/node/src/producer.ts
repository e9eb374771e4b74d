/** `send` and `publish`, for both the production client and the test fixture. */

import { randomUUID } from "node:crypto";
import { create, toBinary } from "@bufbuild/protobuf";
import { createClient } from "@connectrpc/connect";
import type { Connection } from "./connection.js";
import { PublishRequestSchema } from "./hookproof/v1/endpoint_pb.js";
import * as pb from "./hookproof/v1/producer_pb.js";
import { EnqueueRequestSchema } from "./hookproof/v1/sender_pb.js";
import { buildMessage, isRecord } from "./messages.js";
import type { Payload, PublishOptions, SendOptions } from "./options.js";
import { convertBytes, encodeBodyField, isFetchBody } from "./payload.js";
import { type QueueLimits, SubmitQueue } from "./submit-queue.js";

/** The cache of targets is emptied when its keys reach this total length. */
const MAX_CACHED_KEY_LENGTH = 1 << 20;

export interface SendResult {
  deliveryId: string;
  eventId: string;
  /** True if the sender had already accepted this event for this URL. */
  duplicate: boolean;
}

export interface PublishResult {
  eventId: string;
  /** One for each endpoint that subscribes to the event's type. */
  deliveryIds: string[];
  /** True if the tenant already had this event. */
  duplicate: boolean;
}

export type SendFields = SendOptions & { url: string; payload: Payload };
export type PublishFields = PublishOptions & { tenant: string; eventType: string; payload: Payload };
type TargetKind = "enqueue" | "publish";

export class Producer {
  readonly #queue: SubmitQueue;
  /** Converting a policy costs more than the rest of a call, and most calls repeat one. */
  readonly #targets = new Map<string, pb.SubmitTarget>();
  #cachedKeyLength = 0;

  constructor(connection: Connection, limits: QueueLimits) {
    const client = createClient(pb.ProducerService, connection.transport);
    this.#queue = new SubmitQueue(connection, client, limits);
  }

  /** `payload` in the result has the bytes that were sent. */
  async send(fields: SendFields): Promise<SendResult & { payload: Uint8Array }> {
    if (isFetchBody(fields.payload)) fields = await encodeBodyField(fields, "payload", "headers");
    const submission = this.#buildSubmission("enqueue", fields);
    const { eventId, payload } = submission.item;
    const { deliveryIds, duplicate } = await this.#queue.submitItem(submission);
    return { deliveryId: deliveryIds[0], eventId, duplicate, payload };
  }

  async publish(fields: PublishFields): Promise<PublishResult> {
    if (isFetchBody(fields.payload)) fields = await encodeBodyField(fields, "payload");
    const submission = this.#buildSubmission("publish", fields);
    const { deliveryIds, duplicate } = await this.#queue.submitItem(submission);
    return { eventId: submission.item.eventId, deliveryIds, duplicate };
  }

  /** Throws for a value that cannot be encoded, which would otherwise fail its whole request. */
  #buildSubmission(kind: TargetKind, fields: Partial<SendFields & PublishFields>) {
    const { payload, eventId, orderingKey, traceparent, tracestate, labels, notBefore, ...shared } = fields;
    const key = kind + JSON.stringify(shared, convertKeyValue);
    const target = this.#targets.get(key) ?? this.#cacheTarget(key, buildTarget(kind, shared));
    const textFields = { eventId, orderingKey, traceparent, tracestate };
    const texts = Object.values(textFields);
    let item: pb.SubmitItem;
    let byteCount = key.length;
    if (labels == null && notBefore == null && texts.every((text) => text == null || typeof text === "string")) {
      item = create(pb.SubmitItemSchema, textFields);
      for (const text of texts) byteCount += text?.length ?? 0;
    } else {
      item = buildMessage(pb.SubmitItemSchema, { ...textFields, labels, notBefore });
      byteCount += toBinary(pb.SubmitItemSchema, item).length;
    }
    if (payload != null) item.payload = convertBytes("payload", payload);
    // The id is generated here, so that a call whose outcome is unknown can be repeated.
    item.eventId ||= `evt_${randomUUID().replaceAll("-", "")}`;
    return { target, item, byteCount: byteCount + item.payload.length };
  }

  #cacheTarget(key: string, target: pb.SubmitTarget): pb.SubmitTarget {
    if (this.#cachedKeyLength >= MAX_CACHED_KEY_LENGTH) {
      this.#targets.clear();
      this.#cachedKeyLength = 0;
    }
    this.#cachedKeyLength += key.length;
    this.#targets.set(key, target);
    return target;
  }
}

function buildTarget(kind: TargetKind, fields: object): pb.SubmitTarget {
  // The error for an unknown option lists the fields of these requests, which are all the options.
  let target;
  if (kind === "enqueue") {
    const { url, headers, policy, signing } = buildMessage(EnqueueRequestSchema, fields);
    target = create(pb.SubmitTargetSchema, { kind: { case: kind, value: { url, headers, policy, signing } } });
  } else {
    const { tenant, eventType } = buildMessage(PublishRequestSchema, fields);
    target = create(pb.SubmitTargetSchema, { kind: { case: kind, value: { tenant, eventType } } });
  }
  toBinary(pb.SubmitTargetSchema, target);
  return target;
}

/** JSON would write a Map as `{}` and NaN as `null`, which are the keys of valid options. */
function convertKeyValue(_: string, value: unknown): unknown {
  if (typeof value === "string" || Number.isFinite(value) || value == null) return value;
  if (typeof value === "boolean" || Array.isArray(value) || isRecord(value)) return value;
  return `${typeof value} ${String(value)}`;
}
