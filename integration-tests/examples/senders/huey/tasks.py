"""The queue and the task that the consumer and the trigger share."""

import os

import urllib3
from huey import SqliteHuey

huey = SqliteHuey(filename=os.environ.get("HUEY_DATABASE", "huey.db"), results=False)


@huey.task(retries=2, retry_delay=1, retry_backoff=3)  # type: ignore[untyped-decorator]
def send_webhook(url: str, event_id: str, payload: str) -> None:
    headers = {"content-type": "application/json", "x-event-id": event_id}
    response = urllib3.request("POST", url, body=payload, headers=headers, retries=False, timeout=1)
    if not 200 <= response.status < 300:
        raise urllib3.exceptions.HTTPError(f"response status {response.status}")
