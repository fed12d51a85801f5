//! Removes the inbox's rows whose retention is over, in small steps.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::keys_of;
use crate::backend::{Backend, Dialect, Statement, repeated};
use crate::store::{Store, random_token};

const ROWS_A_STEP: usize = 1000;
/// They hold about as many rows.
const PAGES_A_STEP: u64 = 10;
/// So a row outlasts its retention by a tenth at most, while an app runs.
const PASSES_A_RETENTION: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Never returns.
pub async fn keep_removing_old_rows<DB: Backend>(store: &Store<DB>) {
    let table = store.names.plain("inbox");
    let removed = metrics::counter!("rocketmq_inbox_rows_removed_total", "table" => table.clone());
    // Processes that live only briefly must not all visit the same pages.
    let mut page = random_token().cast_unsigned();
    loop {
        let started = Instant::now();
        let step = match DB::DIALECT {
            Dialect::Postgres => by_page(store, &mut page).await,
            Dialect::MySql | Dialect::Sqlite => by_index(store).await,
        };
        let (deleted, pause) = step.unwrap_or_else(|error| {
            tracing::warn!(table, reason = error.to_string(), "cannot remove the inbox's old rows");
            (0, LONGEST_PAUSE)
        });
        removed.increment(deleted);
        // The handlers get the database for at least half of the time.
        sleep(pause.min(LONGEST_PAUSE).max(started.elapsed())).await;
    }
}

/// Walks round the table, since an index by time would double the cost of each new row.
///
/// Gives how many rows it has deleted, and the pause before the next step.
async fn by_page<DB: Backend>(store: &Store<DB>, page: &mut u64) -> sqlx::Result<(u64, Duration)> {
    let (inbox, now) = (store.names.inbox(), DB::DIALECT.now());
    let size = "SELECT pg_relation_size(?::regclass) / current_setting('block_size')::bigint";
    let size = store.connections.run(Statement::new(size.to_owned()).bind(inbox.clone())).await?;
    let pages = DB::number(size.rows.first().ok_or(sqlx::Error::RowNotFound)?, 0)?.cast_unsigned();
    let steps = pages.div_ceil(PAGES_A_STEP).max(1);
    let first = *page / PAGES_A_STEP % steps * PAGES_A_STEP;
    *page = first + PAGES_A_STEP;
    let delete = Statement::new(format!(
        "DELETE FROM {inbox} WHERE ctid >= ?::tid AND ctid < ?::tid AND expires_ms < {now}"
    ));
    let delete = delete.bind_all([first, *page].map(|page| format!("({page},0)")));
    let deleted = store.connections.run(delete).await?.affected;
    let pause = (store.retention / PASSES_A_RETENTION).div_f64(steps as f64);
    // Old rows lie together, so more are likely to follow.
    Ok((deleted, if deleted > 0 { Duration::ZERO } else { pause }))
}

/// It deletes by key, since a range would make MySQL lock the place of new rows.
async fn by_index<DB: Backend>(store: &Store<DB>) -> sqlx::Result<(u64, Duration)> {
    let (inbox, now) = (store.names.inbox(), DB::DIALECT.now());
    let old = Statement::new(format!(
        "SELECT message_key FROM {inbox} WHERE expires_ms < {now} \
         ORDER BY expires_ms LIMIT {ROWS_A_STEP}"
    ));
    let old = store.connections.run(old).await?.rows;
    let keys = keys_of::<DB>(&old)?;
    let is_behind = keys.len() == ROWS_A_STEP;
    let pause = if is_behind { Duration::ZERO } else { store.retention / PASSES_A_RETENTION };
    if keys.is_empty() {
        return Ok((0, pause));
    }
    let (delete, list) = (DB::DIALECT.delete_by_key(&inbox), repeated("?", keys.len()));
    // Another process may have removed one meanwhile, and a handler noted it anew.
    let sql = format!("{delete} WHERE message_key IN ({list}) AND expires_ms + 0 < {now}");
    Ok((store.connections.run(Statement::new(sql).bind_all(keys)).await?.affected, pause))
}
