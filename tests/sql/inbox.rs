//! What commits, and which messages the inbox takes for the same.

use std::future::pending;
use std::time::Duration;

use futures::FutureExt;
use harness::{BROKER_A, Draft, Fixture, Gate, Journal, start, stop};
use rocketmq_actors::{BoxError, Handler, Json, Message, Outcome, Outgoing, Permanent, Position};
use rocketmq_actors_sqlx::{Database, Tx};
use sqlx::pool::PoolOptions;
use sqlx::{Connection, MySql, Postgres, Sqlite};

use crate::books::{Books, Kind, app, book, booking, gated_booking, pool};

on_each_database!(
    only_a_success_commits,
    a_cancelled_call_rolls_back,
    a_repeat_is_dropped_for_each_group_and_handler,
    equal_messages_with_one_id_are_both_handled,
    a_business_key_drops_a_producers_resend,
    a_repeat_waits_for_the_call_of_another_process,
    a_replayed_dead_letter_is_handled_once,
    a_transaction_that_outlives_its_handler_does_not_commit,
    a_savepoint_rolls_back_only_its_part,
    cancelled_statements_leave_no_false_commit_and_a_clean_connection,
    old_rows_are_removed_and_others_stay,
);

const QUICK_RETRIES: &str = "group.order = 'queue'
    handlers.book = { retry.backoff = '10ms', breaker = false }";

async fn only_a_success_commits<DB: Kind>() {
    let (fixture, books) = (Fixture::new(1).await, Books::<DB>::create().await);
    let events = fixture.other_topic(&[BROKER_A], 1).await;
    let topic = events.topic.clone();
    let handler = async move |mut tx: Tx<DB>, message: Message| -> Result<Outcome, BoxError> {
        let attempt = message.attempt();
        book::<DB>(&mut tx, attempt.into()).await?;
        tx.publish(Outgoing::json(topic, &attempt)?).await?;
        match (message.body(), attempt) {
            (b"dead", _) => Ok(Outcome::dead_letter("no")),
            (b"permanent", _) => Err(Permanent::new("no").into()),
            (_, 1) => Err("the bank is closed".into()),
            (_, 2) => Ok(Outcome::Retry),
            (_, 3) => panic!("a panic that the test wants"),
            (_, 4) => pending().await,
            _ => Ok(Outcome::Done),
        }
    };
    let handler = Handler::from_fn("book", handler).timeout(Duration::from_secs(3));
    fixture.publish(["dead", "permanent", "late"]).await;
    let app = books.start(&fixture, handler, QUICK_RETRIES).await;
    fixture.until_committed(3).await;
    stop(app).await;
    assert_eq!((books.booked().await, books.count("rmqa_inbox").await), (vec![5], 1));
    assert_eq!(books.count("rmqa_outbox").await, 0, "a stop sends what is left");
    assert_eq!(Vec::from_iter(events.until_stored(1).await.into_iter().map(|it| it.body)), ["5"]);
}

async fn a_cancelled_call_rolls_back<DB: Kind>() {
    let (fixture, books, inside) =
        (Fixture::new(1).await, Books::<DB>::create().await, Gate::default());
    let entered = inside.clone();
    let hanging = Handler::from_fn("book", async move |mut tx: Tx<DB>| {
        book::<DB>(&mut tx, -1).await.unwrap();
        entered.open();
        pending::<()>().await;
    });
    fixture.publish([7]).await;
    let database = books.database().await;
    let first =
        start(database.attach(app(&fixture, hanging, "group.drain_timeout = '50ms'"))).await;
    harness::within("the call", inside.pass()).await;
    assert!(first.shutdown().await.unwrap_err().is_timeout());

    // The same pool, whose connection must be as it was.
    let second = start(database.attach(app(&fixture, booking::<DB>(), ""))).await;
    fixture.until_committed(1).await;
    stop(second).await;
    let mut connections = Vec::new();
    for _ in 0..database.pool().size() {
        connections.push(database.pool().acquire().await.unwrap());
        book::<DB>(connections.last_mut().unwrap(), 8).await.unwrap();
    }
    assert_eq!(books.booked().await, [vec![7], vec![8; connections.len()]].concat());
}

