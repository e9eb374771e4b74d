"""A Celery application that sends webhooks. Run as a script, it enqueues one."""

import os

from celery import Celery

app = Celery("webhook_tasks", broker=f"redis+socket://{os.getcwd()}/redis.sock")


def send_webhook(url: str, event_id: str, payload: str) -> None:
    import urllib3

    headers = {"x-event-id": event_id}
    response = urllib3.request(
        "POST", url, body=payload.encode(), headers=headers, retries=False, timeout=15
    )
    if not 200 <= response.status < 300:
        raise RuntimeError(f"response status {response.status}")


send_task = app.task(send_webhook, name="send_webhook", autoretry_for=[Exception])

if __name__ == "__main__":
    send_task.delay(*(os.environ[f"HOOKPROOF_{name}"] for name in ["URL", "EVENT_ID", "PAYLOAD"]))
