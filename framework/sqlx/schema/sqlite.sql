-- The tables of rocketmq-actors-sqlx for SQLite. Times are milliseconds since 1970.

CREATE TABLE IF NOT EXISTS "rmqa_inbox" (
    message_key blob PRIMARY KEY,
    handler text NOT NULL,
    expires_ms integer NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS "rmqa_inbox_expiry" ON "rmqa_inbox" (expires_ms);

CREATE TABLE IF NOT EXISTS "rmqa_outbox" (
    id integer PRIMARY KEY AUTOINCREMENT,
    message_id text NOT NULL,
    topic text NOT NULL,
    headers text NOT NULL,
    body blob NOT NULL,
    size integer NOT NULL,
    lane integer NOT NULL,
    created_ms integer NOT NULL,
    claimed_by integer,
    claimed_until_ms integer NOT NULL DEFAULT 0,
    is_held integer NOT NULL DEFAULT 0,
    is_set_aside integer NOT NULL DEFAULT 0,
    failures integer NOT NULL DEFAULT 0,
    retry_ms integer,
    last_error text
);
CREATE INDEX IF NOT EXISTS "rmqa_outbox_ready" ON "rmqa_outbox" (id) WHERE is_held = 0;
CREATE INDEX IF NOT EXISTS "rmqa_outbox_held" ON "rmqa_outbox" (lane, id) WHERE is_held = 1;
CREATE INDEX IF NOT EXISTS "rmqa_outbox_retry" ON "rmqa_outbox" (retry_ms) WHERE retry_ms IS NOT NULL;

CREATE TABLE IF NOT EXISTS "rmqa_schema" (version integer PRIMARY KEY);
INSERT INTO "rmqa_schema" VALUES (1) ON CONFLICT DO NOTHING;
