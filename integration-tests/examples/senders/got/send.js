// Sends one webhook with got's built-in retries. The process runs until they end.
import got from "got";

const { HOOKPROOF_URL = "", HOOKPROOF_EVENT_ID, HOOKPROOF_PAYLOAD } = process.env;

await got.post(HOOKPROOF_URL, {
  body: HOOKPROOF_PAYLOAD,
  headers: { "content-type": "application/json", "x-event-id": HOOKPROOF_EVENT_ID },
  followRedirect: false,
  timeout: { request: 2000 },
  // By default got never retries a POST, and gives up on a Retry-After above its timeout.
  retry: { methods: ["POST"], maxRetryAfter: 60_000 },
});
