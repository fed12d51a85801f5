//! Transactions and single statements on the user's pool.

mod begin;
mod kept;
mod pooler;
mod transaction;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sqlx::pool::PoolConnection;
use sqlx::{ConnectOptions, Connection, Error, Pool};
use tokio::sync::{Mutex, OwnedMutexGuard, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use self::kept::Kept;
pub use self::transaction::Transaction;
use crate::SetupError;
use crate::backend::{Backend, Cause, Dialect, Rows, Statement};

/// After waiting this long for the pool, it is time to ask whether the database is there.
const DOUBT_AFTER: Duration = Duration::from_millis(500);
/// PostgreSQL's SQLSTATE.
const STARTING_OR_STOPPING: &str = "57P03";
const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
const STATEMENT_PATIENCE: Duration = Duration::from_secs(30);
/// Before SQLite's write lock is asked for again, in case the pool sets no busy timeout.
const BUSY_PAUSE: Duration = Duration::from_millis(10);
/// A connection goes back to the pool at least this often, for its checks and its lifetime.
const LONGEST_REUSE: Duration = Duration::from_secs(1);

pub struct Connections<DB: Backend> {
    pub pool: Pool<DB>,
    /// A permit for each call of a handler, in all apps.
    pub calls: Arc<Semaphore>,
    kept: Kept<DB>,
    /// Begins a transaction for the user's code.
    begin: &'static str,
    /// SQLite has one writer, and its own lock is not fair: busy handlers would starve the outbox.
    writer: Option<Arc<Mutex<()>>>,
    /// When a connection was last tried beside the pool, and why that failed.
    probed: Mutex<Option<(Instant, Option<String>)>>,
}

impl<DB: Backend> Connections<DB> {
    pub async fn new(pool: Pool<DB>) -> Result<Self, SetupError> {
        let writer = (DB::DIALECT == Dialect::Sqlite).then(Arc::default);
        // One connection stays for the outbox, and for handlers that use the pool beside their `Tx`.
        let spare = pool.options().get_max_connections().saturating_sub(1).max(1);
        let calls = Arc::new(Semaphore::new(if writer.is_some() { 1 } else { spare as usize }));
        let (kept, probed) = Default::default();
        let mut this = Self { pool, calls, kept, begin: begin::plain(DB::DIALECT), writer, probed };
        if DB::DIALECT == Dialect::Postgres {
            match this.run(Statement::new(begin::CAN_WATCH.to_owned())).await {
                Ok(_) => this.begin = begin::WATCHED,
                Err(error) if Cause::of::<DB>(&error) == Some(Cause::RefusedSetting) => {}
                Err(error) => return Err(error.into()),
            }
            pooler::check(&this.pool).await?;
        }
        Ok(this)
    }

    /// Runs a statement by itself, so that a process that freezes holds no lock for long.
    pub async fn run(&self, statement: Statement) -> sqlx::Result<Rows<DB>> {
        let running = async {
            match DB::DIALECT {
                Dialect::MySql => {
                    let mut connection = InUse::new(self.acquire().await?);
                    let result = DB::run(&mut connection.inner, statement).await;
                    connection.release();
                    result
                }
                // sqlx prepares and runs it in two round trips. Outside a transaction, a pooler such
                // as PgBouncer could give the session to another client between them.
                Dialect::Postgres => {
                    let mut transaction = self.begin_with(begin::OWN).await?;
                    let rows = DB::run(&mut transaction, statement).await?;
                    transaction.commit_unchecked().await.map(|()| rows)
                }
                Dialect::Sqlite => {
                    let _writer = self.writer().await;
                    DB::run(&mut *self.acquire().await?, statement).await
                }
            }
        };
        timeout(STATEMENT_PATIENCE, running).await.unwrap_or_else(|_| {
            let text = format!("a statement has not ended within {STATEMENT_PATIENCE:?}");
            Err(io::Error::new(io::ErrorKind::TimedOut, text).into())
        })
    }

    /// Begins a handler's transaction, and waits for as long as the database is only busy.
    pub async fn begin_patiently(&self) -> sqlx::Result<Transaction<DB>> {
        if let Some(transaction) = self.kept.take() {
            return Ok(transaction);
        }
        loop {
            match self.begin().await {
                Ok(mut transaction) => {
                    transaction.is_of_handler = true;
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
        self.begin_with(self.begin).await
    }

    async fn begin_with(&self, sql: &'static str) -> sqlx::Result<Transaction<DB>> {
        let writer = self.writer().await;
        Transaction::begin(self.acquire().await?, sql, writer).await
    }

    /// A handler's connection on PostgreSQL then serves the next call, unless others need the pool.
    ///
    /// That saves four round trips, which is more than the inbox costs.
    pub async fn commit(&self, mut transaction: Transaction<DB>) -> sqlx::Result<()> {
        let pool = &self.pool;
        let is_kept = DB::DIALECT == Dialect::Postgres
            && transaction.is_of_handler
            && transaction.acquired.elapsed() < LONGEST_REUSE
            && (pool.num_idle() > 0 || pool.size() < pool.options().get_max_connections())
            && !pool.is_closed();
        if !is_kept {
            return transaction.commit().await;
        }
        transaction.commit_and_begin(self.begin).await?;
        self.kept.keep(transaction);
        Ok(())
    }

    async fn writer(&self) -> Option<OwnedMutexGuard<()>> {
        Some(self.writer.clone()?.lock_owned().await)
    }

    /// A pool tries a refused connection again until its timeout, and then does not name the cause.
    /// A breaker would open minutes late.
    async fn acquire(&self) -> sqlx::Result<PoolConnection<DB>> {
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
            result = self.pool.acquire() => result,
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

/// A connection that is closed unless it is released, since its state is then unknown.
struct InUse<DB: Backend> {
    inner: PoolConnection<DB>,
    is_released: bool,
}

impl<DB: Backend> InUse<DB> {
    fn new(inner: PoolConnection<DB>) -> Self {
        Self { inner, is_released: false }
    }

    fn release(mut self) {
        self.is_released = true;
    }
}

impl<DB: Backend> Drop for InUse<DB> {
    fn drop(&mut self) {
        if !self.is_released {
            self.inner.close_on_drop();
        }
    }
}
