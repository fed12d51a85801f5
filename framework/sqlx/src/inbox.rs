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
    let mut sorted = keys.clone();
    // Batches that overlap then wait for each other, and do not deadlock.
    sorted.sort_unstable();
    let mut known = HashSet::new();
    for keys in sorted.chunks(ROWS_A_WRITE) {
        known.extend(insert(store, connection, format!("{group}/{handler}"), keys).await?);
    }
    Ok(keys.iter().map(|key| known.contains(key)).collect())
}

/// Gives the keys that were there already.
async fn insert<DB: Backend>(
    store: &Store<DB>,
    connection: &mut DB::Connection,
    handler: String,
    keys: &[Vec<u8>],
) -> sqlx::Result<Vec<Vec<u8>>> {
    if DB::DIALECT == Dialect::MySql {
        return insert_ignoring(store, connection, handler, keys).await;
    }
    let (inbox, now, retention) = (store.names.inbox(), DB::DIALECT.now(), millis(store.retention));
    let insert = format!("INSERT INTO {inbox} (handler, expires_ms, message_key)");
    let skip_known = "ON CONFLICT (message_key) DO NOTHING";
    if DB::DIALECT == Dialect::Postgres && keys.len() > 1 {
        // It gives only the repeats, since reading a row for each message is slow.
        let statement = Statement::new(format!(
            "WITH new AS ({insert} SELECT ?, {now} + ?, unnest(?) {skip_known} RETURNING message_key) \
             SELECT known FROM unnest($3) known WHERE (SELECT count(*) FROM new) < cardinality($3) \
             AND known NOT IN (SELECT message_key FROM new)"
        ));
        let statement =
            statement.bind(handler).bind(retention).bind(Value::ByteArrays(keys.to_vec()));
        let known = DB::run(connection, statement.kept(true)).await?.rows;
        return known.iter().map(|row| DB::bytes(row, 0)).collect();
    }
    let rows = repeated(&format!("(?, {now} + ?, ?)"), keys.len());
    let returning = if keys.len() > 1 { "RETURNING message_key" } else { "" };
    let statement = Statement::new(format!("{insert} VALUES {rows} {skip_known} {returning}"));
    let statement = keys.iter().fold(statement.kept(keys.len() == 1), |it, key| {
        it.bind(handler.clone()).bind(retention).bind(key.clone())
    });
    let written = DB::run(connection, statement).await?;
    if written.affected == keys.len() as u64 {
        return Ok(Vec::new());
    }
    let new: HashSet<_> =
        written.rows.iter().map(|it| DB::bytes(it, 0)).collect::<Result<_, _>>()?;
    Ok(keys.iter().filter(|key| !new.contains(*key)).cloned().collect())
}

/// MySQL does not say which rows it has ignored, or why, so a repeat counts only if its row is found.
async fn insert_ignoring<DB: Backend>(
    store: &Store<DB>,
    connection: &mut DB::Connection,
    handler: String,
    keys: &[Vec<u8>],
) -> sqlx::Result<Vec<Vec<u8>>> {
    let (inbox, retention, token) = (store.names.inbox(), millis(store.retention), random_token());
    let rows = repeated(&format!("(?, {} + ?, ?, ?)", DB::DIALECT.now()), keys.len());
    let sql = format!(
        "INSERT IGNORE INTO {inbox} (handler, expires_ms, written_by, message_key) VALUES {rows}"
    );
    let statement = keys.iter().fold(Statement::new(sql).kept(keys.len() == 1), |it, key| {
        it.bind(handler.clone()).bind(retention).bind(token).bind(key.clone())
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
    let known = DB::run(connection, statement.bind(token).bind_all(keys.to_vec())).await?.rows;
    if written + known.len() as u64 != keys.len() as u64 {
        let text = format!("the database has ignored a new row of {inbox}; check its partitions");
        return Err(sqlx::Error::InvalidArgument(text));
    }
    known.iter().map(|row| DB::bytes(row, 0)).collect()
}
