//! A transaction whose commit is checked, and which leaves its connection as it found it.
//!
//! It is no `sqlx::Transaction`, because that cannot close its connection.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use sqlx::pool::PoolConnection;
use sqlx::{Connection, Error, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;
use tokio::runtime::Handle;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, timeout};

use super::InUse;
use crate::backend::{Backend, Cause, Dialect};

/// After this long, closing the connection ends the transaction instead. A cancelled statement may
/// wait for a lock, or for a server that has vanished.
const ROLLBACK_PATIENCE: Duration = Duration::from_secs(1);
/// Any number that a stale reply is unlikely to hold.
const ECHO: i64 = 0x726D_7161;

/// Dropping it rolls back.
pub struct Transaction<DB: Backend> {
    /// `None` only once it has ended.
    connection: Option<InUse<DB>>,
    /// When its connection was taken from the pool.
    pub(super) acquired: Instant,
    pub(super) is_of_handler: bool,
    writer: Option<OwnedMutexGuard<()>>,
}

impl<DB: Backend> Transaction<DB> {
    pub(super) async fn begin(
        connection: PoolConnection<DB>,
        sql: &'static str,
        writer: Option<OwnedMutexGuard<()>>,
    ) -> sqlx::Result<Self> {
        let connection = Some(InUse::new(connection));
        let mut this = Self { connection, acquired: Instant::now(), is_of_handler: false, writer };
        DB::TransactionManager::begin(&mut this, Some(sql.into_sql_str())).await?;
        Ok(this)
    }

    /// sqlx's own commit reports success for a transaction that has failed or ended before.
    pub async fn commit(mut self) -> sqlx::Result<()> {
        let check = match DB::DIALECT {
            Dialect::MySql => "RELEASE SAVEPOINT rmqa_begun; COMMIT; SET autocommit = 1",
            Dialect::Postgres => "SAVEPOINT rmqa_check",
            Dialect::Sqlite => "RELEASE SAVEPOINT rmqa_begun",
        };
        run_checked::<DB>(&mut self, check).await?;
        self.commit_unchecked().await
    }

    /// On PostgreSQL, checks, commits and begins the next transaction in one round trip.
    pub(super) async fn commit_and_begin(&mut self, begin: &str) -> sqlx::Result<()> {
        run_checked::<DB>(self, &format!("SAVEPOINT rmqa_check; COMMIT; {begin}")).await
    }

    pub(super) async fn commit_unchecked(mut self) -> sqlx::Result<()> {
        DB::TransactionManager::commit(&mut self).await?;
        self.connection.take().into_iter().for_each(InUse::release);
        Ok(())
    }
}

/// After a cancelled statement, sqlx can take a part of MySQL's reply for the next one. An echo
/// proves that the reply is this script's.
async fn run_checked<DB: Backend>(connection: &mut DB::Connection, sql: &str) -> sqlx::Result<()> {
    let echoes = DB::DIALECT == Dialect::MySql;
    let sql = if echoes { format!("{sql}; SELECT {ECHO}") } else { sql.to_owned() };
    match DB::run_script(connection, sql).await {
        Ok(rows)
            if echoes && rows.last().is_none_or(|row| DB::number(row, 0).ok() != Some(ECHO)) =>
        {
            Err(Error::Protocol("a cancelled statement has left its reply unread".to_owned()))
        }
        Err(error) if Cause::of::<DB>(&error) == Some(Cause::RolledBack) => {
            Err(Error::InvalidArgument(format!(
                "the transaction had already failed or ended; return the error of each statement, \
                 or run one that may fail inside `tx.begin()`: {error}"
            )))
        }
        result => result.map(drop),
    }
}

/// A connection that does not confirm the rollback is closed.
async fn roll_back<DB: Backend>(mut connection: InUse<DB>) {
    let inner = &mut *connection.inner;
    let is_clean = if DB::DIALECT == Dialect::Sqlite {
        // It refuses where it has rolled back by itself, and a database in memory must stay open.
        DB::TransactionManager::rollback(inner).await.is_ok() || !inner.is_in_transaction()
    } else {
        let rollback = async {
            if DB::DIALECT == Dialect::MySql {
                run_checked::<DB>(inner, "ROLLBACK; SET autocommit = 1").await?;
            }
            DB::TransactionManager::rollback(inner).await?;
            // After a cancelled `BEGIN`, sqlx has only queued the rollback.
            inner.ping().await
        };
        matches!(timeout(ROLLBACK_PATIENCE, rollback).await, Ok(Ok(())))
    };
    if is_clean {
        connection.release();
    }
}

impl<DB: Backend> Deref for Transaction<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        &self.connection.as_ref().expect("only its end takes it").inner
    }
}

impl<DB: Backend> DerefMut for Transaction<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        &mut self.connection.as_mut().expect("only its end takes it").inner
    }
}

impl<DB: Backend> Drop for Transaction<DB> {
    fn drop(&mut self) {
        if let (Some(connection), Ok(runtime)) = (self.connection.take(), Handle::try_current()) {
            let writer = self.writer.take();
            runtime.spawn(async move {
                roll_back(connection).await;
                drop(writer);
            });
        }
    }
}
