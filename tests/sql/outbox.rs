//! Rows on their way from a commit to a broker.

use std::collections::BTreeSet;
use std::future::pending;

use futures::future::join_all;
use harness::{BROKER_A, BROKER_B, Call, Fixture, Gate, Stored, code, metric, start, stop};
use rocketmq_actors::{App, AppHandle, BoxError, Config, Handler, Message, Outgoing};
use rocketmq_actors_sqlx::{Database, PublishError, Tx};
use sqlx::Sqlite;

use crate::books::{Books, Kind, book, booking, until_outbox};

on_each_database!(
    a_message_arrives_whole_and_only_after_its_commit,
    a_message_that_can_never_be_sent_is_refused_before_the_commit,
    several_processes_keep_each_keys_order,
    a_refused_row_holds_up_only_its_key_until_it_is_deleted,
    rows_wait_out_a_broken_broker_and_keep_their_order,
    the_rows_of_a_frozen_process_are_taken_over_and_its_late_copies_dropped,
);

/// An app without groups.
async fn relay<DB: Kind>(database: &Database<DB>, fixture: &Fixture) -> AppHandle {
    let config = Config::from_toml("").unwrap().with_name_servers([&fixture.name_server]);
    start(database.attach(App::new(config))).await
}

async fn publish<DB: Kind>(
    database: &Database<DB>,
    messages: impl IntoIterator<Item = Outgoing>,
) -> Vec<String> {
    database.transaction(async |mut tx| tx.publish_all(messages).await).await.unwrap()
}

fn keyed(fixture: &Fixture, key: &str, number: impl ToString) -> Outgoing {
    Outgoing::new(&fixture.topic, number.to_string()).order_key(key)
}

/// The bodies of a key, without the repeats.
fn firsts(stored: &[Stored], key: &str) -> Vec<i64> {
    let mut ids = BTreeSet::new();
    let of_key = stored.iter().filter(|it| it.property("__SHARDINGKEY") == key);
    let firsts = of_key.filter(|it| ids.insert(it.property("UNIQ_KEY")));
    firsts.map(|it| str::from_utf8(&it.body).unwrap().parse().unwrap()).collect()
}

fn is_send(call: &Call) -> bool {
    [code::SEND, code::SEND_BATCH].contains(&call.frame.code)
}

async fn a_message_arrives_whole_and_only_after_its_commit<DB: Kind>() {
    let (fixture, books) = (Fixture::new(4).await, Books::<DB>::create().await);
    let database = books.database().await;
    let (text, body) =
        ("'); DROP TABLE rmqa_outbox; -- ? $1 \\ \0 订单 🧾", Vec::from_iter(0..=255));
    let message =
        Outgoing::new(&fixture.topic, body.clone()).tag("paid").key("7").property("note", text);
    let message = message.queue(fixture.queues[2].clone()).order_key(text);

    // No process runs, as after a crash.
    let mut ids = publish(&database, [message.clone()]).await;
    assert_eq!(database.outbox_status().await.unwrap().depth, 1);
    let app = relay(&database, &fixture).await;
    fixture.until_stored(1).await;
    for commits in [false, true] {
        let mut own = database.pool().begin().await.unwrap();
        let id = database.publish(&mut own, message.clone()).await.unwrap();
        if commits {
            own.commit().await.unwrap();
            ids.push(id);
        }
    }
    books.until_count("rmqa_outbox", 0).await;
    fixture.until_stored(2).await;
    stop(app).await;

    let stored = fixture.referee.read_queues(&fixture.queues[2..3]).await;
    assert_eq!(Vec::from_iter(stored.iter().map(|it| it.property("UNIQ_KEY"))), ids);
    let properties = ["TAGS", "KEYS", "note"].map(|name| stored[1].property(name));
    assert_eq!((properties, &*stored[1].body), (["paid", "7", text], &*body));
}

