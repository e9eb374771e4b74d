#!/bin/sh
# Sends one webhook with Wget's built-in retries. The process runs until they end.
exec wget --no-verbose --output-document /dev/null --tries 4 --waitretry 3 --timeout 1 \
  --retry-on-http-error 429,500,502,503 --max-redirect 0 \
  --header "content-type: application/json" --header "x-event-id: $HOOKPROOF_EVENT_ID" \
  --post-data "$HOOKPROOF_PAYLOAD" "$HOOKPROOF_URL"
