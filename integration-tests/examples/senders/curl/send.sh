#!/bin/sh
# Sends one webhook with curl's built-in retries. The process runs until they end.
# With `--output /dev/null`, curl would not retry after a response that has a body: it fails to
# truncate that file.
exec curl --silent --show-error --retry 2 --max-time 2 \
  --header "content-type: application/json" --header "x-event-id: $HOOKPROOF_EVENT_ID" \
  --data-raw "$HOOKPROOF_PAYLOAD" "$@" "$HOOKPROOF_URL" >/dev/null
