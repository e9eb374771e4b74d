// Sends one webhook with fetch and p-retry. The process runs until the retries end.
import pRetry from "p-retry";

const { HOOKPROOF_URL = "", HOOKPROOF_EVENT_ID = "", HOOKPROOF_PAYLOAD } = process.env;

async function sendWebhook() {
  const response = await fetch(HOOKPROOF_URL, {
    method: "POST",
    body: HOOKPROOF_PAYLOAD,
    headers: { "content-type": "application/json", "x-event-id": HOOKPROOF_EVENT_ID },
    redirect: "manual",
    signal: AbortSignal.timeout(2000),
  });
  await response.body?.cancel();
  if (!response.ok) throw new Error(`response status ${response.status}`);
}

await pRetry(sendWebhook, { retries: 3, minTimeout: 400, randomize: true });