async fn a_repeat_is_dropped_for_each_group_and_handler<DB: Kind>() {
    let (fixture, books) = (Fixture::new(2).await, Books::<DB>::create().await);
    fixture.publish(0..10).await;
    let member = books.start(&fixture, booking::<DB>(), "").await;
    fixture.until_committed(10).await;
    member.seek(&fixture.group, &fixture.topic, Position::First).await.unwrap();
    fixture.until_metric("inbox_repeats_total", &[("handler", "book")], 10.0).await;
    stop(member).await;
    assert_eq!(books.sorted().await, Vec::from_iter(0..10));

    let other = fixture.other_group();
    let member = books.start(&other, booking::<DB>(), "").await;
    other.until_committed(10).await;
    stop(member).await;
    assert_eq!(books.count("booked").await, 20);

    for queue in &fixture.queues {
        fixture.referee.commit(&fixture.group, queue, 0).await;
    }
    let renamed = rocketmq_actors::App::new(fixture.config("group.handlers = ['audit']"));
    let member =
        start(books.database().await.attach(renamed.handlers([booking::<DB>().named("audit")])))
            .await;
    books.until_count("booked", 30).await;
    stop(member).await;
}

async fn equal_messages_with_one_id_are_both_handled<DB: Kind>() {
    let (fixture, books) = (Fixture::new(2).await, Books::<DB>::create().await);
    // They share a batch, an id, a body and a time, and each is retried through the broker.
    fixture.publish(vec![Draft::new("5"); 4]).await;
    let handler = async |message: Message, mut tx: Tx<DB>| -> Result<(), BoxError> {
        book::<DB>(&mut tx, message.json()?).await?;
        if message.attempt() == 1 { Err("later".into()) } else { Ok(()) }
    };
    let settings = "handlers.book = { retry.backoff = '1s', breaker = false }";
    let member = books.start(&fixture, Handler::from_fn("book", handler), settings).await;
    books.until_count("booked", 4).await;

    // An original is the same message as its retry.
    member.seek(&fixture.group, &fixture.topic, Position::First).await.unwrap();
    fixture.until_metric("inbox_repeats_total", &[], 4.0).await;
    stop(member).await;
    assert_eq!(books.booked().await, [5; 4]);
}

async fn a_business_key_drops_a_producers_resend<DB: Kind>() {
    let (fixture, books) = (Fixture::new(1).await, Books::<DB>::create().await);
    let other = fixture.other_topic(&[BROKER_A], 1).await;
    let long = "长".repeat(500);
    let keys = ["a", "A", "a ", "'); DROP TABLE booked; --", "\0", &long, &format!("{long}!")];
    let keyed = |number: usize, key: &str| Draft::new(number.to_string()).property("payment", key);
    let firsts = keys.iter().enumerate().map(|(number, key)| keyed(number, key));
    let resends = keys.iter().map(|key| keyed(99, key));
    let unkeyed = [Draft::new("7"), Draft::new("7"), keyed(8, "empty"), keyed(8, "empty")];
    fixture.publish(firsts.chain(resends).chain(unkeyed)).await;
    other.publish([keyed(9, "a")]).await;

    let settings = format!(
        "group.order = 'queue'\nhandlers.book.topic = {:?}",
        [&fixture.topic, &other.topic]
    );
    let app = app(&fixture, booking::<DB>(), &settings)
        .inbox_key("book", |message| Some(message.property("payment")?.replace("empty", "")));
    let member = start(books.database().await.attach(app)).await;
    fixture.until_committed(18).await;
    other.until_committed(1).await;
    stop(member).await;
    assert_eq!(books.sorted().await, [0, 1, 2, 3, 4, 5, 6, 7, 7, 8, 8, 9]);
}

async fn a_repeat_waits_for_the_call_of_another_process<DB: Kind>() {
    let (fixture, books) = (Fixture::new(1).await, Books::<DB>::create().await);
    let (calls, may_end) = (Journal::default(), Gate::default());
    let handler = gated_booking::<DB>(calls.clone(), may_end.clone());
    // Each member of a broadcasting group is given every message.
    let (folder, mut members) = (tempfile::tempdir().unwrap(), Vec::new());
    for name in ["first", "second"] {
        let settings = format!(
            "group.model = 'broadcasting'\ngroup.offset_file = {:?}",
            folder.path().join(name)
        );
        members.push(books.start(&fixture, handler.clone(), &settings).await);
    }
    fixture.publish([7]).await;
    calls.count(1).await;
    for member in &members {
        harness::until_status(member, |status| status.queues().any(|it| it.in_flight == 1)).await;
    }
    may_end.open();
    fixture.until_metric("inbox_repeats_total", &[], 1.0).await;
    futures::future::join_all(members.into_iter().map(stop)).await;
    assert_eq!((calls.all(), books.booked().await), (vec![7], vec![7]));
}

