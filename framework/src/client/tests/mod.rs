//! All but [`cluster`] run against scripted [`peers`] on the paused clock.

mod cluster;
mod connections;
mod hand_back;
#[cfg(feature = "testing")]
mod long_delays;
mod membership;
mod peers;
mod producer;
mod requests;

use rocketmq_actors_syntax::TagExpression;

use super::{Client, PullReply, PullRequest, RequestError};
use crate::MessageQueue;
use crate::protocol::{ConsumerData, Subscription};

fn everything(topic: &str) -> Subscription {
    Subscription::tags(topic, &TagExpression::All, 1)
}

fn consumer(group: &str, topic: &str) -> ConsumerData {
    let subscriptions = vec![everything(topic)];
    ConsumerData { group: group.to_owned(), subscriptions, ..ConsumerData::default() }
}

async fn pull(
    client: &Client,
    group: &str,
    queue: &MessageQueue,
    offset: u64,
    hold: Option<std::time::Duration>,
) -> Result<PullReply, RequestError> {
    let subscription = &everything(queue.topic());
    let request = PullRequest { group, queue, offset, count: 32, hold, subscription, broker_id: 0 };
    client.pull(request).await
}

#[track_caller]
fn assert_says(error: impl ToString, parts: &[&str]) {
    let text = error.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}
