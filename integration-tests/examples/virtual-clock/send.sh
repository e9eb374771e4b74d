#!/bin/sh
# Sends one webhook with curl, and sleeps through the production schedule.
for seconds in 0 ${SCHEDULE:-5 300 1800 7200 18000 36000 36000}; do
  sleep "$seconds"
  status=$(curl --silent --output /dev/null --write-out '%{http_code}' --max-time 15 \
    --header "x-event-id: $HOOKPROOF_EVENT_ID" --json "$HOOKPROOF_PAYLOAD" "$HOOKPROOF_URL")
  case $status in 2*) exit 0 ;; esac
done
exit 1
