//! Exactly-once effects in a SQL database, for [`rocketmq_actors`].
//!
//! A handler that takes a [`Tx`] runs in a transaction. An inbox row, the handler's own writes and
//! the messages that it publishes commit together, or not at all.
//!
//! ```no_run
//! # #[cfg(feature = "postgres")] mod example {
//! use rocketmq_actors::{App, BoxError, Config, Json, Outgoing, consumer, handlers};
//! use rocketmq_actors_sqlx::{Database, Tx};
//! use sqlx::{PgPool, Postgres};
//!
//! #[consumer(topic = "payments")]
//! async fn book(Json(cents): Json<i64>, mut tx: Tx<Postgres>) -> Result<(), BoxError> {
//!     sqlx::query("UPDATE till SET cents = cents + $1").bind(cents).execute(&mut *tx).await?;
//!     tx.publish(Outgoing::json("booked", &cents)?).await?;
//!     Ok(())
//! }
//!
//! async fn run(config: Config, pool: PgPool) -> Result<(), BoxError> {
//!     let app = App::new(config).handlers(handlers![book]);
//!     Ok(Database::new(pool).await?.attach(app).run().await?)
//! }
//! # }
//! # fn main() {}
//! ```
//!
//! Turn on the cargo feature of your database: `postgres`, `mysql` or `sqlite`.

// The map. Each module imports only from those below it.
//
//   database     the public handle and its builder
//   attached     what an app runs: the inbox of its handlers, and the outbox's tasks
//   tx           the handler's argument
//   outbox       writing rows, sending them, and their status
//   inbox        keys, noting messages, and removing old rows
//   schema       creating and checking the tables
//   store        what all of those share
//   connections  transactions and single statements on the user's pool
//   backend      what differs among the databases
mod attached;
mod backend;
mod connections;
mod database;
mod error;
mod inbox;
mod outbox;
mod schema;
mod store;
mod tx;

pub use backend::Backend;
pub use database::{Database, DatabaseBuilder};
pub use error::{PublishError, SetupError};
pub use tx::Tx;

/// Compiles the code in the manual, so that the other examples need not build sqlx.
#[cfg(all(doctest, feature = "postgres"))]
#[doc = include_str!("../../../docs/exactly-once.md")]
struct Manual;