async fn a_message_that_can_never_be_sent_is_refused_before_the_commit<DB: Kind>() {
    let books = Books::<DB>::create().await;
    let database = books.database().await;
    let good = || Outgoing::new("orders", "x");
    let refusing = database.transaction(async |mut tx| {
        for (message, words) in [
            (Outgoing::new("orders", ""), "the body is empty"),
            (Outgoing::new("or ders", "x"), "use only ASCII"),
            (Outgoing::new("SCHEDULE_TOPIC_XXXX", "x"), "only brokers"),
            (Outgoing::new("orders", vec![0; 4 << 20]), "max_message_size"),
            (good().tag("a || b"), "no consumer could select"),
            (good().delay_level(19), "not a delay level"),
            (good().property("note", "x".repeat(40_000)), "move data to the body"),
        ] {
            let error = tx.publish_all([good(), message]).await.unwrap_err();
            assert!(
                matches!(&error, PublishError::Invalid(text) if text.contains(words)),
                "{error}"
            );
        }
        book::<DB>(&mut tx, 1).await
    });
    refusing.await.unwrap();
    assert_eq!((books.booked().await, books.count("rmqa_outbox").await), (vec![1], 0));
}

async fn several_processes_keep_each_keys_order<DB: Kind>() {
    let (fixture, books) =
        (Fixture::on(&[BROKER_A, BROKER_B], 2).await, Books::<DB>::create().await);
    // They create the tables at the same time.
    let databases = join_all([(); 3].map(|()| books.database())).await;
    let apps = join_all(databases.iter().map(|it| relay(it, &fixture))).await;
    let keys = ["a", "b", "c", "d"];
    let publishing = keys.map(async |key| {
        for step in 0..30 {
            let numbers = (0..20).map(|number| keyed(&fixture, key, step * 20 + number));
            publish(&databases[step % 3], numbers).await;
        }
    });
    join_all(publishing).await;
    books.until_count("rmqa_outbox", 0).await;
    join_all(apps.into_iter().map(stop)).await;
    let all = async || {
        let stored = fixture.referee.read(&fixture.topic).await;
        keys.map(|key| firsts(&stored, key))
    };
    let all = harness::eventually("all", all, |all| all.iter().all(|it| it.len() == 600)).await;
    assert!(all.iter().all(|numbers| numbers.is_sorted()), "{all:?}");
}

async fn a_refused_row_holds_up_only_its_key_until_it_is_deleted<DB: Kind>() {
    let (fixture, books) = (Fixture::new(1).await, Books::<DB>::create().await);
    let prefix = harness::unique("t");
    let database = Database::builder(books.pool()).table_prefix(&prefix).max_message_size(8 << 20);
    let (database, table) = (database.build().await.unwrap(), format!("{prefix}_outbox"));
    // It is more than a broker takes, and does not get smaller by compression.
    let mut huge = vec![0; 5 << 20];
    fastrand::Rng::with_seed(1).fill(&mut huge);
    let huge = Outgoing::new(&fixture.topic, huge).order_key("held");
    let ids = publish(&database, [keyed(&fixture, "held", 0), huge]).await;
    // More rows wait behind it than one scan reads.
    publish(&database, (1..=2000).map(|number| keyed(&fixture, "held", number))).await;
    publish(&database, [keyed(&fixture, "free", 1)]).await;
    let app = relay(&database, &fixture).await;

    let status = until_outbox(&app, |it| (it.depth, it.set_aside) == (2001, 1)).await;
    let reason = status.reason.unwrap();
    assert!(
        reason.contains(&ids[1]) && reason.contains("code 13") && status.age_seconds > 0.0,
        "{reason}"
    );
    let all = app.status().await;
    assert!(all.ready && all.warnings[0].contains(&table), "{all:?}");
    let alerts = include_str!("../../docs/monitoring/alerts.yml");
    let manual = include_str!("../../docs/telemetry.md");
    let names = regex_lite::Regex::new("rocketmq_outbox_[a-z_]+").unwrap();
    let names = BTreeSet::from_iter(names.find_iter(alerts).map(|name| name.as_str()));
    assert_eq!(names.len(), 4);
    for name in names {
        let value = async || metric(name, &[("table", &table)]);
        harness::eventually(name, value, |value| *value > Some(0.0)).await;
        assert!(manual.contains(name), "{name} is not in the manual");
    }
    publish(&database, [keyed(&fixture, "held", 2001), keyed(&fixture, "free", 2)]).await;
    let stored = fixture.until_stored(3).await;
    assert_eq!([firsts(&stored, "held"), firsts(&stored, "free")], [vec![0], vec![1, 2]]);

    books.query(&format!("DELETE FROM {table} WHERE message_id = '{}'", ids[1])).await;
    until_outbox(&app, |it| it.depth == 0 && it.reason.is_none()).await;
    assert_eq!(firsts(&fixture.until_stored(2004).await, "held"), Vec::from_iter(0..=2001));
    stop(app).await;
}

