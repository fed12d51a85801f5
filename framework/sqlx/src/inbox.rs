//! Notes handled messages, and forgets them after their retention.

mod key;
mod removal;

use std::collections::HashSet;

use rocketmq_actors::exactly_once::Identity;

pub use self::removal::keep_removing_old_rows;
use crate::backend::{Backend, Dialect, Statement, Value, repeated};
use crate::store::{Store, millis, random_token};

/// SQLite binds at most 32,766 values to a statement.
const ROWS_A_WRITE: usize = 8000;

/// Writes a row for each message that has none, and gives for each whether it had one.
pub async fn note<DB: Backend>(
    store: &Store<DB>,
    connection: &mut DB::Connection,
    (group, handler): (&str, &str),
    messages: &[Identity<'_>],
) -> sqlx::Result<Vec<bool>> {
    let keys = Vec::from_iter(messages.iter().map(|it| key::of(group, handler, it)));
    let mut sorted = Vec::from_iter(keys.iter().map(Vec::as_slice));
    // Batches that overlap then wait for each other, and do not deadlock.
    sorted.sort_unstable();
    let mut known = HashSet::new();
    for keys in sorted.chunks(ROWS_A_WRITE) {
        let handler = format!("{group}/{handler}");
        known.extend(match DB::DIALECT {
            Dialect::MySql => insert_ignoring(store, connection, handler, keys).await?,
            Dialect::Postgres if keys.len() > 1 => {
                let known = DB::run(connection, function_call(store, handler, keys)).await?.rows;
                keys_of::<DB>(&known)?
            }
            Dialect::Postgres | Dialect::Sqlite => insert(store, connection, handler, keys).await?,
        });
    }
    Ok(keys.iter().map(|key| known.contains(key)).collect())
}

/// Selects the keys that were there already, with the function in PostgreSQL's schema.
pub fn function_call<DB: Backend>(store: &Store<DB>, handler: String, keys: &[&[u8]]) -> Statement {
    let (function, now) = (store.names.inbox_function(), DB::DIALECT.now());
    let keys = Value::ByteArrays(keys.iter().map(|key| key.to_vec()).collect());
    let statement = Statement::new(format!("SELECT {function}(?, {now} + ?, ?)")).kept(true);
    statement.bind(handler).bind(millis(store.retention)).bind(keys)
}

/// Gives the keys that were there already.
async fn insert<DB: Backend>(
    store: &Store<DB>,
    connection: &mut DB::Connection,
    handler: String,
    keys: &[&[u8]],
) -> sqlx::Result<Vec<Vec<u8>>> {
    let (inbox, now, retention) = (store.names.inbox(), DB::DIALECT.now(), millis(store.retention));
    let rows = repeated(&format!("(?, {now} + ?, ?)"), keys.len());
    let returning = if keys.len() > 1 { "RETURNING message_key" } else { "" };
    let statement = Statement::new(format!(
        "INSERT INTO {inbox} (handler, expires_ms, message_key) VALUES {rows} \
         ON CONFLICT (message_key) DO NOTHING {returning}"
    ));
    let statement = keys.iter().fold(statement.kept(keys.len() == 1), |it, key| {
        it.bind(handler.clone()).bind(retention).bind(key.to_vec())
    });
    let written = DB::run(connection, statement).await?;
    if written.affected == keys.len() as u64 {
        return Ok(Vec::new());
    }
    let new = HashSet::<_>::from_iter(keys_of::<DB>(&written.rows)?);
    Ok(keys.iter().filter(|key| !new.contains(**key)).map(|key| key.to_vec()).collect())
}

/// MySQL does not say which rows it has ignored, or why, so a repeat counts only if its row is found.
async fn insert_ignoring<DB: Backend>(
    store: &Store<DB>,
    connection: &mut DB::Connection,
    handler: String,
    keys: &[&[u8]],
) -> sqlx::Result<Vec<Vec<u8>>> {
    let (inbox, retention, token) = (store.names.inbox(), millis(store.retention), random_token());
    let rows = repeated(&format!("(?, {} + ?, ?, ?)", DB::DIALECT.now()), keys.len());
    let sql = format!(
        "INSERT IGNORE INTO {inbox} (handler, expires_ms, written_by, message_key) VALUES {rows}"
    );
    let statement = keys.iter().fold(Statement::new(sql).kept(keys.len() == 1), |it, key| {
        it.bind(handler.clone()).bind(retention).bind(token).bind(key.to_vec())
    });
    let written = DB::run(connection, statement).await?.affected;
    if written == keys.len() as u64 {
        return Ok(Vec::new());
    }
    let (index, list) = (DB::DIALECT.use_index("PRIMARY"), repeated("?", keys.len()));
    let statement = Statement::new(format!(
        "SELECT message_key FROM {inbox} {index} WHERE written_by <> ? AND message_key IN ({list}) \
         LOCK IN SHARE MODE"
    ));
    let statement = statement.bind(token).bind_all(keys.iter().map(|key| key.to_vec()));
    let known = DB::run(connection, statement).await?.rows;
    if written + known.len() as u64 != keys.len() as u64 {
        let text = format!("the database has ignored a new row of {inbox}; check its partitions");
        return Err(sqlx::Error::InvalidArgument(text));
    }
    keys_of::<DB>(&known)
}

fn keys_of<DB: Backend>(rows: &[DB::Row]) -> sqlx::Result<Vec<Vec<u8>>> {
    rows.iter().map(|row| DB::bytes(row, 0)).collect()
}
