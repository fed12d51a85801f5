//! Transactions and single statements on the user's pool.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use sqlx::{ConnectOptions, Connection, Error, Pool};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, sleep, timeout};

use crate::backend::{Backend, Cause, Dialect, Rows, Statement};

/// After waiting this long for the pool, it is time to ask whether the database is there.
const DOUBT_AFTER: Duration = Duration::from_millis(500);
const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
const STATEMENT_PATIENCE: Duration = Duration::from_secs(30);
/// Before SQLite's write lock is asked for again, in case the pool sets no busy timeout.
const BUSY_PAUSE: Duration = Duration::from_millis(10);

pub struct Connections<DB: Backend> {
    pub pool: Pool<DB>,
    /// SQLite has one writer, and its own lock is not fair: busy handlers would starve the outbox.
    writer: Option<Arc<Mutex<()>>>,
    /// When a connection was last tried beside the pool, and why that failed.
    probed: Mutex<Option<(Instant, Option<String>)>>,
}

impl<DB: Backend> Connections<DB> {
    pub fn new(pool: Pool<DB>) -> Self {
        let writer = (DB::DIALECT == Dialect::Sqlite).then(Arc::default);
        Self { pool, writer, probed: Mutex::default() }
    }

    /// How many handlers may hold a transaction. One connection stays for the outbox, and for
    /// handlers that use the pool beside their transaction.
    pub fn spare(&self) -> usize {
        let spare = self.pool.options().get_max_connections().saturating_sub(1).max(1);
        if self.writer.is_some() { 1 } else { spare as usize }
    }

    /// Runs a statement by itself, so that a process that freezes holds no lock.
    pub async fn run(&self, statement: Statement) -> sqlx::Result<Rows<DB>> {
        let running = async {
            let _writer = self.writer().await;
            DB::run(&mut *self.unless_down(self.pool.acquire()).await?, statement).await
        };
        timeout(STATEMENT_PATIENCE, running).await.unwrap_or_else(|_| {
            let text = format!("a statement has not ended within {STATEMENT_PATIENCE:?}");
            Err(io::Error::new(io::ErrorKind::TimedOut, text).into())
        })
    }

    /// Like [`begin`](Self::begin), but it waits for as long as the database is only busy.
    pub async fn begin_patiently(&self) -> sqlx::Result<Transaction<DB>> {
        loop {
            match self.begin().await {
                Err(Error::PoolTimedOut) if self.probe().await.is_none() => {}
                Err(error) if Cause::of::<DB>(&error) == Some(Cause::Busy) => {
                    sleep(BUSY_PAUSE).await
                }
                result => return result,
            }
        }
    }

    pub async fn begin(&self) -> sqlx::Result<Transaction<DB>> {
        let (pool, _writer) = (self.pool.clone(), self.writer().await);
        let beginning = async move {
            let begun = pool.begin_with(match DB::DIALECT {
                // A deadlock ends the transaction there. The savepoint shows that at the commit,
                // and statements after the deadlock must not commit by themselves.
                Dialect::MySql => "BEGIN; SAVEPOINT rmqa_begun; SET autocommit = 0",
                Dialect::Postgres => "BEGIN",
                Dialect::Sqlite => "BEGIN IMMEDIATE",
            });
            Ok(Transaction { inner: Some(begun.await?), _writer })
        };
        if DB::DIALECT != Dialect::MySql {
            return self.unless_down(beginning).await;
        }
        // If this were cancelled midway, sqlx would give the pool a connection in a transaction.
        let beginning = tokio::spawn(beginning);
        self.unless_down(async { beginning.await.map_err(io::Error::other)? }).await
    }

    async fn writer(&self) -> Option<OwnedMutexGuard<()>> {
        Some(self.writer.clone()?.lock_owned().await)
    }

    /// A pool tries a refused connection again until its timeout, and then does not name the cause.
    /// A breaker would open minutes late.
    async fn unless_down<T>(&self, work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
        let is_down = async {
            loop {
                sleep(DOUBT_AFTER).await;
                if let Some(cause) = self.probe().await {
                    return cause;
                }
            }
        };
        tokio::select! {
            biased;
            result = work => result,
            cause = is_down => Err(io::Error::new(io::ErrorKind::NotConnected, cause).into()),
        }
    }

    /// Why the database takes no connection, if it takes none.
    async fn probe(&self) -> Option<String> {
        if DB::DIALECT == Dialect::Sqlite {
            return None;
        }
        let mut probed = self.probed.lock().await;
        if let Some((at, cause)) = &*probed
            && at.elapsed() < if cause.is_some() { DOUBT_AFTER } else { 10 * DOUBT_AFTER }
        {
            return cause.clone();
        }
        let options = self.pool.connect_options();
        let connecting = async { options.connect().await?.close().await };
        let cause = match timeout(CONNECT_PATIENCE, connecting).await {
            Ok(Err(Error::Io(error))) => Some(format!("{error}; check that it runs")),
            Err(_) => {
                Some(format!("no connection within {CONNECT_PATIENCE:?}; check that it runs"))
            }
            // A server that refuses one more connection still serves those of the pool.
            Ok(_) => None,
        };
        *probed = Some((Instant::now(), cause.clone()));
        cause
    }
}

/// Dropping it rolls back.
pub struct Transaction<DB: Backend> {
    /// `None` only once it has ended.
    inner: Option<sqlx::Transaction<'static, DB>>,
    _writer: Option<OwnedMutexGuard<()>>,
}

impl<DB: Backend> Transaction<DB> {
    pub async fn commit(mut self) -> sqlx::Result<()> {
        let committing = async {
            // After a failed statement, a plain COMMIT would roll back and report success.
            let check = match DB::DIALECT {
                Dialect::MySql => Some("RELEASE SAVEPOINT rmqa_begun; COMMIT; SET autocommit = 1"),
                Dialect::Postgres => Some("SELECT"),
                Dialect::Sqlite => None,
            };
            if let Some(check) = check {
                DB::run_script(&mut self, check.to_owned()).await?;
            }
            let Some(inner) = self.inner.take() else { return Ok(()) };
            inner.commit().await
        };
        committing.await.map_err(|error| match Cause::of::<DB>(&error) {
            Some(Cause::RolledBack) => Error::InvalidArgument(format!(
                "the transaction had already failed or ended; return the error of each statement, \
                 or run one that may fail inside `tx.begin()`: {error}"
            )),
            _ => error,
        })
    }
}

impl<DB: Backend> Deref for Transaction<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        self.inner.as_ref().expect("only its end takes it")
    }
}

impl<DB: Backend> DerefMut for Transaction<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        self.inner.as_mut().expect("only its end takes it")
    }
}

impl<DB: Backend> Drop for Transaction<DB> {
    fn drop(&mut self) {
        if DB::DIALECT == Dialect::MySql
            && let (Some(mut inner), Ok(runtime)) = (self.inner.take(), Handle::try_current())
        {
            // If this fails the connection is broken, and the pool closes it.
            let reset = "ROLLBACK; SET autocommit = 1".to_owned();
            runtime.spawn(async move { DB::run_script(&mut inner, reset).await });
        }
    }
}
