//! The user's handle to the inbox and the outbox, and its settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rocketmq_actors::{App, OutboxStatus, Outgoing};
use sqlx::Pool;
use tokio::time::Instant;

use crate::attached::Attached;
use crate::backend::Backend;
use crate::connections::Connections;
use crate::store::Store;
use crate::{PublishError, SetupError, Tx, outbox, schema};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// The inbox and the outbox in one database. Cloning it is cheap.
pub struct Database<DB: Backend>(Arc<Store<DB>>);

impl<DB: Backend> Database<DB> {
    /// Uses the default settings, and creates the tables unless they exist.
    ///
    /// # Errors
    ///
    /// As for [`DatabaseBuilder::build`].
    pub async fn new(pool: Pool<DB>) -> Result<Self, SetupError> {
        Self::builder(pool).build().await
    }

    /// For other settings.
    pub fn builder(pool: Pool<DB>) -> DatabaseBuilder<DB> {
        DatabaseBuilder {
            pool,
            table_prefix: schema::DEFAULT_PREFIX.to_owned(),
            create_tables: true,
            retention: 14 * DAY,
            max_message_size: 4 << 20,
        }
    }

    /// The SQL that creates the tables, for a migration of your own. The default prefix is `rmqa`.
    ///
    /// # Errors
    ///
    /// If [the prefix](DatabaseBuilder::table_prefix) cannot be used.
    pub fn schema(table_prefix: &str) -> Result<String, SetupError> {
        Ok(schema::sql(&schema::names(table_prefix, DB::DIALECT)?))
    }

    /// Lets the app's handlers take a [`Tx`], and sends the outbox while the app runs.
    ///
    /// The app needs no group. Its handlers can also take this as `State<Database<DB>>`.
    pub fn attach(&self, app: App) -> App {
        Attached::add(self.0.clone(), app.state(self.clone()))
    }

    /// The pool that it was given.
    pub fn pool(&self) -> &Pool<DB> {
        &self.0.connections.pool
    }

    /// Runs `work` in a transaction, which commits if that gives `Ok`. It writes no inbox row.
    ///
    /// Use it in an HTTP route, or to call a handler in a unit test.
    ///
    /// # Errors
    ///
    /// That of `work`, or of the database. After a lost connection it may still have committed.
    pub async fn transaction<T, E, F>(&self, work: impl FnOnce(Tx<DB>) -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<sqlx::Error>,
    {
        let (tx, lent) = Tx::lend(self.0.clone(), self.0.connections.begin().await?);
        let value = work(tx).await?;
        lent.commit().await?;
        Ok(value)
    }

    /// Like [`Tx::publish`], in a transaction that you have begun and will commit yourself.
    ///
    /// sqlx does not tell of that commit, so the outbox looks for it: every few milliseconds at
    /// first, and every 50 ms if the transaction stays open.
    ///
    /// # Errors
    ///
    /// If no broker would take the message, or the database fails.
    pub async fn publish(
        &self,
        transaction: &mut DB::Connection,
        message: Outgoing,
    ) -> Result<String, PublishError> {
        let id = outbox::publish(&self.0, transaction, vec![message]).await?.swap_remove(0);
        self.0.published.send_replace(Some(Instant::now()));
        Ok(id)
    }

    /// Counts what waits in the outbox now. The app's status has the same, a second or more old.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn outbox_status(&self) -> sqlx::Result<OutboxStatus> {
        outbox::measure(&self.0).await
    }
}

impl<DB: Backend> Clone for Database<DB> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<DB: Backend> fmt::Debug for Database<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut database = f.debug_struct("Database");
        database.field("kind", &DB::NAME).field("table_prefix", &self.0.names.prefix);
        database.finish_non_exhaustive()
    }
}

/// The settings of a [`Database`].
#[derive(Debug)]
#[must_use = "a builder does nothing until `build` is awaited"]
pub struct DatabaseBuilder<DB: Backend> {
    pool: Pool<DB>,
    table_prefix: String,
    create_tables: bool,
    retention: Duration,
    max_message_size: usize,
}

impl<DB: Backend> DatabaseBuilder<DB> {
    /// Begins the names of the tables, in place of `rmqa`. Use small letters, digits and `_`.
    ///
    /// Any app that is attached to an outbox may send any of its rows. So apps with different
    /// clusters, namespaces or accounts need different prefixes.
    pub fn table_prefix(self, prefix: impl Into<String>) -> Self {
        Self { table_prefix: prefix.into(), ..self }
    }

    /// With `false`, a missing table is an error. [`Database::schema`] gives their SQL.
    pub fn create_tables(self, create_tables: bool) -> Self {
        Self { create_tables, ..self }
    }

    /// How long the inbox remembers a message, by default 14 days. A later repeat is handled again,
    /// so keep it well above the brokers' `fileReservedTime`, by default 3 days.
    ///
    /// Each row keeps the retention that it was written with.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention: retention.min(365_000 * DAY), ..self }
    }

    /// The brokers' `maxMessageSize`, by default 4 MiB. `publish` refuses a larger message.
    pub fn max_message_size(self, bytes: usize) -> Self {
        Self { max_message_size: bytes, ..self }
    }

    /// Checks the tables and the account's rights, and creates missing tables if it may.
    ///
    /// # Errors
    ///
    /// If a setting is wrong, the database cannot be reached, a table or a right is missing, or a
    /// later release has changed the tables.
    pub async fn build(self) -> Result<Database<DB>, SetupError> {
        let Self { pool, table_prefix, create_tables, retention, max_message_size } = self;
        if retention < Duration::from_secs(1) {
            return Err(SetupError::Invalid(format!(
                "a retention of {retention:?} would let repeats through; give more than the \
                 brokers' `fileReservedTime`"
            )));
        }
        let store = Store {
            names: schema::names(&table_prefix, DB::DIALECT)?,
            connections: Connections::new(pool).await?,
            retention,
            max_message_size,
            limits: Default::default(),
            published: Default::default(),
        };
        schema::prepare(&store, create_tables).await?;
        Ok(Database(Arc::new(store)))
    }
}
