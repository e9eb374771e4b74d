"""Sends one webhook with urllib3 and tenacity. The process runs until the retries end."""

import os

import urllib3
from tenacity import retry, stop_after_delay, wait_exponential_jitter


@retry(wait=wait_exponential_jitter(multiplier=0.25, jitter=0.25), stop=stop_after_delay(3))
def send_webhook(url: str, event_id: str, payload: str) -> None:
    headers = {"content-type": "application/json", "x-event-id": event_id}
    response = urllib3.request("POST", url, body=payload, headers=headers, retries=False, timeout=1)
    if not 200 <= response.status < 300:
        raise urllib3.exceptions.HTTPError(f"response status {response.status}")


send_webhook(
    os.environ["HOOKPROOF_URL"], os.environ["HOOKPROOF_EVENT_ID"], os.environ["HOOKPROOF_PAYLOAD"]
)
