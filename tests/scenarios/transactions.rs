//! Transactional sends, and the checks that settle those without an end.
//!
//! A real cluster needs the short intervals that `tests/real-broker` sets.

use std::env;

use harness::{BROKER_A, BROKER_B, Fixture, Journal, Stored, eventually};
use rocketmq_actors::{
    Message, Outgoing, Resolution, TopicType, TransactionEnd, TransactionalProducer,
};

use crate::topic_types::{configure, is_behind_proxy, typed};

async fn fixture() -> Fixture {
    let fixture = typed(TopicType::Transaction).await;
    for broker in [BROKER_A, BROKER_B].iter().filter(|_| env::var("RMQA_TEST_NAME_SERVER").is_err())
    {
        let settings =
            "transactionTimeOut=100\ntransactionCheckInterval=100\ntransactionCheckMax=999";
        configure(&fixture, broker, settings).await;
    }
    fixture
}

/// Its check goes by the body's first word.
async fn member(fixture: &Fixture, asked: &Journal<Message>) -> TransactionalProducer {
    let asked = asked.clone();
    let check = async move |message: Message| {
        asked.push(message.clone());
        let times = asked.matching(|it| it.id() == message.id()).len();
        match (message.body().split(|byte| *byte == b' ').next().unwrap(), times) {
            (b"undone", _) => Ok(Resolution::Rollback),
            (b"shaky", 1) => panic!("the check has a bug"),
            (b"shaky", 2) => Err("the database is down".into()),
            (b"shaky", 3) => Ok(Resolution::Unknown),
            _ => Ok(Resolution::Commit),
        }
    };
    let producer = fixture.producer().await;
    producer.transactional(&fixture.group, [&fixture.topic], check).await.unwrap()
}

fn message(fixture: &Fixture, body: &str) -> Outgoing {
    Outgoing::new(&fixture.topic, body).queue(fixture.queues[0].clone())
}

fn ids(stored: &[Stored]) -> Vec<&str> {
    let mut ids = Vec::from_iter(stored.iter().map(|it| it.property("UNIQ_KEY")));
    ids.sort_unstable();
    if is_behind_proxy() {
        // It confirms no commit, so a check that crosses one has to be answered with another.
        ids.dedup();
    }
    ids
}

/// Leaves a transaction to its check, and waits for it and for the `expected` ids. The broker
/// checks in order, so it has then dealt with everything before, and nothing else may be there.
async fn assert_delivered(fixture: &Fixture, member: &TransactionalProducer, expected: &[String]) {
    let marker = member.begin(message(fixture, "marker")).await.unwrap().id().to_owned();
    let read = async || fixture.referee.read(&fixture.topic).await;
    let has_all =
        |all: &Vec<_>| expected.iter().chain([&marker]).all(|id| ids(all).contains(&&**id));
    let mut stored = eventually("the marker and the commits", read, has_all).await;
    stored.retain(|it| it.body != "marker");
    assert_eq!(ids(&stored), expected);
}

#[tokio::test]
async fn only_a_commit_delivers_and_it_does_so_once_even_if_checks_came_during_the_work() {
    let (fixture, asked) = (fixture().await, Journal::default());
    let member = member(&fixture, &asked).await;
    let quick = member.begin(message(&fixture, "quick")).await.unwrap();
    let mut expected = vec![quick.id().to_owned()];
    let end =
        if is_behind_proxy() { TransactionEnd::LeftToCheck } else { TransactionEnd::Confirmed };
    assert_eq!(quick.commit().await, end);
    assert_eq!(member.begin(message(&fixture, "undone")).await.unwrap().rollback().await, end);

    let slow = member.begin(message(&fixture, "slow")).await.unwrap();
    let failing = member.begin(message(&fixture, "undone slowly")).await.unwrap();
    assert_delivered(&fixture, &member, &expected).await;
    assert!(asked.all().iter().all(|it| ![slow.id(), failing.id()].contains(&it.id())));

    expected.push(slow.id().to_owned());
    assert_eq!((slow.commit().await, failing.rollback().await), (end, end));
    assert_delivered(&fixture, &member, &expected).await;
}

#[tokio::test]
async fn a_new_process_that_sends_nothing_settles_what_the_last_one_left_open() {
    let (fixture, asked) = (fixture().await, Journal::default());
    let large = format!("done {}", "x".repeat(10_000));
    // So a proxy has never seen the group send.
    let (first, mut open) = (member(&fixture.past_proxy(), &Journal::default()).await, Vec::new());
    for (body, queue) in [("undone", 0), (&*large, 1), ("shaky", 0)] {
        let message = message(&fixture, body).tag("paid").queue(fixture.queues[queue].clone());
        open.push(first.begin(message).await.unwrap());
    }
    let expected = Vec::from_iter(open[1..].iter().map(|it| it.id().to_owned()));
    drop((first, open));

    let _second = member(&fixture, &asked).await;
    let read = async || fixture.referee.read(&fixture.topic).await;
    assert_eq!(ids(&eventually("two commits", read, |all| ids(all).len() >= 2).await), expected);
    let checked = asked.find("the large one", |it| it.id() == expected[0]).await;
    assert_eq!((checked.topic(), checked.tag()), (&*fixture.topic, Some("paid")));
    assert_eq!(checked.body(), large.as_bytes());
    for reason in ["has a bug", "the database is down", "does not know yet"] {
        fixture.logs().find(reason, |log| log.warns_of(reason)).await;
    }
}