async fn rows_wait_out_a_broken_broker_and_keep_their_order<DB: Kind>() {
    let (fixture, books) = (Fixture::new(2).await, Books::<DB>::create().await);
    let ((relayed, network), database) = (fixture.relayed().await, books.database().await);
    let app = relay(&database, &relayed).await;
    let keys = Vec::from_iter((0..20).map(|key| key.to_string()));
    // The first passes by itself. The second does not, and is tried again all the same.
    for (round, (answer, is_set_aside)) in (0..).zip([(14, false), (16, true)]) {
        network.refuse(&[code::SEND, code::SEND_BATCH], answer, "not now");
        for number in round * 3..round * 3 + 3 {
            publish(&database, keys.iter().map(|key| keyed(&fixture, key, number))).await;
        }
        let status = until_outbox(&app, |it| it.depth == 60 && it.reason.is_some()).await;
        assert_eq!(status.set_aside > 0, is_set_aside, "{status:?}");
        network.intercept(Call::forward);
        until_outbox(&app, |it| it.depth == 0).await;
    }
    stop(app).await;
    let stored = fixture.until_stored(120).await;
    keys.iter().for_each(|key| assert_eq!(firsts(&stored, key), Vec::from_iter(0..6)));
}

async fn the_rows_of_a_frozen_process_are_taken_over_and_its_late_copies_dropped<DB: Kind>() {
    let (fixture, books) = (Fixture::new(1).await, Books::<DB>::create().await);
    let ((relayed, network), [sends, thaws]) =
        (fixture.relayed().await, [(); 2].map(|()| Gate::default()));
    let (has_sent, thaw) = (sends.clone(), thaws.clone());
    network.intercept(async move |call: Call| match is_send(&call) {
        true if has_sent.is_open() => pending().await,
        true => {
            has_sent.open();
            thaw.pass().await;
            call.forward().await
        }
        false => call.forward().await,
    });
    let database = books.database().await;
    publish(&database, (0..3).map(|number| keyed(&fixture, "a", number))).await;
    let patient = Config::from_toml("client.request_timeout = '60s'").unwrap();
    let frozen =
        start(database.attach(App::new(patient.with_name_servers([&relayed.name_server])))).await;
    harness::within("its send", sends.pass()).await;

    publish(&database, [keyed(&fixture, "a", 3)]).await;
    let other = books.start(&fixture, booking::<DB>(), "group.order = 'key'").await;
    books.until_count("booked", 4).await;
    thaws.open();
    fixture.until_committed(7).await;
    join_all([frozen, other].map(stop)).await;
    assert_eq!(books.booked().await, [0, 1, 2, 3]);
}

#[tokio::test]
async fn a_forwarded_message_is_not_taken_for_its_original() {
    let (fixture, books) = (Fixture::new(1).await, Books::<Sqlite>::create().await);
    let producer = fixture.producer().await;
    let handler = Handler::from_fn("book", async move |message: Message, mut tx: Tx<Sqlite>| {
        book::<Sqlite>(&mut tx, message.offset().cast_signed()).await?;
        let copy = Outgoing::new(message.topic(), message.body());
        let copy =
            message.properties().fold(copy, |copy, (name, value)| copy.property(name, value));
        match message.offset() {
            0 => drop(tx.publish(copy).await?),
            1 => drop(producer.send(copy).await?),
            _ => {}
        }
        Ok::<_, BoxError>(())
    });
    let app = books.start(&fixture, handler, "").await;
    publish(&books.database().await, [keyed(&fixture, "a", 0)]).await;
    fixture.until_committed(3).await;
    stop(app).await;
    assert_eq!(books.booked().await, [0, 1, 2]);
}

