//! Requests, and the handlers that reply to them.

use std::time::Duration;

use futures::future::try_join_all;
use harness::{BROKER_A, BROKER_B, DEADLINE, Fixture, Gate, Journal, start, stop};
use rocketmq_actors::{
    App, Message, Outgoing, Reply, Resolution, SendError, StartError, State, consumer, handlers,
};

use crate::topic_types::is_behind_proxy;

#[derive(Clone, Default)]
pub struct Desk {
    calls: Journal<String>,
    gate: Gate,
}

/// Replies with the body in upper case, less any dashes.
#[consumer(topic = "questions", retry(attempts = 2, backoff = "1s"))]
async fn shout(
    message: Message,
    body: String,
    State(desk): State<Desk>,
) -> Result<Reply, &'static str> {
    desk.calls.push(body.clone());
    match (&*body, message.attempt()) {
        ("again", 1) => return Err("not yet"),
        ("late", _) => desk.gate.pass().await,
        _ => {}
    }
    Ok(Reply::new(body.to_uppercase().replace('-', "")).property("by", "rust"))
}

pub fn app(fixture: &Fixture, desk: &Desk) -> App {
    let config = fixture.config("group.handlers = ['shout']");
    App::new(config).state(desk.clone()).handlers(handlers![shout])
}

/// True if the cluster is behind a proxy, where both sides must fail at once.
pub async fn is_refused_by_the_proxy(fixture: &Fixture) -> bool {
    if is_behind_proxy() {
        let started = app(fixture, &Desk::default()).start().await.map(drop);
        let Err(StartError::Unsupported(text)) = &started else { panic!("{started:?}") };
        assert!(text.contains("\"shout\"") && text.contains("client.name_servers"), "{text}");
        let asked =
            fixture.producer().await.request(Outgoing::new(&fixture.topic, "x"), DEADLINE).await;
        assert!(matches!(asked, Err(SendError::Unsupported(_))), "{asked:?}");
        assert!(fixture.referee.read(&fixture.topic).await.is_empty());
    }
    is_behind_proxy()
}

#[tokio::test]
async fn each_request_gets_its_own_reply() {
    let (fixture, desk) = (Fixture::on(&[BROKER_A, BROKER_B], 1).await, Desk::default());
    if is_refused_by_the_proxy(&fixture).await {
        return;
    }
    let (app, producer) = (start(app(&fixture, &desk)).await, fixture.producer().await);
    let ask =
        async |body: &str| producer.request(Outgoing::new(&fixture.topic, body), DEADLINE).await;
    let mut bodies = Vec::from_iter((0..20).map(|n| format!("q{n}")));
    bodies.extend(["again".to_owned(), "-".to_owned(), "large".repeat(10_000)]);
    let replies = try_join_all(bodies.iter().map(|body| ask(body))).await.unwrap();
    for (body, reply) in bodies.iter().zip(replies) {
        assert_eq!(reply.body(), body.to_uppercase().replace('-', "").as_bytes());
        assert_eq!(reply.property("by"), Some("rust"));
    }

    // A broker that sees the client leave any producer group forgets where its replies go.
    let check = async |_| Ok(Resolution::Unknown);
    drop(producer.transactional("left", [&fixture.topic], check).await.unwrap());
    for _ in &fixture.queues {
        assert_eq!(ask("still").await.unwrap().body(), b"STILL");
    }
    stop(app).await;
    assert_eq!(fixture.metric("replies_total", &[("result", "delivered")]), Some(25.0));
    assert_eq!(desk.calls.size(), 26);
}

#[tokio::test]
async fn a_reply_that_reaches_nobody_is_reported_and_the_work_is_not_repeated() {
    let (fixture, desk) = (Fixture::new(1).await, Desk::default());
    if is_refused_by_the_proxy(&fixture).await {
        return;
    }
    let (app, producer) = (start(app(&fixture, &desk)).await, fixture.producer().await);
    fixture.publish(["plain"]).await;
    fixture.until_metric("replies_total", &[("result", "no_request")], 1.0).await;
    fixture.logs().find("a warning", |log| log.warns_of("is no request")).await;

    let late = Outgoing::new(&fixture.topic, "late");
    tokio::select! {
        ended = producer.request(late, DEADLINE) => panic!("{ended:?}"),
        _ = desk.calls.count(2) => {}
    }
    let unread = fixture.other_topic(&[BROKER_A], 1).await.topic;
    let error = producer.request(Outgoing::new(unread, "x"), Duration::from_millis(300)).await;
    assert!(matches!(&error, Err(it @ SendError::NoReply { .. }) if it.is_timeout()), "{error:?}");
    let missing = producer.request(Outgoing::new(harness::unique("missing"), "x"), DEADLINE).await;
    assert!(matches!(missing, Err(SendError::NoQueue(_))), "{missing:?}");

    drop(producer);
    desk.gate.open();
    fixture.until_metric("replies_total", &[("result", "asker_gone")], 1.0).await;
    fixture.until_committed(2).await;
    stop(app).await;
    assert_eq!(desk.calls.all(), ["plain", "late"]);
}
