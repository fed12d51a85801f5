//! Transactions and single statements on the user's pool.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use sqlx::{ConnectOptions, Connection, Error, Pool};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use crate::backend::{Backend, Cause, Dialect, Rows, Statement};

/// After waiting this long for the pool, it is time to ask whether the database is there.
const DOUBT_AFTER: Duration = Duration::from_millis(500);
/// PostgreSQL's SQLSTATE.
const STARTING_OR_STOPPING: &str = "57P03";
const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
const STATEMENT_PATIENCE: Duration = Duration::from_secs(30);
/// Before SQLite's write lock is asked for again, in case the pool sets no busy timeout.
const BUSY_PAUSE: Duration = Duration::from_millis(10);
/// One for each savepoint that was dropped, and one for a statement.
const MOST_PENDING_ERRORS: usize = 100;

pub struct Connections<DB: Backend> {
    pub pool: Pool<DB>,
    /// A permit for each call of a handler, in all apps.
    pub calls: Arc<Semaphore>,
    /// As many, for their connections. That of a cancelled call can outlast the call.
    handlers_share: Arc<Semaphore>,
    /// SQLite has one writer, and its own lock is not fair: busy handlers would starve the outbox.
    writer: Option<Arc<Mutex<()>>>,
    /// When a connection was last tried beside the pool, and why that failed.
    probed: Mutex<Option<(Instant, Option<String>)>>,
}

impl<DB: Backend> Connections<DB> {
    pub fn new(pool: Pool<DB>) -> Self {
        let writer = (DB::DIALECT == Dialect::Sqlite).then(Arc::default);
        // One connection stays for the outbox, and for handlers that use the pool beside their `Tx`.
        let spare = pool.options().get_max_connections().saturating_sub(1).max(1);
        let spare = if writer.is_some() { 1 } else { spare as usize };
        let [calls, handlers_share] = [spare; 2].map(|count| Arc::new(Semaphore::new(count)));
        Self { pool, calls, handlers_share, writer, probed: Mutex::default() }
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

    /// Begins a handler's transaction, and waits for as long as the database is only busy.
    pub async fn begin_patiently(&self) -> sqlx::Result<Transaction<DB>> {
        let share = self.handlers_share.clone().acquire_owned().await.ok();
        loop {
            match self.begin().await {
                Ok(mut transaction) => {
                    transaction.guards.0 = share;
                    return Ok(transaction);
                }
                Err(Error::PoolTimedOut) if self.probe().await.is_none() => {}
                Err(error) if Cause::of::<DB>(&error) == Some(Cause::Busy) => {
                    sleep(BUSY_PAUSE).await
                }
                Err(error) => return Err(error),
            }
        }
    }

    pub async fn begin(&self) -> sqlx::Result<Transaction<DB>> {
        let (pool, writer) = (self.pool.clone(), self.writer().await);
        let beginning = async move {
            let begun = pool.begin_with(match DB::DIALECT {
                // Some errors end the transaction, which the savepoint shows at the commit. On MySQL
                // a deadlock does, and the statements after it must not commit by themselves.
                Dialect::MySql => "BEGIN; SAVEPOINT rmqa_begun; SET autocommit = 0",
                Dialect::Postgres => "BEGIN",
                Dialect::Sqlite => "BEGIN IMMEDIATE; SAVEPOINT rmqa_begun",
            });
            Ok(Transaction { inner: Some(begun.await?), guards: (None, writer) })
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
            Ok(Err(Error::Database(error)))
                if error.code().as_deref() == Some(STARTING_OR_STOPPING) =>
            {
                Some(error.to_string())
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
    /// They are kept until the connection is free, which after a cancelled statement can take long.
    guards: (Option<OwnedSemaphorePermit>, Option<OwnedMutexGuard<()>>),
}

impl<DB: Backend> Transaction<DB> {
    /// sqlx's own commit reports success for a transaction that has failed or ended before.
    pub async fn commit(mut self) -> sqlx::Result<()> {
        let committing = async {
            let checked = match DB::DIALECT {
                Dialect::MySql => "RELEASE SAVEPOINT rmqa_begun; COMMIT; SET autocommit = 1",
                Dialect::Postgres => "SELECT; COMMIT AND CHAIN",
                Dialect::Sqlite => "RELEASE SAVEPOINT rmqa_begun",
            };
            DB::run_script(&mut self, checked.to_owned()).await?;
            match self.inner.take() {
                // Dropping it ends the chained transaction, which is empty, without a round trip.
                Some(inner) if DB::DIALECT != Dialect::Postgres => inner.commit().await,
                _ => Ok(()),
            }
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
        let (Some(mut inner), Ok(runtime)) = (self.inner.take(), Handle::try_current()) else {
            return;
        };
        let guards = std::mem::take(&mut self.guards);
        runtime.spawn(async move {
            // The error of a statement that was cancelled comes first, in place of sending this.
            // Any other kind of error means a broken connection, which the pool closes.
            for _ in 0..MOST_PENDING_ERRORS {
                let reset = "ROLLBACK; SET autocommit = 1".to_owned();
                if DB::DIALECT != Dialect::MySql
                    || !matches!(DB::run_script(&mut inner, reset).await, Err(Error::Database(_)))
                {
                    break;
                }
            }
            drop((inner.rollback().await, guards));
        });
    }
}
