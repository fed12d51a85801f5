//! What the producer stores, as the referee reads it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use harness::{BROKER_A, BROKER_B, Fixture, code, unique};
use rocketmq_actors::{Admin, Outgoing};

#[tokio::test]
async fn a_message_is_stored_with_its_id_tag_keys_and_properties() {
    let fixture = Fixture::new(1).await;
    let message = Outgoing::new(&fixture.topic, "order").tag("已付").key("a").key("b");
    let receipt = fixture.producer().await.send(message.property("region", "eu")).await.unwrap();

    let stored = fixture.until_stored(1).await.remove(0);
    assert_eq!((receipt.queue(), receipt.offset()), (&fixture.queues[0], stored.offset));
    assert_eq!(stored.body, "order");
    let properties = ["UNIQ_KEY", "TAGS", "KEYS", "region"].map(|name| stored.property(name));
    assert_eq!(properties, [receipt.id(), "已付", "a b", "eu"]);
}

#[tokio::test]
async fn messages_with_one_order_key_stay_in_one_queue_and_in_order() {
    let fixture = Fixture::on(&[BROKER_A, BROKER_B], 2).await;
    let message =
        |n: usize| Outgoing::new(&fixture.topic, n.to_string()).order_key((n % 8).to_string());
    let receipts = fixture.producer().await.send_batch((0..80).map(message)).await.unwrap();

    let stored = fixture.until_stored(80).await;
    for key in 0..8 {
        let queues: BTreeSet<_> = receipts[key..].iter().step_by(8).map(|r| r.queue()).collect();
        assert_eq!(queues.len(), 1);
        let own =
            stored.iter().filter(|message| message.property("__SHARDINGKEY") == key.to_string());
        let expected = (key..80).step_by(8).map(|n| n.to_string());
        assert_eq!(
            Vec::from_iter(own.map(|message| &message.body[..])),
            Vec::from_iter(expected.map(String::into_bytes))
        );
    }
}

#[tokio::test]
async fn a_delayed_message_appears_after_its_level() {
    let fixture = Fixture::new(1).await;
    let producer = fixture.producer().await;
    let sent = Instant::now();
    producer.send(Outgoing::new(&fixture.topic, "later").delay_level(1)).await.unwrap();

    assert_eq!(fixture.until_stored(1).await[0].body, "later");
    assert!(sent.elapsed() > Duration::from_millis(900), "it came after {:?}", sent.elapsed());
}

#[tokio::test]
async fn a_send_that_one_broker_refuses_goes_to_the_other() {
    let (fixture, relay) = Fixture::on(&[BROKER_A, BROKER_B], 1).await.relayed().await;
    relay.intercept(async |call| match (call.frame.code, call.server.as_str()) {
        (code::SEND, BROKER_A) => call.answer(14, "the disk is full"),
        _ => call.forward().await,
    });
    let producer = fixture.producer().await;

    for _ in 0..4 {
        let receipt = producer.send(Outgoing::new(&fixture.topic, "order")).await.unwrap();
        assert_eq!(receipt.queue().broker(), BROKER_B);
    }
    assert!(relay.sent(code::SEND).iter().any(|request| request.server == BROKER_A));
    assert_eq!(fixture.until_stored(4).await.len(), 4);
}

#[tokio::test]
async fn a_new_topic_gets_its_queues_on_every_broker() {
    let (fixture, topic) = (Fixture::new(1).await, unique("topic"));
    let admin = Admin::connect(&fixture.config("")).await.unwrap();
    admin.create_topic(&topic, 3).await.unwrap();

    let queues = fixture.referee.queues(&topic).await;
    let brokers = Vec::from_iter(queues.iter().map(|queue| queue.broker()));
    assert_eq!(brokers, [[BROKER_A; 3], [BROKER_B; 3]].concat());
}
