# Prometheus rules for consumers built on rocketmq-actors. Fit the thresholds to your traffic.
groups:
  - name: rocketmq-actors
    rules:
      - alert: RocketMQConsumerHangs
        expr: rocketmq_consumer_live == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} hangs. /livez says where; a restart mends it."
      - alert: RocketMQConsumerSilent
        expr: >
          time() - rocketmq_consumer_health_timestamp_seconds > 120
          or (up == 0 and on (instance, job) max_over_time(rocketmq_consumer_live[1h]) >= 0)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has stopped reporting. Its actors' thread may hang."
      - alert: RocketMQQueueNotStarted
        expr: sum by (group) (rocketmq_consumer_waiting_queues) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "A queue has an owner that cannot start it. Run: rmqa status {{ $labels.group }}"
      - alert: RocketMQGroupWarns
        expr: sum by (group) (rocketmq_consumer_warnings) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A topic or a broker is missing, or members disagree. Run: rmqa status {{ $labels.group }}"
      - alert: RocketMQConsumerNotReady
        expr: rocketmq_consumer_ready == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has not joined, or reaches no broker. See /readyz."
      - alert: RocketMQBreakerOpen
        expr: max by (group, handler) (rocketmq_consumer_breaker_state) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Nearly all calls of {{ $labels.handler }} fail, so its messages wait. Run: rmqa status {{ $labels.group }}"
      - alert: RocketMQBreakerGivesUp
        expr: max by (group, handler) (rocketmq_consumer_breaker_state) > 1
        labels: { severity: critical }
        annotations:
          summary: "Messages of {{ $labels.handler }} spend attempts again. To keep them, run: rmqa pause {{ $labels.group }}"
      - alert: RocketMQQueueStalled
        expr: max by (group, topic) (rocketmq_consumer_stalled_seconds) > 300
        labels: { severity: critical }
        annotations:
          summary: "A queue of {{ $labels.topic }} stands still. Run: rmqa status {{ $labels.group }}"
      - alert: RocketMQGroupBehind
        expr: max by (group, topic) (rocketmq_consumer_lag_seconds) > 600
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.topic }} is over 10 minutes behind. Run: rmqa lag {{ $labels.group }}"
      - alert: RocketMQGroupHasNoQueues
        expr: sum by (group) (rocketmq_consumer_queues) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "No member of {{ $labels.group }} runs a queue."
      - alert: RocketMQDeadLetters
        expr: sum by (group) (increase(rocketmq_consumer_messages_total{outcome="dead_letter"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Messages were given up. Run: rmqa dlq list {{ $labels.group }}"
      - alert: RocketMQMessagesExpired
        expr: sum by (group) (increase(rocketmq_consumer_expired_messages_total[10m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "A broker deleted messages before {{ $labels.group }} had consumed them. The log has their offsets."
      - alert: RocketMQBrokerLostMessages
        expr: sum by (group) (increase(rocketmq_consumer_rewinds_total[10m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "A broker has lost messages that {{ $labels.group }} reads, or a topic was made anew. The log names the queues."
      - alert: RocketMQMessagesWaitForAMember
        expr: sum by (group) (increase(rocketmq_consumer_messages_for_other_members_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Members subscribe differently, and messages wait. Finish the deploy, or run: rmqa status {{ $labels.group }}"
      - alert: RocketMQMessagesShed
        expr: sum by (group, handler) (increase(rocketmq_consumer_messages_total{outcome="shed"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.handler }} skips messages to keep up."
      - alert: RocketMQHandlerFailing
        expr: >
          sum by (group, handler) (rate(rocketmq_consumer_handler_failures_total[5m]))
          / sum by (group, handler) (rate(rocketmq_consumer_messages_total[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over a tenth of the deliveries to {{ $labels.handler }} fail."
      - alert: RocketMQRequestsFailing
        expr: sum by (group, request) (rate(rocketmq_consumer_request_failures_total[2m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Requests keep failing. Run: rmqa status {{ $labels.group }}"
      - alert: RocketMQActorRestarted
        expr: increase(rocketmq_consumer_actor_restarts_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "An actor of {{ $labels.group }} failed, so messages may have repeated. See the log."
      - alert: RocketMQReloadRefused
        expr: increase(rocketmq_consumer_reloads_total{result="refused"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its new settings, and would not restart with them."
      - alert: RocketMQOutboxOld
        expr: max by (job, table) (rocketmq_outbox_age_seconds) > 120
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Messages wait in {{ $labels.table }} for over 2 minutes. The app's status says why."
      - alert: RocketMQOutboxDeep
        expr: max by (job, table) (rocketmq_outbox_depth_messages) > 10000
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Messages pile up in {{ $labels.table }}."
      - alert: RocketMQOutboxSetAside
        expr: max by (job, table) (rocketmq_outbox_set_aside_messages) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A broker refuses a message of {{ $labels.table }}, and its key waits. See the column last_error."
      - alert: RocketMQOutboxDatabaseDown
        expr: rocketmq_outbox_database_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use {{ $labels.table }}, so its depth and age are not current."
