# Alert rules for hookproof-sender. They expect its scrape job to be named hookproof-sender.
#
# Senders that share a database report the same queue, so the queue's rules aggregate by job.
# With several stores, give the senders of each a target label, and add it to every `by`.
groups:
  - name: hookproof-sender
    rules:
      - alert: HookproofSenderDown
        expr: up{job="hookproof-sender"} == 0 or absent(up{job="hookproof-sender"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A sender cannot be scraped. If it has exited, its last log line has the cause.

      - alert: HookproofStoreStalled
        expr: hookproof_sender_store_stall_seconds > 10
        labels: { severity: critical }
        annotations:
          summary: The disk or database of {{ $labels.instance }} is stalled or unavailable.

      - alert: HookproofDeliveriesOverdue
        expr: max by (job) (hookproof_sender_queue_oldest_due_age_seconds) > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A delivery is overdue by {{ $value | humanizeDuration }}.

      - alert: HookproofNewDeadLetters
        expr: sum by (job, reason) (increase(hookproof_sender_outcomes_total{state="dead_lettered"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Deliveries became dead letters with the reason {{ $labels.reason }}.

      - alert: HookproofDeadLettersAccumulating
        expr: max by (job) (hookproof_sender_dead_letter_depth) > 1000
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: The store has {{ $value }} dead letters. Replay or purge them.

      - alert: HookproofDiskFilling
        expr: predict_linear(hookproof_sender_disk_available_bytes[1h], 6 * 3600) < 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The disk of {{ $labels.instance }} will reach --disk-reserve within 6 hours.

      - alert: HookproofDiskFull
        expr: hookproof_sender_disk_available_bytes < 1024 * 1024
        labels: { severity: critical }
        annotations:
          summary: The disk of {{ $labels.instance }} is at --disk-reserve, so new deliveries are refused.

      - alert: HookproofKeyRotationUnfinished
        expr: max by (job) (hookproof_sender_key_rotation_pending) == 1
        for: 6h
        labels: { severity: warning }
        annotations:
          summary: Some data still lacks the key of --secret-key-file. A sender's log has the cause.
