//! Topics that have a message type, which only the proxy checks.

use std::env;
use std::time::Duration;

use harness::{BROKER_A, Fixture, Frame, is_version_4, unique};
use rocketmq_actors::{Admin, Outgoing, Resolution, SendError, TopicType};

const UPDATE_BROKER_CONFIG: i16 = 25;
const TOPIC_CONFIG: i16 = 351;

pub fn is_behind_proxy() -> bool {
    env::var("RMQA_TEST_PROXY").is_ok()
}

/// It goes past any proxy, which cannot create topics.
async fn admin(fixture: &Fixture) -> Admin {
    Admin::connect(&fixture.past_proxy().config("")).await.unwrap()
}

/// A topic of this type, with one queue on each broker.
pub async fn typed(topic_type: TopicType) -> Fixture {
    let mut fixture = Fixture::on(&[], 1).await;
    fixture.topic = unique("typed");
    admin(&fixture).await.create_topic_of_type(&fixture.topic, 1, topic_type).await.unwrap();
    fixture.queues = fixture.referee.queues(&fixture.topic).await;
    fixture
}

/// Changes the settings of a running broker. Each line is `key=value`.
pub async fn configure(fixture: &Fixture, broker: &str, settings: &'static str) {
    fixture.referee.demand(broker, Frame::new(UPDATE_BROKER_CONFIG).with_body(settings)).await;
}

#[tokio::test]
async fn a_topic_keeps_the_type_that_it_was_created_with() {
    let fixture = typed(TopicType::Fifo).await;
    let (admin, topic) = (admin(&fixture).await, &fixture.topic);
    admin.create_topic_of_type(topic, 2, TopicType::Fifo).await.unwrap();
    admin.create_topic(topic, 3).await.unwrap();
    let changed = admin.create_topic_of_type(topic, 3, TopicType::Delay).await;
    assert_eq!(fixture.referee.queues(topic).await.len(), 6);
    if is_version_4() {
        return changed.expect("4.9 has no types");
    }
    let text = changed.unwrap_err().to_string();
    assert!(text.contains("\"FIFO\"") && text.contains("+message.type=DELAY"), "{text}");
    let settings = Frame::new(TOPIC_CONFIG).with("topic", topic);
    let settings = fixture.referee.demand(BROKER_A, settings).await.json();
    assert_eq!(settings["attributes"]["message.type"], "FIFO");
}

#[tokio::test]
async fn a_batch_with_order_keys_goes_to_a_fifo_topic_and_each_message_keeps_its_key() {
    let fixture = typed(TopicType::Fifo).await;
    let keys = ["a", "b", "c", "a", "b", "c"];
    let batch = keys.map(|key| Outgoing::new(&fixture.topic, key).order_key(key));
    fixture.producer().await.send_batch(batch).await.unwrap();
    for message in fixture.until_stored(keys.len()).await {
        assert_eq!(message.property("__SHARDINGKEY").as_bytes(), message.body);
    }
}

#[tokio::test]
async fn only_the_proxy_refuses_a_message_of_another_type_and_the_error_names_both() {
    let fixture = typed(TopicType::Normal).await;
    let (producer, topic) = (fixture.producer().await, &fixture.topic);
    let check = async |_| Ok(Resolution::Rollback);
    let transactional = producer.transactional(&fixture.group, [topic], check).await.unwrap();
    let message = || Outgoing::new(topic, "x");
    let begun = match transactional.begin(message()).await {
        Ok(transaction) => Ok(_ = transaction.rollback().await),
        Err(error) => Err(error),
    };
    let mut results = vec![
        ("TRANSACTION", begun),
        ("FIFO", producer.send(message().order_key("k")).await.map(drop)),
        ("DELAY", producer.send(message().delay_level(1)).await.map(drop)),
    ];
    if !is_version_4() {
        results.push(("DELAY", producer.send(message().delay(Duration::ZERO)).await.map(drop)));
    }
    if is_behind_proxy() {
        let error = producer.send(Outgoing::new(unique("missing"), "x")).await.unwrap_err();
        assert!(error.to_string().contains("does not exist"), "{error}");
    }
    for (needed, result) in results {
        if !is_behind_proxy() {
            result.unwrap();
            continue;
        }
        let Err(SendError::Request(error)) = result else { panic!("{result:?}") };
        for words in ["is NORMAL", &format!("+message.type={needed}"), "enableTopicMessageType"] {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
