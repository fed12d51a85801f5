tenants:
  - name: acme
    topic: example_acme_orders
    timeout_ms: 5000
  - name: globex
    topic: example_globex_orders
    timeout_ms: 200

rocketmq:
  groups:
    example_tenants:
      handlers: ["bill-*", "refund-*"]
  handlers:
    bill-globex:
      retry: { backoff: 1s }
