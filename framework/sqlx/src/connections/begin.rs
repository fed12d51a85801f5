//! The SQL that begins a transaction.

use crate::backend::Dialect;

/// For the user's code.
pub fn plain(dialect: Dialect) -> &'static str {
    match dialect {
        // Some errors end the transaction, which the savepoint shows at the commit. On MySQL a
        // deadlock does, and the statements after it must not commit by themselves.
        Dialect::MySql => "BEGIN; SAVEPOINT rmqa_begun; SET autocommit = 0",
        Dialect::Postgres => "BEGIN",
        Dialect::Sqlite => "BEGIN IMMEDIATE; SAVEPOINT rmqa_begun",
    }
}

/// For the user's code on PostgreSQL, which would otherwise go on with the statement of a closed
/// connection, and keep its locks.
pub const WATCHED: &str = "BEGIN; SET LOCAL client_connection_check_interval = '1s'";

/// It fails where the server cannot do what [`WATCHED`] asks, as on Windows.
pub const CAN_WATCH: &str = "SELECT set_config('client_connection_check_interval', '1s', true)";

/// For one of this crate's own statements on PostgreSQL. Under a stricter default, processes that
/// race for a row would fail. The limits end the transaction of a process that has frozen or left.
pub const OWN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = '25s'; \
                       SET LOCAL idle_in_transaction_session_timeout = '2s'";
