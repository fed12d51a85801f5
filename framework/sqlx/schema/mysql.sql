-- The tables of rocketmq-actors-sqlx for MySQL and MariaDB. Times are milliseconds since 1970.

CREATE TABLE IF NOT EXISTS `rmqa_inbox` (
    message_key varbinary(64) PRIMARY KEY,
    handler text NOT NULL,
    expires_ms bigint NOT NULL,
    written_by bigint NOT NULL DEFAULT 0,
    INDEX `rmqa_inbox_expiry` (expires_ms)
) ENGINE = InnoDB CHARACTER SET utf8mb4;

CREATE TABLE IF NOT EXISTS `rmqa_outbox` (
    id bigint AUTO_INCREMENT PRIMARY KEY,
    message_id varchar(64) NOT NULL,
    topic varchar(255) NOT NULL,
    headers mediumtext NOT NULL,
    body longblob NOT NULL,
    size bigint NOT NULL,
    lane bigint NOT NULL,
    created_ms bigint NOT NULL,
    claimed_by bigint,
    claimed_until_ms bigint NOT NULL DEFAULT 0,
    is_held smallint NOT NULL DEFAULT 0,
    is_set_aside smallint NOT NULL DEFAULT 0,
    failures bigint NOT NULL DEFAULT 0,
    retry_ms bigint,
    last_error text,
    INDEX `rmqa_outbox_ready` (is_held, id),
    INDEX `rmqa_outbox_held` (is_held, lane, id),
    INDEX `rmqa_outbox_retry` (retry_ms)
) ENGINE = InnoDB CHARACTER SET utf8mb4;

CREATE TABLE IF NOT EXISTS `rmqa_schema` (version bigint PRIMARY KEY) ENGINE = InnoDB;
INSERT IGNORE INTO `rmqa_schema` VALUES (1);
