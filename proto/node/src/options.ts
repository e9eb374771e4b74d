/** The option types. Their keys are message fields, which the .proto files document. */

/** Text such as "100ms" or "1h 30m", or a number of milliseconds. */
export type Duration = string | number;
/** Bytes, text, a form, a Blob or a stream is sent as `fetch` sends it, and other data as JSON. */
export type Payload = Uint8Array | string | object;
export type Fault = "reset" | "close" | "hang" | "garbage" | "truncate" | "drip" | "flood" | "stall";
export type Ending = "delivered" | "dead_lettered" | "cancelled";
/** A path, relative to the working directory, or a `file:` URL. */
export type FilePath = string | URL;
/** Statuses, faults and steps. The last one repeats. */
export type Script = readonly (number | Fault | Step)[];

/** When a failed delivery is retried, and when retries stop. */
export interface Policy {
  preset?: string;
  maxAttempts?: number | "unlimited";
  unlimitedAttempts?: boolean;
  baseDelay?: Duration;
  multiplier?: number;
  exponent?: number;
  delayOffset?: Duration;
  countFromZero?: boolean;
  maxDelay?: Duration;
  schedule?: readonly Duration[];
  windows?: readonly (readonly [Duration, Duration])[];
  /** A number below 1 stands for `jitterRatio`. */
  jitter?: "none" | "ratio" | "full" | "equal" | "up" | "added" | "decorrelated" | number;
  jitterRatio?: number;
  jitterAmount?: Duration;
  jitterAmountGrows?: boolean;
  capAfterJitter?: boolean;
  retryOn?: readonly (number | string)[];
  instantRetryOnReset?: boolean;
  followRedirects?: boolean;
  retryAfter?: "at_least" | "replace" | "ignore";
  maxRetryAfter?: Duration;
  retryAfterOn?: readonly number[];
  retryAfterJitter?: boolean;
  attemptTimeout?: Duration;
  maxAge?: Duration;
  maxAgeMode?: "planned" | "elapsed" | "truncate";
  timeScale?: number;
  seed?: number | bigint;
}

/** How requests are signed. `secrets` lists the newest first. */
export interface Signing {
  scheme?: string;
  secrets?: readonly string[];
  tolerance?: Duration;
  custom?: {
    signatureHeader?: string;
    signatureFormat?: string;
    signedContent?: string;
    timestampHeader?: string;
    idHeader?: string;
    hash?: "sha1" | "sha256" | "sha512";
  };
}

/** The response to one attempt. The inbox holds, forwards, delays and responds, in that order. */
export interface Step {
  status?: number;
  headers?: Record<string, string>;
  body?: Payload;
  retryAfter?: Duration;
  retryAfterAsDate?: boolean;
  delay?: Duration;
  fault?: Fault;
  barrier?: string;
  forward?: boolean;
  times?: number;
}

/** The location of the event id in a request. */
export type Locator =
  | { header: string }
  | { jsonPointer: string }
  | { bodyHash: true }
  | { formField: string }
  | { query: string }
  | { url: true };

/** One raw request, which is valid except for the overrides that are set. */
export interface Shot {
  eventId?: string;
  payload?: Payload;
  signedPayload?: Payload;
  secret?: string;
  timestampOffset?: Duration;
  setHeaders?: Record<string, string>;
  removeHeaders?: readonly string[];
  abandon?: boolean;
  timestamp?: string;
  method?: string;
  startDelay?: Duration;
  splitOffsets?: readonly number[];
  headerNames?: readonly string[];
}

export interface Timeout {
  timeout?: Duration;
}

export interface InboxOptions {
  name?: string;
  eventId?: Locator;
  signing?: Signing;
  forwardUrl?: string;
  match?: Record<string, string>;
  volatile?: readonly string[];
}

export interface WatchOptions extends Timeout {
  eventId?: string;
  afterCursor?: string;
}

/** The W3C trace context of the caller. */
export interface TraceContext {
  traceparent?: string;
  tracestate?: string;
}

export interface SendOptions extends Policy, TraceContext {
  eventId?: string;
  headers?: Record<string, string>;
  signing?: Signing | null;
  labels?: Record<string, string>;
  notBefore?: Date;
  orderingKey?: string;
}

export interface FireOptions extends Timeout {
  signing?: Signing | null;
  together?: boolean;
}

/** Conditions on a request. A JSON condition takes a value, or a string of JSON text. */
export interface RequestMatcher {
  method?: string;
  /** The path below the inbox's URL. */
  path?: string;
  /** A header's exact value; `true` for any value; `false` or `null` if it must be absent. */
  headers?: Record<string, string | boolean | null>;
  /** Bytes and text must be equal. Other data is compared like `json`. */
  body?: Payload;
  json?: unknown;
  jsonSubset?: unknown;
  jsonSchema?: unknown;
}

export interface MatchOptions extends RequestMatcher, WatchOptions {
  quietPeriod?: Duration;
}

export interface SignOptions {
  eventId?: string;
  url?: string | URL;
  contentType?: string;
  timestampOffset?: Duration;
}

/** The policy's fields declare the whole policy: those that are unset take their defaults. */
export interface VerifyOptions extends Policy, WatchOptions {
  /** Fields that the delivery's own policy must have. No other field is compared. */
  expectPolicy?: Policy;
  /** A contract file, which supplies the policy and the tolerances. */
  contract?: FilePath;
  /** Each of these is the `RequestMatcher` condition that every attempt must satisfy. */
  expectHeaders?: RequestMatcher["headers"];
  expectJson?: unknown;
  expectJsonSubset?: unknown;
  expectJsonSchema?: unknown;
  earlyTolerance?: Duration;
  lateTolerance?: Duration;
  expectAttempts?: number;
  expectBody?: Payload;
  quietPeriod?: Duration;
  run?: number;
}

export interface OutcomeOptions {
  reason?: "exhausted" | "not_retryable" | "expired";
  attempts?: number;
  lastStatus?: number;
  detail?: string;
  run?: number;
}

export interface TraceOptions extends Timeout {
  awaitSpans?: readonly string[];
}

export interface Filter {
  deliveryIds?: readonly string[];
  eventId?: string;
  states?: readonly ("scheduled" | "in_flight" | Ending)[];
  urlPrefix?: string;
  labels?: Record<string, string>;
  acceptedAfter?: Date;
  acceptedBefore?: Date;
}

export interface ReplayOptions {
  operator?: string;
  reason?: string;
}

export interface EndpointOptions extends Policy {
  id?: string;
  eventTypes?: readonly string[];
  headers?: Record<string, string>;
  signing?: Signing | null;
  rateLimit?: number;
  maxInFlight?: number;
  disabled?: boolean;
  disableAfter?: Duration;
}

export interface PublishOptions extends TraceContext {
  eventId?: string;
  orderingKey?: string;
  labels?: Record<string, string>;
}

/** Apart from `timeout`, `env` and `signal`, each key is a flag of the command. */
export interface CheckOptions extends Timeout {
  only?: readonly string[];
  skip?: readonly string[];
  require?: readonly string[];
  junit?: string;
  html?: string;
  /** Variables that are added to the command's environment. */
  env?: Record<string, string>;
  signal?: AbortSignal;
}

export interface AuditOptions extends CheckOptions {
  timeLimit?: Duration;
  jobs?: number;
  httpListen?: string;
  publicUrl?: string;
  httpTlsCert?: string;
  httpTlsKey?: string;
  httpTlsSelfSigned?: string;
}

export interface DrillOptions extends CheckOptions {
  url?: string | URL;
}
