# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a sender that is down for over a minute
    interval: 1m
    input_series:
      - { series: 'up{job="hookproof-sender", instance="a"}', values: 1 0 1 0 0 }
      - { series: 'up{job="other", instance="b"}', values: 0x4 }
    alert_rule_test:
      - { alertname: HookproofSenderDown, eval_time: 1m }
      - alertname: HookproofSenderDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, job: hookproof-sender, instance: a }
            exp_annotations: &down
              summary: A sender cannot be scraped. If it has exited, its last log line has the cause.

  - name: no sender among the targets
    interval: 1m
    alert_rule_test:
      - alertname: HookproofSenderDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, job: hookproof-sender }
            exp_annotations: *down

  - name: a short stall, a long stall and recovery
    interval: 1m
    input_series:
      - { series: 'hookproof_sender_store_stall_seconds{instance="a"}', values: 3 45 0 }
    alert_rule_test:
      - { alertname: HookproofStoreStalled, eval_time: 0m }
      - alertname: HookproofStoreStalled
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: The disk or database of a is stalled or unavailable. }
      - { alertname: HookproofStoreStalled, eval_time: 2m }

  - name: two senders of one overdue queue raise one alert
    interval: 1m
    input_series:
      - { series: 'hookproof_sender_queue_oldest_due_age_seconds{job="j", instance="a"}', values: 0+60x12 }
      - { series: 'hookproof_sender_queue_oldest_due_age_seconds{job="j", instance="b"}', values: 0+60x12 }
    alert_rule_test:
      - { alertname: HookproofDeliveriesOverdue, eval_time: 10m }
      - alertname: HookproofDeliveriesOverdue
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, job: j }
            exp_annotations: { summary: A delivery is overdue by 11m 0s. }

  - name: the first dead letter
    interval: 1m
    input_series:
      - series: hookproof_sender_outcomes_total{job="j", state="dead_lettered", reason="exhausted"}
        values: 0 0 1x20
      - series: hookproof_sender_outcomes_total{job="j", state="delivered", reason="none"}
        values: 0+100x22
    alert_rule_test:
      - { alertname: HookproofNewDeadLetters, eval_time: 1m }
      - alertname: HookproofNewDeadLetters
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, reason: exhausted }
            exp_annotations: { summary: Deliveries became dead letters with the reason exhausted. }
      - { alertname: HookproofNewDeadLetters, eval_time: 20m }

  - name: dead letters that stay for an hour
    interval: 1m
    input_series:
      - { series: 'hookproof_sender_dead_letter_depth{job="j", instance="a"}', values: 1500x60 }
      - { series: 'hookproof_sender_dead_letter_depth{job="small", instance="b"}', values: 1000x60 }
    alert_rule_test:
      - { alertname: HookproofDeadLettersAccumulating, eval_time: 59m }
      - alertname: HookproofDeadLettersAccumulating
        eval_time: 60m
        exp_alerts:
          - exp_labels: { severity: warning, job: j }
            exp_annotations: { summary: The store has 1500 dead letters. Replay or purge them. }

  - name: a disk that fills in 100 minutes, and one that lasts for days
    interval: 1m
    input_series:
      - { series: 'hookproof_sender_disk_available_bytes{instance="a"}', values: 1000000000-10000000x100 }
      - { series: 'hookproof_sender_disk_available_bytes{instance="b"}', values: 1000000000-100000x100 }
    alert_rule_test:
      - { alertname: HookproofDiskFilling, eval_time: 20m }
      - alertname: HookproofDiskFilling
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: The disk of a will reach --disk-reserve within 6 hours. }
      - { alertname: HookproofDiskFull, eval_time: 99m }
      - alertname: HookproofDiskFull
        eval_time: 100m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: The disk of a is at --disk-reserve, so new deliveries are refused.

  - name: a rotation that finishes in an hour, and one that does not
    interval: 1m
    input_series:
      - { series: 'hookproof_sender_key_rotation_pending{job="quick"}', values: 1x60 0x300 }
      - { series: 'hookproof_sender_key_rotation_pending{job="stuck"}', values: 1x360 }
    alert_rule_test:
      - { alertname: HookproofKeyRotationUnfinished, eval_time: 5h }
      - alertname: HookproofKeyRotationUnfinished
        eval_time: 6h
        exp_alerts:
          - exp_labels: { severity: warning, job: stuck }
            exp_annotations:
              summary: Some data still lacks the key of --secret-key-file. A sender's log has the cause.
