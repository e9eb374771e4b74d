"""The trigger: enqueues one webhook, and exits."""

import os

from tasks import send_webhook

send_webhook(
    os.environ["HOOKPROOF_URL"], os.environ["HOOKPROOF_EVENT_ID"], os.environ["HOOKPROOF_PAYLOAD"]
)
