"""Sends one webhook with urllib3's built-in retries. The process runs until they end."""

import os

import urllib3

RETRIES = urllib3.Retry(
    total=4,
    backoff_factor=0.2,
    backoff_max=0.8,
    status_forcelist=[429, 500, 502, 503, 504],
    # By default urllib3 never retries a POST.
    allowed_methods=["POST"],
)

urllib3.request(
    "POST",
    os.environ["HOOKPROOF_URL"],
    body=os.environ["HOOKPROOF_PAYLOAD"],
    headers={"content-type": "application/json", "x-event-id": os.environ["HOOKPROOF_EVENT_ID"]},
    retries=RETRIES,
    redirect=False,
    timeout=1.0,
)
