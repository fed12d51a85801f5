-- The tables of rocketmq-actors-sqlx for PostgreSQL. Times are milliseconds since 1970.

CREATE TABLE IF NOT EXISTS "rmqa_inbox" (
    message_key bytea PRIMARY KEY,
    handler text NOT NULL,
    expires_ms bigint NOT NULL
);

-- Notes a batch's keys, and gives those that were there already. Most batches have none of those,
-- and a plain INSERT takes half as long as one with ON CONFLICT.
CREATE OR REPLACE FUNCTION "rmqa_inbox_note"(text, bigint, bytea[]) RETURNS SETOF bytea AS $$
BEGIN
    INSERT INTO "rmqa_inbox" (handler, expires_ms, message_key) SELECT $1, $2, unnest($3);
EXCEPTION WHEN unique_violation THEN
    RETURN QUERY WITH noted AS (
        INSERT INTO "rmqa_inbox" (handler, expires_ms, message_key) SELECT $1, $2, unnest($3)
        ON CONFLICT (message_key) DO NOTHING RETURNING message_key
    ) SELECT unnest($3) EXCEPT SELECT message_key FROM noted;
END
$$ LANGUAGE plpgsql;

CREATE TABLE IF NOT EXISTS "rmqa_outbox" (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    message_id text NOT NULL,
    topic text NOT NULL,
    headers text NOT NULL,
    body bytea NOT NULL,
    size bigint NOT NULL,
    lane bigint NOT NULL,
    created_ms bigint NOT NULL,
    claimed_by bigint,
    claimed_until_ms bigint NOT NULL DEFAULT 0,
    is_held smallint NOT NULL DEFAULT 0,
    is_set_aside smallint NOT NULL DEFAULT 0,
    failures bigint NOT NULL DEFAULT 0,
    retry_ms bigint,
    last_error text
);
CREATE INDEX IF NOT EXISTS "rmqa_outbox_ready" ON "rmqa_outbox" (id) WHERE is_held = 0;
CREATE INDEX IF NOT EXISTS "rmqa_outbox_held" ON "rmqa_outbox" (lane, id) WHERE is_held = 1;
CREATE INDEX IF NOT EXISTS "rmqa_outbox_retry" ON "rmqa_outbox" (retry_ms) WHERE retry_ms IS NOT NULL;

CREATE TABLE IF NOT EXISTS "rmqa_schema" (version bigint PRIMARY KEY);
INSERT INTO "rmqa_schema" VALUES (1) ON CONFLICT DO NOTHING;
