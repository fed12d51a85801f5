//! A pool that is too small, and a database that is down.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use harness::{BROKER_A, DatabaseServer, Fixture, Gate, Journal, start, stop, until_status};
use rocketmq_actors::{BoxError, Handler, Json, Outcome, Outgoing, State};
use rocketmq_actors_sqlx::{Database, Tx};
use sqlx::pool::PoolOptions;
use sqlx::{MySql, Postgres};
use tokio::task::spawn_blocking;

use crate::books::{Books, Kind, app, book, booking, gated_booking, pool, until_outbox};

on_each_database!(
    a_small_pool_slows_the_group_and_fails_nothing,
    a_pool_that_others_have_emptied_fails_nothing,
    a_transaction_that_is_cancelled_at_any_step_gives_its_connection_back,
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
    let handler = gated_booking::<DB>(calls.clone(), may_end.clone());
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

#[tokio::test]
#[ignore = "needs PostgreSQL: run tests/real-databases"]
async fn a_connection_that_serves_call_after_call_keeps_them_apart_and_then_goes_back() {
    let (fixture, books) = (Fixture::new(1).await, Books::<Postgres>::create().await);
    let handler =
        Handler::from_fn("book", async |Json(number): Json<i64>, mut tx: Tx<Postgres>| {
            book::<Postgres>(&mut tx, number).await.unwrap();
            Postgres::query(&mut tx, "SET TRANSACTION READ ONLY".into()).await.unwrap();
            if number % 5 == 0 { Outcome::dead_letter("no") } else { Outcome::Done }
        });
    fixture.publish(0..100).await;
    let database = books.database().await;
    let member = start(database.attach(app(&fixture, handler, "group.concurrency = 1"))).await;
    fixture.until_committed(100).await;
    let open =
        "pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction'";
    books.until_count(open, 0).await;
    stop(member).await;
    harness::within("the pool to close", database.pool().close()).await;
    assert_eq!(books.sorted().await, Vec::from_iter((0..100).filter(|number| number % 5 != 0)));
    assert_eq!(fixture.metric("handler_failures_total", &[]).unwrap_or(0.0), 0.0);
}

/// Each round is cancelled one step later, with a statement that the connection has not yet prepared.
async fn a_transaction_that_is_cancelled_at_any_step_gives_its_connection_back<DB: Kind>() {
    let books = Books::<DB>::create().await;
    let one = pool::<DB>(&books.url, PoolOptions::new().max_connections(1));
    let database = Database::new(one).await.unwrap();
    for steps in 1.. {
        let messages = vec![Outgoing::new("orders", "x"); 100];
        let work = database.transaction(async |mut tx| tx.publish_all(messages).await);
        let (mut work, mut polls) = (Box::pin(work), 0);
        let is_done = poll_fn(|cx| {
            polls += 1;
            match work.as_mut().poll(cx) {
                Poll::Pending if polls < steps => Poll::Pending,
                polled => Poll::Ready(polled.is_ready()),
            }
        });
        let is_done = harness::within("the transaction", is_done).await;
        drop(work);
        book::<DB>(&mut database.pool().acquire().await.unwrap(), steps).await.unwrap();
        assert_eq!(books.count("booked").await, steps);
        assert_eq!(books.count("rmqa_outbox").await % 100, 0);
        if is_done {
            break;
        }
    }
}
