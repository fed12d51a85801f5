use std::collections::BTreeMap;

use proptest::prelude::*;
use rocketmq_actors_syntax::TagExpression;
use serde_json::{Value, json};

use super::{damaged, seeded};
use crate::MessageQueue;
use crate::protocol::*;

const RESET: &str = r#"{"offsetTable":{{"brokerName":"a","queueId":0,"topic":"T"}:5,{"brokerName":"a","queueId":1,"topic":"T"}:-1}}"#;

fn queue(broker: &str, id: u32) -> MessageQueue {
    MessageQueue::new("T", broker, id)
}

/// Each broker is a name, the id of its one server, its queue count and its permissions.
fn route(brokers: &[(&str, i64, i32, i32)]) -> TopicRoute {
    let mut route = TopicRoute::default();
    for &(name, id, count, perm) in brokers {
        route.broker_datas.push(BrokerData {
            broker_name: name.into(),
            broker_addrs: [(id, "127.0.0.1:10911".into())].into(),
            ..BrokerData::default()
        });
        route.queue_datas.push(QueueData {
            broker_name: name.into(),
            read_queue_nums: count,
            write_queue_nums: count,
            perm,
            topic_sys_flag: 0,
        });
    }
    route
}

#[test]
fn integer_keys_may_be_bare_or_quoted() {
    let table: std::collections::BTreeMap<i32, i64> =
        json::parse(br#"{0:5, "1":6,-1:7, 2 :-1}"#).unwrap();
    assert_eq!(table, [(0, 5), (1, 6), (-1, 7), (2, -1)].into());
}

#[test]
fn a_map_of_queues_is_read_and_written_with_object_keys() {
    let table = OffsetTable { offsets: [(queue("a", 0), 5), (queue("a", 1), -1)].into() };
    assert_eq!(json::write(&table), RESET);
    assert_eq!(json::parse(RESET.as_bytes()), Ok(table.clone()));
    assert_eq!(json::parse(RESET.replace('{', "{\n\t").as_bytes()), Ok(table));
}

#[test]
fn text_and_lists_that_look_like_keys_are_left_alone() {
    let value = json!({"text": "{0:1,{\"a\":\\}:2}", "list": [1, {"a": 2}, -3, [4, {}]]});
    assert_eq!(json::parse(value.to_string().as_bytes()), Ok(value));
}

#[test]
fn deep_nesting_is_refused_without_recursion() {
    for opening in ["[", "{\"a\":", "{"] {
        assert!(json::parse::<Value>(opening.repeat(100_000).as_bytes()).is_err());
    }
}

#[test]
fn a_reply_without_its_table_is_not_taken_for_an_empty_one() {
    assert!(json::parse::<OffsetTable>(b"{}").is_err());
    assert!(json::parse::<ConsumerList>(b"{}").is_err());
    assert!(json::parse::<TopicRoute>(b"{}").is_err());
}

#[test]
fn a_queue_without_a_master_is_read_but_not_written() {
    let route = route(&[("d", 0, 1, 2), ("c", 0, 1, 4), ("b", 1, 1, 6), ("a", 0, 2, 6)]);
    let (a0, a1) = (queue("a", 0), queue("a", 1));
    assert_eq!(route.readable_queues("T"), [a0.clone(), a1.clone(), queue("b", 0), queue("c", 0)]);
    assert_eq!(route.writable_queues("T"), [a0, a1, queue("d", 0)]);
}

#[test]
fn an_ordered_topics_setting_replaces_the_writable_queues() {
    let route = TopicRoute { order_topic_conf: Some("b:1;a:1".into()), ..route(&[("a", 0, 4, 6)]) };
    assert_eq!(route.writable_queues("T"), [queue("a", 0), queue("b", 0)]);
}

#[test]
fn absurd_queue_counts_are_bounded() {
    let route = route(&[("a", 0, -1, 6), ("b", 0, i32::MAX, 6), ("c", 0, i32::MAX, 6)]);
    assert_eq!(route.readable_queues("T").len(), MAX_QUEUES);
}

#[test]
fn routes_are_equal_whatever_their_order() {
    let (a, b) = (("a", 0, 4, 6), ("b", 0, 4, 6));
    assert_eq!(route(&[a, b]), route(&[b, a]));
    assert_ne!(route(&[a, b]), route(&[a, ("b", 0, 8, 6)]));
    assert_ne!(route(&[a, b]), route(&[a, ("b", 1, 4, 6)]));
}

#[test]
fn the_broker_with_the_latest_epoch_hosts_a_static_topics_queue() {
    let route = |mappings: &str| {
        let body = format!(
            r#"{{"brokerDatas":[],"queueDatas":[],"topicQueueMappingByBroker":{{{mappings}}}}}"#
        );
        json::parse::<TopicRoute>(body.as_bytes()).unwrap()
    };
    let stale =
        route(r#""b":{"currIdMap":{0:0,1:1},"epoch":1,"scope":"__global__","totalQueues":3}"#);
    let fresh = route(r#""a":{"currIdMap":{1:0},"epoch":2,"scope":"__global__","totalQueues":3}"#);
    let merged = stale.merge(fresh);
    let queues = merged.readable_queues("t");
    assert_eq!(queues[2].to_string(), "t/__syslo__global__/2");
    let hosts = Vec::from_iter(queues.iter().map(|queue| merged.host_of(queue)));
    assert_eq!(hosts, [Some("b"), Some("a"), None]);
    assert_eq!(merged.writable_queues("t"), queues);
}

#[test]
fn only_a_mapping_with_entries_makes_a_topic_static() {
    let is_static = |mapping: &str| {
        let body = format!(
            r#"{{"brokerDatas":[],"queueDatas":[],"topicQueueMappingByBroker":{mapping}}}"#
        );
        json::parse::<TopicRoute>(body.as_bytes()).unwrap().is_static()
    };
    assert!(is_static(r#"{"a":{"currIdMap":{0:0}}}"#));
    assert!(!is_static("{}") && !is_static("null"));
}

#[test]
fn tag_codes_are_javas_string_hashes() {
    let codes = ["TagA", "order-created", "Aa", "BB", "😀"].map(tag_code);
    assert_eq!(codes, [2_598_919, -392_709_271, 2112, 2112, 0xD83D * 31 + 0xDE00]);
}

#[test]
fn a_heartbeat_has_javas_field_names() {
    let subscriptions = vec![Subscription::tags("T", &TagExpression::parse("TagA").unwrap(), 9)];
    let consumer = ConsumerData { group: "g".into(), subscriptions, ..ConsumerData::default() };
    let heartbeat =
        Heartbeat { client_id: "me".into(), producers: vec![], consumers: vec![consumer] };
    let expected = json!({"clientID": "me", "producerDataSet": [], "consumerDataSet": [{
        "groupName": "g", "consumeType": "CONSUME_PASSIVELY", "messageModel": "CLUSTERING",
        "consumeFromWhere": "CONSUME_FROM_LAST_OFFSET",
        "subscriptionDataSet": [{"topic": "T", "subString": "TagA", "expressionType": "TAG",
            "tagsSet": ["TagA"], "codeSet": [2_598_919], "subVersion": 9}],
    }]});
    assert_eq!(json::parse(&json::write(&heartbeat)), Ok(expected));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn queues_with_any_names_survive_as_keys(
        entries in prop::collection::vec((r#"[{}"\\:,0a\n杭]{0,6}"#, any::<u32>(), any::<i64>()), 0..4),
    ) {
        let offsets: BTreeMap<_, _> =
            entries.iter().map(|(broker, id, offset)| (queue(broker, *id), *offset)).collect();
        let status = GroupStatus { members: [("me".into(), MemberOffsets(offsets))].into() };
        prop_assert_eq!(json::parse(&json::write(&status)), Ok(status));
    }

    #[test]
    fn a_damaged_body_is_read_or_refused_in_printable_words(
        body in prop_oneof![
            damaged(RESET.into()),
            r#"[{}\[\]"\\:,0\-\n]{0,20}"#.prop_map(String::into_bytes),
        ],
    ) {
        match json::parse::<OffsetTable>(&body) {
            Ok(table) => prop_assert!(table.offsets.len() <= 2),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}

#[test]
fn merged_routes_have_every_broker_and_the_first_master_that_is_named() {
    let route = |brokers: &[(&str, i64, &str)]| TopicRoute {
        broker_datas: Vec::from_iter(brokers.iter().map(|(name, id, address)| BrokerData {
            broker_name: (*name).into(),
            broker_addrs: [(*id, (*address).into())].into(),
            ..BrokerData::default()
        })),
        ..TopicRoute::default()
    };
    let first = route(&[("a", 1, "replica"), ("b", 0, "first")]);
    let second = route(&[("a", 0, "master"), ("b", 0, "second"), ("c", 0, "only")]);
    assert_eq!(
        first.merge(second),
        route(&[("a", 0, "master"), ("b", 0, "first"), ("c", 0, "only")])
    );
}
