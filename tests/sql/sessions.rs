//! What PostgreSQL's sessions are left with, and what their defaults must not disturb.

use std::time::Duration;

use futures::future::join_all;
use harness::{Fixture, start, stop};
use rocketmq_actors::{Handler, Json, Outgoing};
use rocketmq_actors_sqlx::{Database, Tx};
use sqlx::Postgres;
use sqlx::pool::PoolOptions;

use crate::books::{Books, Kind, app, book, booking, pool};

/// To the client, a lock that is never released looks like a server that has vanished.
#[tokio::test]
#[ignore = "needs PostgreSQL: run tests/real-databases"]
async fn a_statement_that_never_ends_keeps_neither_its_connection_nor_its_session() {
    let (fixture, books) = (Fixture::new(1).await, Books::<Postgres>::create().await);
    let mut holder = books.pool().acquire().await.unwrap();
    Postgres::query(&mut holder, "SELECT 1::bigint FROM pg_advisory_lock(1)".into()).await.unwrap();
    let handler =
        Handler::from_fn("book", async |Json(number): Json<i64>, mut tx: Tx<Postgres>| {
            let lock = format!("SELECT 1::bigint FROM pg_advisory_xact_lock({number})");
            Postgres::query(&mut tx, lock).await?;
            book::<Postgres>(&mut tx, number).await
        });
    let handler = handler.timeout(Duration::from_secs(4));
    let one = pool::<Postgres>(&books.url, PoolOptions::new().max_connections(1));
    let settings = "group.concurrency = 1\nhandlers.book = { retry.attempts = 1, breaker = false }";
    fixture.publish([1, 2]).await;
    let app = Database::new(one).await.unwrap().attach(app(&fixture, handler, settings));
    let member = start(app).await;

    fixture.until_committed(2).await;
    assert_eq!(books.booked().await, [2]);
    let waiting =
        "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    books.until_count(waiting, 0).await;
    stop(member).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run tests/real-databases"]
async fn a_default_of_serializable_holds_for_handlers_and_not_for_the_outbox() {
    let (fixture, books) = (Fixture::new(1).await, Books::<Postgres>::create().await);
    let name = books.url.rsplit_once('/').unwrap().1;
    let default = format!("ALTER DATABASE {name} SET default_transaction_isolation = serializable");
    books.query(&default).await;
    // They create the tables at the same time.
    let database = join_all([(); 3].map(|()| books.database())).await.remove(0);
    let level = "current_setting('transaction_isolation')";
    books.query(&format!("ALTER TABLE booked ADD CHECK ({level} = 'serializable')")).await;
    // Otherwise two relays that race for a row would fail.
    let claims = format!("claimed_by IS NULL OR {level} = 'read committed'");
    books.query(&format!("ALTER TABLE rmqa_outbox ADD CHECK ({claims})")).await;

    let member = start(database.attach(app(&fixture, booking::<Postgres>(), ""))).await;
    let message = Outgoing::new(&fixture.topic, "7");
    database.transaction(async |mut tx| tx.publish(message).await).await.unwrap();
    books.until_count("booked", 1).await;
    stop(member).await;
}