#[tokio::test]
async fn a_damaged_row_is_set_aside() {
    let (fixture, books) = (Fixture::new(1).await, Books::<Sqlite>::create().await);
    let database = books.database().await;
    publish(&database, (0..3).map(|number| keyed(&fixture, "a", number))).await;
    books.query("UPDATE rmqa_outbox SET headers = x'ff00' WHERE id = 2").await;
    let app = relay(&database, &fixture).await;
    let status = until_outbox(&app, |it| it.set_aside == 1).await;
    assert!(status.depth == 2 && status.reason.unwrap().contains("headers are damaged"));
    stop(app).await;
}

#[tokio::test]
async fn rows_of_version_1_are_sent_in_the_apps_namespace() {
    let (fixture, books) = (Fixture::new(1).await, Books::<Sqlite>::create().await);
    let (database, whole) = (books.database().await, format!("shop%{}", fixture.topic));
    fixture.referee.create_topic(&whole, BROKER_A, 2).await;
    let (topic, columns) =
        (&fixture.topic, "message_id, topic, headers, body, size, lane, created_ms");
    let headers = format!(
        r#"{{"properties":{{"TAGS":"paid"}},"queue":{{"topic":"{topic}","broker":"broker-a","id":1}}}}"#
    );
    books.query(&format!("INSERT INTO rmqa_outbox ({columns}) VALUES ('A1', '{topic}', '{headers}', x'37', 1, 1, 1)")).await;
    let config = Config::from_toml("client.namespace = 'shop'").unwrap();
    let app =
        start(database.attach(App::new(config.with_name_servers([&fixture.name_server])))).await;
    let queues = fixture.referee.queues(&whole).await;
    let read = async || fixture.referee.read_queues(&queues[1..]).await;
    let stored = harness::eventually("the message", read, |all| !all.is_empty()).await;
    stop(app).await;
    let properties = ["UNIQ_KEY", "TAGS", "RMQA_OUTBOX"].map(|name| stored[0].property(name));
    assert_eq!((properties, &*stored[0].body), (["A1", "paid", "1 A1"], &b"7"[..]));
}

#[tokio::test]
async fn keys_on_a_silent_broker_do_not_hold_up_the_others() {
    let (silent, books) = (Fixture::new(1).await, Books::<Sqlite>::create().await);
    let (healthy, database) = (silent.other_topic(&[BROKER_B], 1).await, books.database().await);
    let (relayed, network) = silent.relayed().await;
    network.intercept(async |call: Call| match is_send(&call) && call.server == BROKER_A {
        true => pending().await,
        false => call.forward().await,
    });
    publish(&database, (0..600).map(|key| keyed(&silent, &key.to_string(), 0))).await;
    publish(&database, [keyed(&healthy, "a", 0)]).await;
    let patient = Config::from_toml("client.request_timeout = '1h'").unwrap();
    let app =
        start(database.attach(App::new(patient.with_name_servers([&relayed.name_server])))).await;
    healthy.until_stored(1).await;
    stop(app).await;
    assert_eq!(books.count("rmqa_outbox").await, 600);
}

#[tokio::test]
async fn a_failure_is_recorded_although_another_process_has_taken_the_row_over() {
    let (fixture, books) = (Fixture::new(1).await, Books::<Sqlite>::create().await);
    let ((relayed, network), database) = (fixture.relayed().await, books.database().await);
    let may_fail = Gate::default();
    let gate = may_fail.clone();
    network.intercept(async move |call: Call| {
        if !is_send(&call) {
            return call.forward().await;
        }
        gate.pass().await;
        call.answer(13, "too late")
    });
    publish(&database, [keyed(&fixture, "a", 0)]).await;
    let app = relay(&database, &relayed).await;
    network.requests.find("the send", |it| it.frame.code == code::SEND).await;
    books.query("UPDATE rmqa_outbox SET claimed_by = 1, claimed_until_ms = 1 << 60").await;
    may_fail.open();
    until_outbox(&app, |it| it.set_aside == 1).await;
    stop(app).await;
}