async fn a_replayed_dead_letter_is_handled_once<DB: Kind>() {
    let (fixture, books, mended) =
        (Fixture::new(1).await, Books::<DB>::create().await, Gate::default());
    let is_mended = mended.clone();
    let handler = Handler::from_fn("book", async move |Json(number): Json<i64>, mut tx: Tx<DB>| {
        book::<DB>(&mut tx, number).await.unwrap();
        if is_mended.is_open() { Outcome::Done } else { Outcome::dead_letter("no account") }
    });
    fixture.publish([7]).await;
    let member = books.start(&fixture, handler, "").await;
    fixture.dead_letters(1).await;
    mended.open();
    fixture.rmqa("dlq replay GROUP --all").await.text();
    books.until_count("booked", 1).await;
    fixture.rmqa("dlq replay GROUP --all --again").await.text();
    fixture.until_metric("inbox_repeats_total", &[], 1.0).await;
    stop(member).await;
    assert_eq!(books.booked().await, [7]);
}

async fn a_transaction_that_outlives_its_handler_does_not_commit<DB: Kind>() {
    let (books, may_end) = (Books::<DB>::create().await, Gate::default());
    let (database, gate) = (books.database().await, may_end.clone());
    let spawning = database.transaction(async |mut tx| {
        book::<DB>(&mut tx, 1).await?;
        tokio::spawn(async move {
            gate.pass().await;
            drop(tx)
        });
        Ok::<_, sqlx::Error>(())
    });
    assert!(spawning.await.unwrap_err().to_string().contains("still in use"));
    may_end.open();
    database.transaction(async |mut tx| book::<DB>(&mut tx, 2).await).await.unwrap();
    assert_eq!(books.booked().await, [2]);
}

async fn a_savepoint_rolls_back_only_its_part<DB: Kind>() {
    let books = Books::<DB>::create().await;
    let database = books.database().await;
    let work = async |mut tx: Tx<DB>, is_wanted| {
        let mut kept = tx.begin().await?;
        book::<DB>(&mut kept, 1).await?;
        kept.commit().await?;
        let mut failed = tx.begin().await?;
        book::<DB>(&mut failed, 2).await?;
        assert!(DB::query(&mut failed, "SELECT * FROM missing".into()).await.is_err());
        drop(failed);
        if is_wanted { Ok(()) } else { Err(sqlx::Error::RowNotFound) }
    };
    database.transaction(|tx| work(tx, false)).await.unwrap_err();
    database.transaction(|tx| work(tx, true)).await.unwrap();
    assert_eq!(books.booked().await, [1]);
}

