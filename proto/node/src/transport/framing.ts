/** gRPC's length-prefixed messages and its status. */

import { unescape as unescapePercents } from "node:querystring";
import { BinaryReader } from "@bufbuild/protobuf/wire";
import { Code, ConnectError } from "@connectrpc/connect";
import type { CallEvent, HeaderRecord } from "./protocol.js";

/** A compression flag, then the length as four bytes. */
const PREFIX_BYTES = 5;
const FAILURE_CODES = {
  timeout: Code.DeadlineExceeded,
  cancelled: Code.Canceled,
  connection: Code.Unavailable,
};
/** The field numbers of `google.rpc.Status.details`, of `Any`, and of `ErrorInfo.reason`. */
const FIELD_NUMBERS = { details: 3, typeUrl: 1, value: 2, reason: 1 };

export function encodeFrame(message: Uint8Array): Uint8Array<ArrayBuffer> {
  const frame = new Uint8Array(PREFIX_BYTES + message.length);
  new DataView(frame.buffer).setUint32(1, message.length);
  frame.set(message, PREFIX_BYTES);
  return frame;
}

/** Splits chunks into messages. It copies a message's chunks once, when the last one arrives. */
export class FrameDecoder {
  #chunks: Uint8Array[] = [];
  #bufferedBytes = 0;
  #requiredBytes = PREFIX_BYTES;

  decodeChunk(chunk: Uint8Array): Uint8Array[] {
    this.#chunks.push(chunk);
    this.#bufferedBytes += chunk.length;
    if (this.#bufferedBytes < this.#requiredBytes) return [];
    const { buffer, byteOffset, length } = this.#chunks.length > 1 ? Buffer.concat(this.#chunks) : chunk;
    const messages = [];
    let rest = new Uint8Array(buffer, byteOffset, length);
    while (rest.length >= (this.#requiredBytes = getFrameLength(rest))) {
      messages.push(rest.subarray(PREFIX_BYTES, this.#requiredBytes));
      rest = rest.subarray(this.#requiredBytes);
    }
    this.#chunks = rest.length > 0 ? [rest] : [];
    this.#bufferedBytes = rest.length;
    return messages;
  }
}

/** Returns the length of the first frame, or of its prefix if that is incomplete. */
function getFrameLength(bytes: Uint8Array): number {
  if (bytes.length < PREFIX_BYTES) return PREFIX_BYTES;
  return PREFIX_BYTES + new DataView(bytes.buffer, bytes.byteOffset).getUint32(1);
}

/** Throws a ConnectError if `event` ends its call with a failure or an error status. */
export function checkStatus({ failure, trailers }: CallEvent): void {
  if (failure) throw new ConnectError(failure.message, FAILURE_CODES[failure.cause]);
  if (!trailers || trailers["grpc-status"] === "0") return;
  const status = Number(trailers["grpc-status"]);
  const message = unescapePercents(String(trailers["grpc-message"] ?? ""));
  const error = new ConnectError(message, status in Code ? status : Code.Unknown, toHeaders(trailers));
  const encodedStatus = Buffer.from(String(trailers["grpc-status-details-bin"] ?? ""), "base64");
  error.details = readFields(encodedStatus, FIELD_NUMBERS.details).map((detail) => ({
    type: readText(detail, FIELD_NUMBERS.typeUrl).replace(/.*\//, ""),
    value: readFields(detail, FIELD_NUMBERS.value)[0] ?? new Uint8Array(),
  }));
  throw error;
}

/** Returns the reason in the error's `google.rpc.ErrorInfo`, or "" if it has none. */
export function getErrorReason({ details }: ConnectError): string {
  const info = details.find((detail) => "type" in detail && detail.type === "google.rpc.ErrorInfo");
  return info ? readText(info.value as Uint8Array, FIELD_NUMBERS.reason) : "";
}

export function toHeaders(record: HeaderRecord = {}): Headers {
  const entries = Object.entries(record).filter(([name]) => !name.startsWith(":"));
  return new Headers(entries.map(([name, value]) => [name, String(value)]));
}

/** Returns each value of a length-delimited field of an encoded message. */
function readFields(message: Uint8Array, fieldNumber: number): Uint8Array[] {
  const reader = new BinaryReader(message);
  const values = [];
  while (reader.pos < reader.len) {
    const [number, wireType] = reader.tag();
    if (number === fieldNumber) values.push(reader.bytes());
    else reader.skip(wireType, number);
  }
  return values;
}

function readText(message: Uint8Array, fieldNumber: number): string {
  return Buffer.from(readFields(message, fieldNumber)[0] ?? []).toString();
}
