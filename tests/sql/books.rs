//! A database of the test's own, with a table in which handlers book numbers.

use std::str::FromStr;
use std::sync::Arc;

use futures::future::BoxFuture;
use harness::{Fixture, Gate, Journal, eventually, start, unique};
use rocketmq_actors::{App, AppHandle, Handler, Json, OutboxStatus};
use rocketmq_actors_sqlx::{Backend, Database, Tx};
use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, Connection, MySql, Pool, Postgres, Sqlite};
use tempfile::TempDir;

pub trait Kind: Backend {
    /// The variable that names its server.
    const SERVER: Option<&str>;
    /// A primary key that counts up.
    const SERIAL: &str;

    /// Gives the first column of each row.
    fn query(
        connection: &mut Self::Connection,
        sql: String,
    ) -> BoxFuture<'_, sqlx::Result<Vec<i64>>>;
}

macro_rules! kind {
    ($database:ident, $server:expr, $serial:literal) => {
        impl Kind for $database {
            const SERVER: Option<&str> = $server;
            const SERIAL: &str = $serial;

            fn query(
                connection: &mut Self::Connection,
                sql: String,
            ) -> BoxFuture<'_, sqlx::Result<Vec<i64>>> {
                let rows = sqlx::Executor::fetch_all(connection, AssertSqlSafe(sql));
                Box::pin(async {
                    rows.await?.iter().map(|row| sqlx::Row::try_get(row, 0)).collect()
                })
            }
        }
    };
}

kind!(Postgres, Some("RMQA_TEST_POSTGRES"), "bigserial PRIMARY KEY");
kind!(MySql, Some("RMQA_TEST_MARIADB"), "bigint AUTO_INCREMENT PRIMARY KEY");
kind!(Sqlite, None, "integer PRIMARY KEY");

/// It is not idempotent.
pub async fn book<DB: Kind>(connection: &mut DB::Connection, number: i64) -> sqlx::Result<()> {
    DB::query(connection, format!("INSERT INTO booked (number) VALUES ({number})")).await.map(drop)
}

/// A handler that books each message's number.
pub fn booking<DB: Kind>() -> Handler {
    Handler::from_fn("book", async |Json(number): Json<i64>, mut tx: Tx<DB>| {
        book::<DB>(&mut tx, number).await
    })
}

/// Like [`booking`], but each call first notes its number and waits at the gate.
pub fn gated_booking<DB: Kind>(calls: Journal<i64>, gate: Gate) -> Handler {
    Handler::from_fn("book", async move |Json(number): Json<i64>, mut tx: Tx<DB>| {
        calls.push(number);
        gate.pass().await;
        book::<DB>(&mut tx, number).await
    })
}

pub struct Books<DB: Kind> {
    pub url: String,
    /// The test's own, so that it does not compete with the apps for a connection.
    own_pool: Pool<DB>,
    _folder: Option<Arc<TempDir>>,
}

impl<DB: Kind> Books<DB> {
    pub async fn create() -> Self {
        let Some(variable) = DB::SERVER else {
            let folder = tempfile::tempdir().unwrap();
            let url = format!("sqlite://{}/books.db?mode=rwc", folder.path().display());
            let books = Self { _folder: Some(folder.into()), ..Self::at(url).await };
            drop(books.try_query("PRAGMA journal_mode = WAL").await);
            return books;
        };
        let server = std::env::var(variable).expect("run tests/real-databases");
        let (name, mut connection) =
            (unique("books"), DB::Connection::connect(&server).await.unwrap());
        DB::query(&mut connection, format!("CREATE DATABASE {name}")).await.unwrap();
        Self::at(format!("{}/{name}", server.rsplit_once('/').unwrap().0)).await
    }

    pub async fn at(url: String) -> Self {
        let books = Self { own_pool: pool(&url, PoolOptions::new()), url, _folder: None };
        books.query(&format!("CREATE TABLE booked (place {}, number bigint)", DB::SERIAL)).await;
        books
    }

    pub fn pool(&self) -> Pool<DB> {
        pool(&self.url, PoolOptions::new())
    }

    /// With a pool of its own, as another process would have.
    pub async fn database(&self) -> Database<DB> {
        Database::new(self.pool()).await.unwrap()
    }

    pub async fn try_query(&self, sql: &str) -> sqlx::Result<Vec<i64>> {
        DB::query(&mut *self.own_pool.acquire().await?, sql.to_owned()).await
    }

    pub async fn query(&self, sql: &str) -> Vec<i64> {
        self.try_query(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    pub async fn count(&self, table: &str) -> i64 {
        self.query(&format!("SELECT count(*) FROM {table}")).await[0]
    }

    pub async fn until_count(&self, table: &str, count: i64) {
        let what = format!("{count} rows in {table}");
        eventually(&what, async || self.count(table).await, |now| *now == count).await;
    }

    /// In the order in which they were booked.
    pub async fn booked(&self) -> Vec<i64> {
        self.query("SELECT number FROM booked ORDER BY place").await
    }

    pub async fn sorted(&self) -> Vec<i64> {
        self.query("SELECT number FROM booked ORDER BY number").await
    }

    /// Starts [`app`] on a new [`Self::database`].
    pub async fn start(&self, fixture: &Fixture, handler: Handler, settings: &str) -> AppHandle {
        start(self.database().await.attach(app(fixture, handler, settings))).await
    }
}

pub fn pool<DB: Kind>(url: &str, options: PoolOptions<DB>) -> Pool<DB> {
    options.connect_lazy_with(FromStr::from_str(url).unwrap())
}

/// The fixture's group, with a handler that is named `book`.
pub fn app(fixture: &Fixture, handler: Handler, settings: &str) -> App {
    let settings = format!("group.handlers = ['book']\ngroup.start_from = 'first'\n{settings}");
    App::new(fixture.config(&settings)).handlers([handler])
}

pub async fn until_outbox(app: &AppHandle, wanted: impl Fn(&OutboxStatus) -> bool) -> OutboxStatus {
    eventually("the outbox's status", async || app.status().await.outboxes.remove(0), wanted).await
}
