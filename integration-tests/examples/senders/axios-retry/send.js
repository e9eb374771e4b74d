// Sends one webhook with axios and axios-retry. The process runs until the retries end.
import axios from "axios";
import axiosRetry, { exponentialDelay, isRetryableError } from "axios-retry";

const { HOOKPROOF_URL = "", HOOKPROOF_EVENT_ID, HOOKPROOF_PAYLOAD } = process.env;

axiosRetry(axios, {
  retryDelay: (retryCount, error) => exponentialDelay(retryCount, error, 250),
  // The default condition retries a POST only after a network error.
  retryCondition: isRetryableError,
  // By default all attempts and waits share one timeout.
  shouldResetTimeout: true,
});

await axios.post(HOOKPROOF_URL, HOOKPROOF_PAYLOAD, {
  headers: { "content-type": "application/json", "x-event-id": HOOKPROOF_EVENT_ID },
  timeout: 2000,
});
