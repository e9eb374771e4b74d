// Sends one webhook with ky's built-in retries. The process runs until they end.
import ky from "ky";

const { HOOKPROOF_URL = "", HOOKPROOF_EVENT_ID, HOOKPROOF_PAYLOAD } = process.env;

await ky.post(HOOKPROOF_URL, {
  body: HOOKPROOF_PAYLOAD,
  headers: { "content-type": "application/json", "x-event-id": HOOKPROOF_EVENT_ID },
  timeout: 2000,
  // By default ky retries neither a POST nor a timeout.
  retry: { limit: 3, methods: ["post"], retryOnTimeout: true, jitter: true, maxRetryAfter: 3000 },
});