async fn old_rows_are_removed_and_others_stay<DB: Kind>() {
    let (fixture, books) = (Fixture::new(1).await, Books::<DB>::create().await);
    fixture.publish(0..3).await;
    let member = books.start(&fixture, booking::<DB>(), "").await;
    fixture.until_committed(3).await;
    stop(member).await;
    let in_ten_days = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() + 10 * 86_400_000;
    assert_eq!(books.count(&format!("rmqa_inbox WHERE expires_ms > {in_ten_days}")).await, 3);

    let bytes = if DB::NAME == "PostgreSQL" { "'\\x" } else { "x'" };
    let old = Vec::from_iter((0..2500).map(|it| format!("({bytes}{it:04x}', 'old', {it})")));
    let columns = "message_key, handler, expires_ms";
    books.query(&format!("INSERT INTO rmqa_inbox ({columns}) VALUES {}", old.join(", "))).await;
    let hasty = Database::builder(books.pool()).retention(Duration::from_secs(1)).build();
    let other = fixture.other_group();
    let member = start(hasty.await.unwrap().attach(app(&other, booking::<DB>(), ""))).await;
    other.until_committed(3).await;
    books.until_count("rmqa_inbox", 3).await;
    stop(member).await;
    assert_eq!(
        books.count(&format!("rmqa_inbox WHERE handler = '{}/book'", fixture.group)).await,
        3
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run tests/real-databases"]
async fn an_ignored_error_that_has_aborted_the_transaction_is_no_success() {
    let (fixture, books) = (Fixture::new(1).await, Books::<Postgres>::create().await);
    let handler = Handler::from_fn("book", async |message: Message, mut tx: Tx<Postgres>| {
        book::<Postgres>(&mut tx, message.attempt().into()).await.unwrap();
        if message.attempt() == 1 {
            drop(sqlx::query("SELECT 1 / 0").execute(&mut *tx).await);
        }
    });
    fixture.publish([7]).await;
    let member = books.start(&fixture, handler, QUICK_RETRIES).await;
    fixture.until_committed(1).await;
    stop(member).await;
    assert_eq!(books.booked().await, [2]);
    fixture.logs().find("the fix", |log| log.warns_of("return the error of each statement")).await;
}

#[tokio::test]
#[ignore = "needs MariaDB: run tests/real-databases"]
async fn nothing_commits_after_an_ignored_deadlock() {
    let books = Books::<MySql>::create().await;
    books.query("INSERT INTO booked VALUES (1, 0), (2, 0)").await;
    let (database, both_lock) = (books.database().await, tokio::sync::Barrier::new(2));
    let transfer = |from: i64, to: i64| {
        let both_lock = &both_lock;
        database.transaction(async move |mut tx| {
            let add =
                |place| format!("UPDATE booked SET number = number + 1 WHERE place = {place}");
            MySql::query(&mut tx, add(from)).await?;
            both_lock.wait().await;
            drop(MySql::query(&mut tx, add(to)).await);
            book::<MySql>(&mut tx, 9).await
        })
    };
    let (first, second) = tokio::join!(transfer(1, 2), transfer(2, 1));
    assert!(first.is_ok() != second.is_ok(), "{first:?} {second:?}");
    assert_eq!(books.booked().await, [1, 1, 9]);
}

#[tokio::test]
async fn a_transaction_that_sqlite_has_rolled_back_is_no_success() {
    let books = Books::<Sqlite>::create().await;
    let one = pool::<Sqlite>(&books.url, PoolOptions::new().max_connections(1));
    let database = Database::new(one).await.unwrap();
    let twice = "INSERT OR ROLLBACK INTO booked VALUES (1, 1), (1, 1)";
    for in_savepoint in [false, true] {
        let ignoring = database.transaction(async |mut tx| {
            match in_savepoint {
                true => drop(Sqlite::query(&mut *tx.begin().await?, twice.into()).await),
                false => drop(Sqlite::query(&mut tx, twice.into()).await),
            }
            Ok::<_, sqlx::Error>(())
        });
        assert!(ignoring.await.unwrap_err().to_string().contains("already failed or ended"));
        database.transaction(async |mut tx| book::<Sqlite>(&mut tx, 2).await).await.unwrap();
    }
    assert_eq!(books.booked().await, [2, 2]);
}

/// The savepoint's begin is cancelled, and later a statement that then fails.
async fn cancelled_statements_leave_no_false_commit_and_a_clean_connection<DB: Kind>() {
    let books = Books::<DB>::create().await;
    let one = pool::<DB>(&books.url, PoolOptions::new().max_connections(1));
    let database = Database::new(one).await.unwrap();
    let cancelling = database.transaction(async |mut tx| {
        book::<DB>(&mut tx, 1).await?;
        drop(tx.begin().now_or_never());
        Ok::<_, sqlx::Error>(())
    });
    let committed = cancelling.await.is_ok();
    assert_eq!(books.count("booked").await, i64::from(committed));

    let cancelling = database.transaction(async |mut tx| {
        drop(DB::query(&mut tx, "SELECT * FROM missing".into()).now_or_never());
        Err::<(), _>(sqlx::Error::RowNotFound)
    });
    cancelling.await.unwrap_err();
    book::<DB>(&mut database.pool().acquire().await.unwrap(), 2).await.unwrap();
    assert_eq!(books.count("booked WHERE number = 2").await, 1);
}
