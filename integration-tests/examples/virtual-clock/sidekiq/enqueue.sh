#!/bin/sh
# Pushes a job in Sidekiq's documented format, which is faster than starting Ruby for each event.
job=$(jq --null-input --compact-output '{
  class: "WebhookJob", queue: "default", retry: true, jid: env.HOOKPROOF_EVENT_ID, created_at: now,
  args: [env.HOOKPROOF_URL, env.HOOKPROOF_EVENT_ID, env.HOOKPROOF_PAYLOAD]
}')
redis-cli -s redis.sock lpush queue:default "$job"
