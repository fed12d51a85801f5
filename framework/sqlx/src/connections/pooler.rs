//! Refuses a pooler that lets clients share prepared statements, as PgBouncer did before 1.21.
//!
//! sqlx gives the statements of every connection the same names. Behind such a pooler, another
//! statement could run in place of the inbox's, and a repeat would be handled.

use sqlx::{ConnectOptions, Connection, Pool};
use tokio::time::timeout;

use super::CONNECT_PATIENCE;
use crate::SetupError;
use crate::backend::{Backend, Cause, Statement};
use crate::store::random_token;

/// A busy pooler can hand out its sessions so that the check misses it.
pub async fn check<DB: Backend>(pool: &Pool<DB>) -> Result<(), SetupError> {
    let is_mixing = match timeout(CONNECT_PATIENCE, mixes_statements(pool)).await {
        Ok(Ok(is_mixing)) => is_mixing,
        Ok(Err(error)) => Cause::of::<DB>(&error) == Some(Cause::StatementExists),
        Err(_) => false,
    };
    // Other failures show nothing: a server may just have no connection to spare beyond the pool.
    if !is_mixing {
        return Ok(());
    }
    Err(SetupError::Invalid(
        "a pooler mixes up the prepared statements of its clients, so messages could be handled \
         twice; add `statement-cache-capacity=0` to the database's URL, or set \
         `max_prepared_statements` in PgBouncer 1.21 or later"
            .to_owned(),
    ))
}

/// A statement that one connection has prepared must stay with it, and be hidden from another.
async fn mixes_statements<DB: Backend>(pool: &Pool<DB>) -> sqlx::Result<bool> {
    let (options, marker) = (pool.connect_options(), format!("SELECT {}", random_token()));
    let (mut owner, mut other) = (options.connect().await?, options.connect().await?);
    let mut transaction = owner.begin().await?;
    DB::run(&mut transaction, Statement::new(marker.clone()).kept(true)).await?;
    let is_named = has::<DB>(&mut transaction, &marker).await?;
    transaction.commit().await?;
    let is_mixing = is_named
        && (has::<DB>(&mut other, &marker).await? || !has::<DB>(&mut owner, &marker).await?);
    // The result stands even if they do not close in good order.
    _ = tokio::join!(owner.close(), other.close());
    Ok(is_mixing)
}

/// A pooler that keeps statements apart gives them names of its own, which do not count.
async fn has<DB: Backend>(connection: &mut DB::Connection, marker: &str) -> sqlx::Result<bool> {
    let sql = format!(
        "SELECT 1 FROM pg_prepared_statements WHERE name LIKE 'sqlx%' AND statement = '{marker}'"
    );
    Ok(!DB::run_script(connection, sql).await?.is_empty())
}
