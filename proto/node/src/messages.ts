/** Converts plain values to the API's messages, using the messages' descriptors. */

import { create, ScalarType } from "@bufbuild/protobuf";
import type { DescEnum, DescField, DescMessage, MessageShape } from "@bufbuild/protobuf";
import { timestampFromDate } from "@bufbuild/protobuf/wkt";
import { RetryPolicySchema } from "./hookproof/v1/contract_pb.js";
import type { Duration, Policy } from "./options.js";
import { convertBytes } from "./payload.js";

const MS_PER_UNIT = new Map(
  Object.entries({
    us: 0.001,
    ms: 1,
    "s sec secs second seconds": 1000,
    "m min mins minute minutes": 60_000,
    "h hr hrs hour hours": 3_600_000,
    "d day days": 86_400_000,
    "w week weeks": 604_800_000,
  }).flatMap(([names, ms]) => names.split(" ").map((name) => [name, ms] as const)),
);
const NANOS_PER_SECOND = 1_000_000_000n;
const DURATION_TERM = /(\d+(?:\.\d+)?)\s*([a-z]+)\s*/g;

/** The type annotation fails to compile if RetryPolicy has a field that `Policy` lacks. */
const POLICY_KEYS: (keyof Policy)[] = Object.keys(
  RetryPolicySchema.field,
) as (keyof typeof RetryPolicySchema.field)[];

/** Builds a message from `values`. If it has a `policy` field, RetryPolicy keys are moved there. */
export function buildMessage<Schema extends DescMessage>(
  schema: Schema,
  values: object,
): MessageShape<Schema> {
  const message: Record<string, unknown> = create(schema);
  const policyKeys: string[] = "policy" in schema.field ? POLICY_KEYS : [];
  const entries = Object.entries(values).filter(([, value]) => value != null);
  const { messageEntries = [], policyEntries } = Object.groupBy(entries, ([key]) =>
    policyKeys.includes(key) ? "policyEntries" : "messageEntries",
  );
  const fields = Object.fromEntries(messageEntries);
  if (policyEntries) fields.policy = { ...fields.policy, ...Object.fromEntries(policyEntries) };
  if (schema.name === "RetryPolicy") expandPolicyShorthands(fields);

  for (const [key, value] of Object.entries(fields)) {
    const field = schema.field[key];
    if (!field) {
      const knownKeys = [...Object.keys(schema.field), ...policyKeys].join(", ");
      throw new TypeError(`${schema.name} has no "${key}"; it has ${knownKeys}`);
    }
    const converted = convertField(field, value);
    if (field.oneof) message[field.oneof.localName] = { case: key, value: converted };
    else message[key] = converted;
  }
  return message as MessageShape<Schema>;
}

/** Converts `value` to milliseconds. `name` is the option that an error message names. */
export function parseMilliseconds(value: Duration, name = "timeout"): number {
  if (typeof value === "number" && Number.isFinite(value)) return value;
  const text = String(value).trim().toLowerCase();
  const unsigned = text.replace(/^-/, "");
  const terms = [...unsigned.matchAll(DURATION_TERM)];
  let total = 0;
  for (const [, count, unit] of terms) total += Number(count) * (MS_PER_UNIT.get(unit) ?? NaN);
  if (terms.length === 0 || unsigned.replace(DURATION_TERM, "") || Number.isNaN(total)) {
    throw new TypeError(
      `${name}: "${value}" is not a duration; give a number and a unit, as in 100ms, 1.5s or 2h`,
    );
  }
  return unsigned === text ? total : -total;
}

/** Replaces the values that contract files and flags accept too with the API's fields. */
function expandPolicyShorthands(fields: Record<string, unknown>): void {
  if (fields.maxAttempts === "unlimited") {
    delete fields.maxAttempts;
    fields.unlimitedAttempts = true;
  }
  // Whole numbers above 0 are the values of the generated `Jitter` enum.
  const { jitter } = fields;
  if (typeof jitter === "number" && !(Number.isInteger(jitter) && jitter > 0)) {
    if ("jitterRatio" in fields) {
      throw new TypeError(`jitter: ${jitter} already sets jitterRatio; keep one of them`);
    }
    delete fields.jitter;
    fields.jitterRatio = jitter;
  }
}

function convertField(field: DescField, value: unknown): unknown {
  if (field.fieldKind === "map") {
    // Object.entries would silently drop the entries of a Map or of Headers.
    if (!isRecord(value)) throw createTypeError(field, "a plain object", value);
    const entries = Object.entries(value).map(([key, item]) => [key, convertString(field, item)]);
    return Object.fromEntries(entries);
  }
  if (field.fieldKind !== "list") return convertValue(field, value);
  if (!Array.isArray(value)) throw createTypeError(field, "an array", value);
  return value.map((item) => convertValue(field, item));
}

function convertValue(field: DescField, value: unknown): unknown {
  if (field.message) return convertMessage(field, field.message, value);
  if (field.enum) return convertEnum(field, field.enum, value);
  if (field.scalar === ScalarType.STRING) return convertString(field, value);
  if (field.scalar === ScalarType.BYTES) return convertBytes(field.localName, value);
  return value;
}

function convertMessage(field: DescField, schema: DescMessage, value: unknown): unknown {
  if (schema.name === "Duration") {
    const ms = parseMilliseconds(value as Duration, field.localName);
    const nanos = BigInt(Math.round(ms * 1e6));
    const seconds = nanos / NANOS_PER_SECOND;
    return create(schema, { seconds, nanos: Number(nanos % NANOS_PER_SECOND) });
  }
  if (schema.name === "Timestamp" && value instanceof Date) return timestampFromDate(value);
  if (schema.name === "Step" && typeof value === "number") value = { status: value };
  if (schema.name === "Step" && typeof value === "string") value = { fault: value };
  if (schema.name === "Window" && Array.isArray(value)) value = { min: value[0], max: value[1] };
  if (!isRecord(value)) throw createTypeError(field, `a ${schema.name}`, value);
  return buildMessage(schema, value);
}

function convertEnum(field: DescField, schema: DescEnum, value: unknown): number {
  const choices = schema.values.slice(1);
  const name = String(value).toUpperCase();
  const choice = choices.find((item) => item.localName === name || item.number === value);
  if (choice) return choice.number;
  const names = choices.map((item) => item.localName.toLowerCase()).join(", ");
  throw new TypeError(`${field.localName}: "${value}" is not one of ${names}`);
}

function convertString(field: DescField, value: unknown): string {
  if (["string", "number", "boolean"].includes(typeof value)) return String(value);
  throw createTypeError(field, "text", value);
}

export function isRecord(value: unknown): value is object {
  return Object.prototype.toString.call(value) === "[object Object]";
}

/** The message names only the type of `value`, because the value may be a secret. */
function createTypeError(field: DescField, expected: string, value: unknown): TypeError {
  const actual = value?.constructor?.name ?? String(value);
  return new TypeError(`${field.localName} takes ${expected}, not ${actual}`);
}
