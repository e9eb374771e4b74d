/** Encodes payloads. None is ever reduced to `{}`: a value with no encoding is a TypeError. */

import { createHash } from "node:crypto";
import { types } from "node:util";
import type { Script, Shot } from "./options.js";

/**
 * Replaces a form, Blob or stream in `fields[key]` with the bytes that `fetch` would send. Its
 * content type is added to `fields[headersKey]`, unless those headers have one.
 */
export async function encodeBodyField<Fields extends object>(
  fields: Fields,
  key: keyof Fields,
  headersKey?: keyof Fields,
): Promise<Fields> {
  const value = fields?.[key];
  if (!isFetchBody(value)) return fields;
  const { bytes, contentType } = await readFetchBody(value);
  const encoded = { ...fields, [key]: bytes };
  if (!headersKey || !contentType) return encoded;
  const headers = (fields[headersKey] ?? {}) as object;
  // `buildMessage` rejects a Map or Headers, which spreading would turn into an empty object.
  if (Symbol.iterator in headers) return encoded;
  if (Object.keys(headers).some((name) => name.toLowerCase() === "content-type")) return encoded;
  return { ...encoded, [headersKey]: { ...headers, "content-type": contentType } };
}

/** Applies `encodeBodyField` to each step's body. */
export async function encodeScript(script: Script): Promise<Script> {
  // `buildMessage` reports a script of the wrong type.
  if (!Array.isArray(script)) return script;
  return await Promise.all(script.map((step) => encodeBodyField(step, "body", "headers")));
}

/** Applies `encodeBodyField` to both payloads of each shot. */
export async function encodeShots(shots: readonly Shot[]): Promise<readonly Shot[]> {
  if (!Array.isArray(shots)) return shots;
  const encodeShot = async (shot: Shot) =>
    await encodeBodyField(await encodeBodyField(shot, "payload", "setHeaders"), "signedPayload");
  return await Promise.all(shots.map(encodeShot));
}

/** Returns whether `convertBytes` encodes `value` as JSON. */
export function isJsonData(value: unknown): boolean {
  if (value == null || typeof value === "string") return false;
  return !ArrayBuffer.isView(value) && !types.isAnyArrayBuffer(value);
}

/** Converts bytes, text or JSON data to bytes. `name` is the option that an error names. */
export function convertBytes(name: string, value: unknown): Uint8Array {
  if (ArrayBuffer.isView(value)) {
    return new Uint8Array(value.buffer, value.byteOffset, value.byteLength);
  }
  if (types.isAnyArrayBuffer(value)) return new Uint8Array(value);
  if (typeof value === "string") return Buffer.from(value);
  const json = JSON.stringify(value, (_, item) => convertJsonValue(name, item));
  if (json === undefined) throw createEncodingError(name, typeof value);
  return Buffer.from(json);
}

/** `JSON.stringify` writes only own enumerable properties, which most built-in types lack. */
function convertJsonValue(name: string, value: unknown): unknown {
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value) || types.isBoxedPrimitive(value)) return value;
  if (types.isSet(value)) return [...value];
  if (types.isMap(value)) {
    const hasTextKeys = value.keys().every((key) => ["string", "number"].includes(typeof key));
    if (hasTextKeys) return Object.fromEntries(value as Map<string, unknown>);
    throw createEncodingError(name, "Map whose keys are not all strings or numbers");
  }
  // `Object.prototype` is not compared by identity, because a test runner may have its own realm.
  const prototype = Object.getPrototypeOf(value);
  const isPlainObject = prototype === null || Object.getPrototypeOf(prototype) === null;
  if (isPlainObject || (Object.keys(value).length > 0 && !isFetchBody(value))) return value;
  throw createEncodingError(name, prototype.constructor?.name || "object");
}

function createEncodingError(name: string, typeName: string): TypeError {
  return new TypeError(`${name}: JSON cannot represent this ${typeName}; convert it first`);
}

type FetchBody = URLSearchParams | FormData | Blob | AsyncIterable<Uint8Array>;

export function isFetchBody(value: unknown): value is FetchBody {
  if (typeof value !== "object" || ArrayBuffer.isView(value)) return false;
  return (
    [URLSearchParams, FormData, Blob].some((type) => value instanceof type) ||
    Symbol.asyncIterator in Object(value)
  );
}

async function readFetchBody(body: FetchBody): Promise<{ bytes: Buffer; contentType?: string }> {
  const response = new Response(body);
  const bytes = Buffer.from(await response.arrayBuffer());
  const contentType = response.headers.get("content-type") ?? undefined;
  if (!(body instanceof FormData)) return { bytes, contentType };
  // The random boundary is replaced, so that `expectBody` and deduplication see equal bytes.
  const parts = bytes.toString("latin1").split(contentType!.split("boundary=")[1]);
  const boundary = createHash("sha256").update(parts.join("")).digest("hex");
  return {
    bytes: Buffer.from(parts.join(boundary), "latin1"),
    contentType: `multipart/form-data; boundary=${boundary}`,
  };
}
