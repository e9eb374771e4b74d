"""Sends one webhook with urllib3 and backoff. The process runs until the retries end."""

import os

import backoff
import urllib3


@backoff.on_exception(
    backoff.expo, urllib3.exceptions.HTTPError, factor=0.25, jitter=None, max_time=3
)
def send_webhook(url: str, event_id: str, payload: str) -> None:
    headers = {"content-type": "application/json", "x-event-id": event_id}
    response = urllib3.request("POST", url, body=payload, headers=headers, retries=False, timeout=1)
    if not 200 <= response.status < 300:
        raise urllib3.exceptions.HTTPError(f"response status {response.status}")


send_webhook(
    os.environ["HOOKPROOF_URL"], os.environ["HOOKPROOF_EVENT_ID"], os.environ["HOOKPROOF_PAYLOAD"]
)
