/** The messages between a test's thread and the worker thread that owns the HTTP/2 sessions. */

export type HeaderRecord = Record<string, string | number | string[] | undefined>;

export interface CallRequest {
  sessionId: number;
  baseUrl: string;
  /** PEM certificates that replace the public roots. */
  ca?: string;
  headers: HeaderRecord;
  body: Uint8Array<ArrayBuffer>;
  timeoutMs?: number;
  /** If true, the worker sends the headers and each chunk as events, and pauses after a chunk. */
  isStreaming: boolean;
}

export type Command =
  | { kind: "start"; callId: number; request: CallRequest }
  | { kind: "resume" | "cancel"; callId: number }
  | { kind: "close"; sessionId: number };

/** A part of a response. The last event of a call has `trailers` or `failure`. */
export interface CallEvent {
  callId: number;
  headers?: HeaderRecord;
  chunk?: Uint8Array<ArrayBuffer>;
  trailers?: HeaderRecord;
  failure?: { cause: "timeout" | "cancelled" | "connection"; message: string };
}
