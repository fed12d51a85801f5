//! A pool that is too small, and a database that is down.

use std::sync::Arc;
use std::time::Duration;

use harness::{BROKER_A, DatabaseServer, Fixture, Gate, Journal, start, stop, until_status};
use rocketmq_actors::{BoxError, Handler, Json, Outgoing, State};
use rocketmq_actors_sqlx::{Database, Tx};
use sqlx::pool::PoolOptions;
use sqlx::{MySql, Postgres};
use tokio::task::spawn_blocking;

use crate::books::{Books, Kind, app, book, pool, until_outbox};
use crate::inbox::booking;

on_each_database!(
    a_small_pool_slows_the_group_and_fails_nothing,
    a_pool_that_others_have_emptied_fails_nothing,
    a_drain_does_not_wait_for_calls_that_have_no_connection,
);

async fn a_small_pool_slows_the_group_and_fails_nothing<DB: Kind>() {
    let books = Books::<DB>::create().await;
    let run = async |size: u32| {
        let fixture = Fixture::new(4).await;
        let events = fixture.other_topic(&[BROKER_A], 1).await;
        let topic = events.topic.clone();
        let handler = async move |mut tx: Tx<DB>, State(database): State<Database<DB>>| {
            if size > 1 {
                DB::query(
                    &mut *database.pool().acquire().await?,
                    "SELECT count(*) FROM booked".into(),
                )
                .await?;
            }
            // This is the call's work. All the calls together take longer than one may.
            tokio::time::sleep(Duration::from_millis(100)).await;
            tx.publish(Outgoing::new(topic, "x")).await?;
            Ok::<_, BoxError>(())
        };
        let handler = Handler::from_fn("book", handler).timeout(Duration::from_secs(3));
        fixture.publish(0..40).await;
        let database =
            Database::new(pool::<DB>(&books.url, PoolOptions::new().max_connections(size)));
        let app = app(&fixture, handler, "group.concurrency = 64");
        let member = start(database.await.unwrap().attach(app)).await;
        events.until_stored(40).await;
        stop(member).await;
        assert_eq!(fixture.metric("handler_failures_total", &[]).unwrap_or(0.0), 0.0, "{size}");
    };
    run(1).await;
    run(2).await;
}

async fn a_pool_that_others_have_emptied_fails_nothing<DB: Kind>() {
    let (fixture, books) = (Fixture::new(1).await, Books::<DB>::create().await);
    let options = PoolOptions::new().max_connections(1).acquire_timeout(Duration::from_secs(1));
    let database = Database::new(pool::<DB>(&books.url, options)).await.unwrap();
    let taken = database.pool().acquire().await.unwrap();
    fixture.publish([7]).await;
    let member = start(database.attach(app(&fixture, booking::<DB>(), ""))).await;
    until_status(&member, |status| status.queues().any(|it| it.in_flight == 1)).await;
    // A wait that has begun after the call's has timed out.
    database.pool().acquire().await.unwrap_err();
    database.pool().acquire().await.unwrap_err();
    drop(taken);
    fixture.until_committed(1).await;
    stop(member).await;
    assert_eq!(books.booked().await, [7]);
    assert_eq!(fixture.metric("handler_failures_total", &[]).unwrap_or(0.0), 0.0);
}

async fn a_drain_does_not_wait_for_calls_that_have_no_connection<DB: Kind>() {
    let (fixture, books) = (Fixture::new(1).await, Books::<DB>::create().await);
    let (calls, may_end) = (Journal::default(), Gate::default());
    let (seen, gate) = (calls.clone(), may_end.clone());
    let handler = Handler::from_fn("book", async move |Json(number): Json<i64>, mut tx: Tx<DB>| {
        seen.push(number);
        gate.pass().await;
        book::<DB>(&mut tx, number).await
    });
    fixture.publish(0..10).await;
    let database = Database::new(pool::<DB>(&books.url, PoolOptions::new().max_connections(2)));
    let member = start(database.await.unwrap().attach(app(&fixture, handler, ""))).await;
    let in_flight =
        async |count| until_status(&member, |it| it.queues().any(|it| it.in_flight == count)).await;
    in_flight(10).await;
    let ending = async {
        in_flight(1).await;
        may_end.open();
    };
    tokio::join!(stop(member.clone()), ending);
    assert_eq!((books.booked().await, calls.size()), (calls.all(), 1));
}

async fn a_database_that_is_down_opens_the_breaker<DB: Kind>(server: DatabaseServer) {
    let (server, fixture) = (Arc::new(server), Fixture::new(4).await);
    let books = Books::<DB>::at(server.url().to_owned()).await;
    // The pool alone would tell of the outage only after this time.
    let options = PoolOptions::new().max_connections(2).acquire_timeout(Duration::from_secs(600));
    let database = Database::new(pool::<DB>(&books.url, options)).await.unwrap();
    let settings = "handlers.book.retry = { attempts = 2, backoff = '1s' }";
    let member = start(database.attach(app(&fixture, booking::<DB>(), settings))).await;
    let (stopping, starting) = (server.clone(), server.clone());
    spawn_blocking(move || stopping.kill()).await.unwrap();
    fixture.publish(0..100).await;

    let status = until_status(&member, |it| !it.groups[0].open_breakers.is_empty()).await;
    assert!(status.groups[0].open_breakers[0].reason.contains("refused"), "{status:?}");
    until_outbox(&member, |it| it.reason.as_ref().is_some_and(|it| it.contains("refused"))).await;
    spawn_blocking(move || starting.start()).await.unwrap();
    books.until_count("booked", 100).await;
    until_outbox(&member, |it| it.reason.is_none()).await;
    stop(member).await;
    assert_eq!(books.sorted().await, Vec::from_iter(0..100));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run tests/real-databases"]
async fn a_postgres_that_is_down_opens_the_breaker() {
    a_database_that_is_down_opens_the_breaker::<Postgres>(DatabaseServer::postgres(&[])).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs MariaDB: run tests/real-databases"]
async fn a_mariadb_that_is_down_opens_the_breaker() {
    a_database_that_is_down_opens_the_breaker::<MySql>(DatabaseServer::mariadb(&[])).await;
}
