//! What the producer stores, as the referee reads it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use harness::{BROKER_A, BROKER_B, Call, Fixture, Frame, NAME_SERVER, code, eventually, unique};
use rocketmq_actors::{Admin, MessageQueue, Outgoing, Producer};
use serde_json::{Value, json};

use crate::name_servers::without;

const PUT_VALUE: i16 = 100;
const ALL_TOPIC_CONFIGS: i16 = 21;

/// The queue of each of four keys, or `None` where the send fails.
pub async fn queues_of_keys(producer: &Producer, topic: &str) -> Vec<Option<MessageQueue>> {
    let mut queues = Vec::new();
    // Their hashes are 48 to 51.
    for key in ["0", "1", "2", "3"] {
        let sent = producer.send(Outgoing::new(topic, key).order_key(key)).await;
        if let Err(error) = &sent {
            assert!(error.to_string().contains(BROKER_B), "{error}");
        }
        queues.push(sent.ok().map(|receipt| receipt.queue().clone()));
    }
    queues
}

/// Changes a topic as `mqadmin updateTopic` does, and waits until the route shows it.
async fn update_topic(fixture: &Fixture, broker: &str, fields: &[(&str, &str)]) {
    let usual = [("readQueueNums", "2"), ("writeQueueNums", "2"), ("perm", "6")];
    let request = (Frame::new(code::CREATE_TOPIC).with("topic", &fixture.topic))
        .with("defaultTopic", "TBW102")
        .with("topicFilterType", "SINGLE_TAG")
        .with("order", false);
    let request =
        usual.iter().chain(fields).fold(request, |it, (name, value)| it.with(name, value));
    fixture.referee.demand(broker, request.clone()).await;
    let ask = Frame::new(code::ROUTE).with("topic", &fixture.topic);
    let route = async || fixture.referee.ask(NAME_SERVER, ask.clone()).await;
    let is_updated = |data: &Value| {
        data["brokerName"] == broker
            && usual.iter().all(|(name, _)| data[name] == request.number(name))
    };
    let shows_it = |route: &Frame| {
        route.code == 0 && route.json()["queueDatas"].as_array().unwrap().iter().any(is_updated)
    };
    eventually("the route", route, shows_it).await;
}

async fn topic_settings(fixture: &Fixture, broker: &str) -> Value {
    let all = fixture.referee.demand(broker, Frame::new(ALL_TOPIC_CONFIGS)).await;
    all.json()["topicConfigTable"][&fixture.topic].take()
}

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

#[tokio::test]
async fn a_key_keeps_its_queue_while_a_master_is_down_until_an_operator_removes_the_broker() {
    let (fixture, relay) = Fixture::on(&[BROKER_A, BROKER_B], 2).await.relayed().await;
    let (topic, config) = (&fixture.topic, fixture.config("client.route_interval = '100ms'"));
    let producer = Producer::connect(&config).await.unwrap();
    let usual = queues_of_keys(&producer, topic).await;
    assert_eq!(usual, Vec::from_iter(fixture.queues.iter().cloned().map(Some)));

    relay.intercept(async |call: Call| match call.server.as_str() {
        BROKER_B => call.answer(14, "broker-b is shutting down"),
        _ => without(&[BROKER_B], call).await,
    });
    let newcomer = Producer::connect(&config).await.unwrap();
    for producer in [&producer, &newcomer] {
        let expected = [usual[0].clone(), usual[1].clone(), None, None];
        assert_eq!(queues_of_keys(producer, topic).await, expected);
        producer.send(Outgoing::new(topic, "no key")).await.unwrap();
    }

    let removal = (Frame::new(PUT_VALUE).with("namespace", "RMQA_KEY_QUEUES_V1"))
        .with("key", topic)
        .with("value", "broker-a:2");
    fixture.referee.demand(NAME_SERVER, removal).await;
    for producer in [&producer, &newcomer] {
        let sent = async || queues_of_keys(producer, topic).await;
        eventually("the keys to move", sent, |all| all.iter().all(Option::is_some)).await;
    }
}

#[tokio::test]
async fn a_key_keeps_its_queue_on_a_read_only_broker_until_that_has_no_write_queues() {
    let fixture = Fixture::on(&[BROKER_A, BROKER_B], 2).await;
    let [first, second] = [0, 1].map(|index| Some(fixture.queues[index].clone()));
    update_topic(&fixture, BROKER_B, &[("perm", "4")]).await;
    let queues = queues_of_keys(&fixture.producer().await, &fixture.topic).await;
    assert_eq!(queues, [first.clone(), second.clone(), None, None]);

    update_topic(&fixture, BROKER_B, &[("writeQueueNums", "0")]).await;
    let queues = queues_of_keys(&fixture.producer().await, &fixture.topic).await;
    assert_eq!(queues, [first.clone(), second.clone(), first, second]);
}

#[tokio::test]
async fn a_message_that_is_not_flushed_or_replicated_is_an_error_and_is_not_sent_twice() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let producer = fixture.producer().await;
    for (answer, cause) in [(10, "disk"), (11, "replica"), (12, "replica")] {
        relay.intercept(async move |call: Call| {
            let is_send = matches!(call.frame.code, code::SEND | code::SEND_BATCH);
            let mut reply = call.forward().await?;
            reply.code = if is_send { answer } else { reply.code };
            Some(reply)
        });
        let message = Outgoing::new(&fixture.topic, "order");
        let error = producer.send(message.clone()).await.unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains(&fixture.queues[0].to_string()), "{error}");
        let error = producer.send_batch([message.clone(), message]).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let ran = fixture.rmqa("send TOPIC order").await;
    assert!(ran.code == 1 && ran.errors.contains("replica"), "{ran:?}");
    assert_eq!(fixture.until_stored(10).await.len(), 10);
}

#[tokio::test]
async fn adding_queues_keeps_a_topics_other_settings_and_gives_them_to_a_new_broker() {
    let mut fixture = Fixture::new(1).await;
    fixture.topic = unique("topic");
    let settings = [
        ("perm", "4"),
        ("order", "true"),
        ("topicSysFlag", "1"),
        ("topicFilterType", "MULTI_TAG"),
        ("attributes", "+cleanup.policy=COMPACTION"),
    ];
    update_topic(&fixture, BROKER_A, &settings).await;
    let mut expected = topic_settings(&fixture, BROKER_A).await;
    (expected["readQueueNums"], expected["writeQueueNums"]) = (json!(3), json!(3));
    fixture.rmqa("topic create TOPIC --queues 3").await.text();
    assert_eq!(topic_settings(&fixture, BROKER_A).await, expected);
    assert_eq!(topic_settings(&fixture, BROKER_B).await, expected);

    // Queues that an operator has closed to producers stay closed, and open ones stay open.
    for (broker, writes) in [(BROKER_A, "0"), (BROKER_B, "6")] {
        update_topic(&fixture, broker, &[("readQueueNums", "3"), ("writeQueueNums", writes)]).await;
    }
    fixture.rmqa("topic create TOPIC --queues 4").await.text();
    for (broker, writes) in [(BROKER_A, 0), (BROKER_B, 6)] {
        let settings = topic_settings(&fixture, broker).await;
        assert_eq!([&settings["readQueueNums"], &settings["writeQueueNums"]], [4, writes]);
    }
}
