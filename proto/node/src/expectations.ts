/** Converts the options of an assertion to the verifier's requests. */

import { fromJson } from "@bufbuild/protobuf";
import { resolveFilePath, runCommand } from "./command.js";
import { HookproofError } from "./errors.js";
import { MatchEventsRequestSchema, VerifyRequestSchema } from "./hookproof/v1/verifier_pb.js";
import type { MatchEventsRequest, VerifyRequest } from "./hookproof/v1/verifier_pb.js";
import { buildMessage } from "./messages.js";
import type { Ending, FilePath, MatchOptions, Policy } from "./options.js";
import type { RequestMatcher, VerifyOptions } from "./options.js";
import { convertBytes, encodeBodyField, isJsonData } from "./payload.js";

export async function buildVerifyRequest(
  inbox: string,
  options: VerifyOptions & { expectState?: Ending },
): Promise<VerifyRequest> {
  const { contract, expectHeaders, expectJson, expectJsonSubset, expectJsonSchema, ...fields } =
    await encodeBodyField(options, "expectBody");
  validateExpectedPolicy(fields.expectPolicy);
  const matcher = convertMatcher({
    headers: expectHeaders,
    body: isJsonData(fields.expectBody) ? fields.expectBody : undefined,
    json: expectJson,
    jsonSubset: expectJsonSubset,
    jsonSchema: expectJsonSchema,
  });
  if (isJsonData(fields.expectBody)) delete fields.expectBody;
  const values = { latestRun: true, expectRequest: matcher, ...fields, inbox };
  const request = buildMessage(VerifyRequestSchema, values);
  if (contract == null) return request;

  if (request.policy) {
    throw new TypeError("contract already sets the policy; remove it, or the policy options");
  }
  const declared = await readContract(contract);
  request.policy = declared.policy;
  request.comparePolicy = true;
  request.earlyTolerance ??= declared.earlyTolerance;
  request.lateTolerance ??= declared.lateTolerance;
  return request;
}

export async function buildMatchRequest(
  inbox: string,
  count: number | undefined,
  options: MatchOptions,
): Promise<MatchEventsRequest> {
  const { eventId, timeout, quietPeriod, afterCursor, ...conditions } = options;
  const matcher = convertMatcher(await encodeBodyField(conditions, "body"));
  const values = { inbox, count, eventId, timeout, quietPeriod, afterCursor, matcher };
  return buildMessage(MatchEventsRequestSchema, values);
}

/** The API cannot tell `false`, null or an empty list from an unset field, which is not compared. */
function validateExpectedPolicy(policy: Policy | undefined): void {
  for (const [name, value] of Object.entries(policy ?? {})) {
    if (value === false || value == null || (Array.isArray(value) && value.length === 0)) {
      throw new TypeError(
        `expectPolicy cannot compare ${name} with ${JSON.stringify(value)}; read it from the verdict's policy`,
      );
    }
  }
}

/** Returns the fields of a `RequestMatcher` message, or undefined if there is no condition. */
function convertMatcher({ headers, ...conditions }: RequestMatcher): object | undefined {
  const fields: Record<string, unknown> = { ...conditions, ...(headers && splitHeaders(headers)) };
  if (isJsonData(fields.body)) {
    if (fields.json !== undefined) {
      throw new TypeError("an object as the body already sets the JSON condition; keep one of them");
    }
    fields.json = fields.body;
    delete fields.body;
  }
  for (const name of ["json", "jsonSubset", "jsonSchema"]) {
    if (fields[name] !== undefined) fields[name] = encodeJson(name, fields[name]);
  }
  return Object.values(fields).some((value) => value !== undefined) ? fields : undefined;
}

function splitHeaders(headers: NonNullable<RequestMatcher["headers"]>): object {
  // Object.entries would silently drop the entries of a Map or of Headers.
  if (typeof headers !== "object" || Symbol.iterator in headers) {
    throw new TypeError("headers takes a plain object");
  }
  const values: [string, unknown][] = [];
  const presentHeaders: string[] = [];
  const absentHeaders: string[] = [];
  for (const [name, value] of Object.entries(headers)) {
    if (value === true) presentHeaders.push(name);
    else if (value === false || value === null) absentHeaders.push(name);
    else values.push([name, value]);
  }
  return { headers: Object.fromEntries(values), presentHeaders, absentHeaders };
}

/** Rejects the values that would silently turn a condition into one that always holds. */
function encodeJson(name: string, value: unknown): string {
  const text = Buffer.from(convertBytes(name, value)).toString();
  if (!text) throw new TypeError(`${name} is empty; give a value or JSON text`);
  if (!isJsonData(value)) return text;
  JSON.stringify(value, (key, item) => {
    if (item === undefined && name === "jsonSubset") {
      throw new TypeError(`${name}: the value of "${key}" is undefined, so it would not be compared`);
    }
    // A validator, such as a zod schema, or a runner's asymmetric matcher.
    if (["function", "symbol"].includes(typeof item) || typeof item?.parse === "function" || typeof item?.asymmetricMatch === "function") {
      throw new TypeError(`${name} takes JSON data, but "${key}" is a function, a validator or a matcher`);
    }
    return item;
  });
  return text;
}

/** The command parses the file, and returns its policy and tolerances as a VerifyRequest. */
async function readContract(file: FilePath): Promise<VerifyRequest> {
  const { status, stdout, stderr } = await runCommand(["plan", "--format=json", "--", resolveFilePath(file)]);
  if (status !== 0) throw new HookproofError(`cannot use the contract: ${stderr.trimEnd()}`);
  return fromJson(VerifyRequestSchema, JSON.parse(stdout).verify);
}
