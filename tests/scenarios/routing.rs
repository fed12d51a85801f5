//! Which handler gets which message.

use std::collections::BTreeSet;

use harness::{
    BROKER_A, Behaviour, Draft, Fixture, Recorder, Request, bodies, code, numbers, stop,
};
use rocketmq_actors::Outcome;
use serde_json::json;

fn tagged(tag: &str) -> Draft {
    Draft::from(tag).tag(tag)
}

#[tokio::test]
async fn tags_match_whole_and_exactly_even_where_their_hashes_collide() {
    let fixture = Fixture::new(1).await;
    let long = "long-".repeat(30);
    let seen = Recorder::default();
    let app =
        fixture.start(&seen, &format!("handlers.record.tag = 'Aa || 订单😀 || {long}'")).await;

    let others = ["BB", "aa", "A", "AaAa", "订单", &long[1..]].map(tagged);
    fixture.publish(["Aa", "订单😀", &long].map(tagged)).await;
    fixture.publish(others.into_iter().chain([Draft::from("untagged")])).await;
    fixture.publish([tagged("Aa")]).await;
    fixture.until_committed(11).await;
    stop(app).await;
    assert_eq!(bodies(&seen.began.all()), ["Aa", "Aa", &long, "订单😀"]);
    assert!(fixture.dead_letters(0).await.is_empty());
}

#[tokio::test]
async fn two_handlers_share_one_merged_subscription_and_each_get_their_own_tags() {
    let fixture = Fixture::new(2).await;
    let seen = Recorder::default();
    let settings = "
        group.handlers = ['record', 'record_other']
        handlers.record.tag = 'Aa'
        handlers.record_other.tag = 'BB || TagA'";
    let app = fixture.start(&seen, settings).await;

    let subscriptions = fixture.referee.subscriptions(&fixture.group, BROKER_A).await;
    let set = |name: &str| {
        let mut items = subscriptions[&fixture.topic][name].as_array().unwrap().clone();
        items.sort_by_key(ToString::to_string);
        json!(items)
    };
    assert_eq!(set("tagsSet"), json!(["Aa", "BB", "TagA"]));
    assert_eq!(set("codeSet"), json!([2112, 2598919]));

    fixture.publish(["Aa", "BB", "TagA"].repeat(10).into_iter().map(tagged)).await;
    fixture.until_committed(30).await;
    stop(app).await;
    let of = |handler| seen.began.matching(|delivery| delivery.handler == handler);
    assert_eq!(bodies(&of("record")), ["Aa"; 10]);
    assert_eq!(bodies(&of("record_other")), [["BB"; 10], ["TagA"; 10]].concat());
}

#[tokio::test]
async fn two_processes_own_every_queue_of_two_topics_and_retries_find_their_topics_handler() {
    let first = Fixture::new(4).await;
    let second = first.other_topic(&[BROKER_A], 4).await;
    let settings = format!(
        "group.handlers = ['record', 'record_other']
         handlers.record = {{ retry.backoff = '1s' }}
         handlers.record_other = {{ retry.backoff = '1s', topic = '{}' }}",
        second.topic
    );
    let (seen, failing_once) =
        (Recorder::default(), Behaviour { failures: 1, ..Behaviour::default() });
    let senior = first.member(&seen, &settings, failing_once.clone());
    first.until_committed(0).await;
    second.until_committed(0).await;
    let (relayed, relay) = first.relayed().await;
    let junior = relayed.member(&seen, &settings, failing_once);
    let pulls_its_share = |requests: &[Request]| {
        let pulls = requests.iter().map(|request| &request.frame).filter(|frame| {
            frame.code == code::PULL && frame.field("topic") != first.retry_topic()
        });
        let queues = pulls.map(|pull| (pull.field("topic"), pull.field("queueId")));
        queues.collect::<BTreeSet<_>>().len() == 4
    };
    relay.requests.until("the second member to pull four queues", pulls_its_share).await;

    first.publish(0..8).await;
    second.publish(8..16).await;
    seen.done.count(16).await;
    for (handler, fixture, sent) in [("record", &first, 0..8), ("record_other", &second, 8..16)] {
        let retried = seen.done.matching(|delivery| delivery.handler == handler);
        assert_eq!(numbers(&retried), Vec::from_iter(sent));
        assert!(retried.iter().all(|d| d.topic == fixture.topic && d.attempt == 2), "{retried:?}");
        for member in [&senior, &junior] {
            let own = seen.failed.matching(|d| d.handler == handler && d.process == member.id());
            assert_eq!(own.len(), 4, "{own:?}");
        }
    }
}

#[tokio::test]
async fn a_retried_message_that_no_handler_wants_any_longer_is_dead_lettered() {
    let fixture = Fixture::new(1).await;
    let seen = Recorder::default();
    let app = fixture.start(&seen, "handlers.record.tag = 'new'").await;
    let retry_queue = rocketmq_actors::MessageQueue::new(fixture.retry_topic(), BROKER_A, 0);
    fixture.referee.send(&retry_queue, tagged("old").property("RETRY_TOPIC", &fixture.topic)).await;

    assert_eq!(fixture.dead_letters(1).await[0].body, "old");
    stop(app).await;
    assert!(seen.began.all().is_empty());
}

#[tokio::test]
async fn one_handler_reads_a_list_of_topics_and_each_keeps_its_retries_and_its_metrics() {
    let first = Fixture::new(1).await;
    let second = first.other_topic(&[harness::BROKER_A], 1).await;
    let seen =
        Recorder::with(async |it| if it.attempt == 1 { Outcome::Retry } else { Outcome::Done });
    let topics = [&first.topic, &second.topic];
    let settings = format!("handlers.record = {{ topic = {topics:?}, retry.backoff = '1s' }}");
    let app = first.start(&seen, &settings).await;
    first.publish([0]).await;
    second.publish(1..3).await;
    seen.done.count(3).await;
    stop(app).await;
    for (topic, count) in topics.into_iter().zip([1, 2]) {
        assert_eq!(seen.done.matching(|it| it.topic == *topic).len(), count);
        let done = first.metric("messages_total", &[("topic", topic), ("outcome", "done")]);
        assert_eq!(done, Some(count as f64));
    }
}
