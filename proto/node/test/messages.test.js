import assert from "node:assert/strict";
import { test } from "node:test";
import { toJson } from "@bufbuild/protobuf";
import { RetryPolicySchema } from "../dist/esm/hookproof/v1/contract_pb.js";
import { EnqueueRequestSchema } from "../dist/esm/hookproof/v1/sender_pb.js";
import { buildMessage } from "../dist/esm/messages.js";

/** For each RetryPolicy field, an option value and the protobuf JSON that it must convert to. */
const POLICY_EXAMPLES = {
  preset: ["svix", "svix"],
  maxAttempts: [4, 4],
  baseDelay: ["1500ms", "1.500s"],
  multiplier: [2, 2],
  maxDelay: [60_000, "60s"],
  schedule: [["1s", 2000], ["1s", "2s"]],
  windows: [[["1s", "2s"]], [{ min: "1s", max: "2s" }]],
  jitter: ["full", "JITTER_FULL"],
  jitterRatio: [0.5, 0.5],
  capAfterJitter: [true, true],
  retryOn: [[429, "5xx"], ["429", "5xx"]],
  retryAfter: ["ignore", "RETRY_AFTER_IGNORE"],
  maxRetryAfter: ["1h", "3600s"],
  attemptTimeout: ["3s", "3s"],
  maxAge: ["1d", "86400s"],
  timeScale: [60, 60],
  seed: [7, "7"],
  unlimitedAttempts: [true, true],
  exponent: [4, 4],
  delayOffset: ["15s", "15s"],
  countFromZero: [true, true],
  jitterAmount: ["1s", "1s"],
  jitterAmountGrows: [true, true],
  instantRetryOnReset: [true, true],
  followRedirects: [true, true],
  retryAfterOn: [[429, 503], [429, 503]],
  retryAfterJitter: [true, true],
  maxAgeMode: ["truncate", "MAX_AGE_MODE_TRUNCATE"],
};

for (const name of Object.keys(RetryPolicySchema.field)) {
  test(`the option ${name} sets its policy field`, () => {
    assert.ok(name in POLICY_EXAMPLES, `POLICY_EXAMPLES has no entry for ${name}`);
    const [value, expected] = POLICY_EXAMPLES[name];
    const { policy } = buildMessage(EnqueueRequestSchema, { [name]: value });
    assert.deepEqual(toJson(RetryPolicySchema, policy), { [name]: expected });
  });
}

test("policy shorthands match those of contract files", () => {
  const { policy } = buildMessage(EnqueueRequestSchema, { maxAttempts: "unlimited", jitter: 0.3 });
  const expected = { unlimitedAttempts: true, jitterRatio: 0.3 };
  assert.deepEqual(toJson(RetryPolicySchema, policy), expected);
});
