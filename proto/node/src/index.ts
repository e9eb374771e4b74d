/** `Client` is for production, and `Hookproof` for tests. The daemons do all evaluation. */

export { durationMs } from "@bufbuild/protobuf/wkt";
export { Code } from "@connectrpc/connect";
export { audit, type Check, drill, type Report } from "./checks.js";
export { Client, type ClientOptions } from "./client.js";
export { Daemons } from "./daemons.js";
export type { Delivery } from "./delivery.js";
export { HookproofError } from "./errors.js";
export { DeadLetterReason, State } from "./hookproof/v1/contract_pb.js";
export { Failure } from "./hookproof/v1/sender_pb.js";
export { EventIdSource, SignatureCheck } from "./hookproof/v1/verifier_pb.js";
export type { RecordedReply, RecordedRequest } from "./http-message.js";
export type { Inbox, InboxDelivery, InboxEvent, Verdict } from "./inbox.js";
export { Hookproof, type SignedRequest } from "./kit.js";
export type * from "./options.js";
export type { PublishResult, SendResult } from "./producer.js";
export type { Endpoint, Published, Tenant } from "./tenant.js";
export type { TestRunner, TestTiming } from "./test-runner.js";
