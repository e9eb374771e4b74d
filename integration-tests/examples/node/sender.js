// A stand-in for your own webhook sender. It does not depend on Hookproof.

import { setTimeout as sleep } from "node:timers/promises";

const DELAYS_MS = [100, 200, 300];
const RETRYABLE_STATUSES = [408, 429, 500, 502, 503, 504];

/**
 * @param {string} url
 * @param {{ id: string }} event
 * @param {number} jitterRatio the largest deviation of each delay, as a fraction of it
 * @returns {Promise<"delivered" | "dead_lettered">}
 */
export async function deliverEvent(url, event, jitterRatio = 0) {
  const request = { method: "POST", headers: { "x-event-id": event.id }, body: JSON.stringify(event) };
  for (const delayMs of [...DELAYS_MS, null]) {
    const response = await fetch(url, request).catch(() => null);
    await response?.body?.cancel();
    if (response?.ok) return "delivered";
    if (delayMs === null || (response && !RETRYABLE_STATUSES.includes(response.status))) break;
    const retryAfterMs = Number(response?.headers.get("retry-after")) * 1000 || 0;
    await sleep(Math.max(retryAfterMs, delayMs * (1 + jitterRatio * (2 * Math.random() - 1))));
  }
  return "dead_lettered";
}
