/** Accessors for the headers and body of a recorded request or a reply. */

import { brotliDecompressSync, gunzipSync, inflateSync, zstdDecompressSync } from "node:zlib";
import { HookproofError } from "./errors.js";
import type { Reply } from "./hookproof/v1/sender_pb.js";
import type { ReceivedAttempt } from "./hookproof/v1/verifier_pb.js";

export interface HttpAccessors {
  /** Returns the header `name`, in any letter case. Repeated values are joined with ", ". */
  getHeader(name: string): string | undefined;
  /** The body as text, after its Content-Encoding and in its charset, by default UTF-8. */
  readonly text: string;
  /** The body as parsed JSON. */
  // eslint-disable-next-line @typescript-eslint/no-explicit-any -- the type that JSON.parse returns
  readonly json: any;
}

export type RecordedRequest = ReceivedAttempt & HttpAccessors;
export type RecordedReply = Reply & HttpAccessors;
type HttpMessage = RecordedRequest | RecordedReply;

const DECOMPRESSORS = new Map<string, (bytes: Uint8Array) => Uint8Array>([
  ["identity", (bytes) => bytes],
  ["gzip", gunzipSync],
  ["x-gzip", gunzipSync],
  ["deflate", inflateSync],
  ["br", brotliDecompressSync],
  ["zstd", zstdDecompressSync],
]);

/** They are not enumerable, so that the message still compares and serializes as plain data. */
const ACCESSORS: PropertyDescriptorMap & ThisType<HttpMessage> = {
  getHeader: {
    value(this: HttpMessage, name: string) {
      const matches = this.headers.filter((header) => header.name === name.toLowerCase());
      return matches.length > 0 ? matches.map(({ value }) => value).join(", ") : undefined;
    },
  },
  text: {
    get(this: HttpMessage) {
      const charset = /;\s*charset="?([\w-]+)/i.exec(this.getHeader("content-type") ?? "")?.[1];
      return new TextDecoder(charset).decode(decompressBody(this));
    },
  },
  json: {
    get(this: HttpMessage) {
      return JSON.parse(this.text);
    },
  },
};

export function addAccessors<Message extends ReceivedAttempt | Reply>(
  message: Message,
): Message & HttpAccessors {
  return Object.defineProperties(message, ACCESSORS) as Message & HttpAccessors;
}

function decompressBody(message: HttpMessage): Uint8Array {
  if ("bodySize" in message && message.body.length < message.bodySize) {
    const cause = message.bodyDropped
      ? "the verifier dropped it to stay within --max-memory"
      : "read it from inbox.attempts()";
    throw new HookproofError(
      `this record has ${message.body.length} of the body's ${message.bodySize} bytes; ${cause}`,
    );
  }
  const codings = message.getHeader("content-encoding")?.toLowerCase().match(/[^\s,]+/g) ?? [];
  return [...codings].reduceRight((bytes: Uint8Array, coding) => {
    const decompress = DECOMPRESSORS.get(coding);
    if (decompress) return decompress(bytes);
    throw new HookproofError(`cannot decode the Content-Encoding "${coding}"; read body instead`);
  }, message.body);
}
