//! Where a copy may go, with the best place first.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::Message;
use crate::client::Client;
use crate::outcome::Purpose;
use crate::protocol::{
    MAX_QUEUES, PERM_READ, PERM_WRITE, QueueData, dead_letter_topic, retry_topic,
};

/// How often to ask for a route that lacks the message's own broker.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Target {
    pub topic: String,
    pub broker: String,
    pub queue: u32,
}

impl Client {
    pub(super) async fn targets(
        &self,
        group: &str,
        message: &Message,
        purpose: &Purpose,
    ) -> Vec<Target> {
        let (topic, own) = (retry_topic(group), &*self.host_of(message.queue()));
        let mut listed = self.retry_route(group, &topic, own).await;
        let is_own_listed = listed.iter().any(|data| data.broker_name == own);
        // The other brokers share what the message's own cannot take.
        listed.sort();
        let first = message.offset().checked_rem(listed.len() as u64).unwrap_or(0);
        listed.rotate_left(first as usize);
        listed.sort_by_key(|data| data.broker_name != own);

        let at =
            |broker: &str, queue| Target { topic: topic.clone(), broker: broker.into(), queue };
        // A send creates the retry topic, with one queue, on a broker that lacks it.
        let unlisted = (!is_own_listed).then(|| at(own, 0));
        if let Purpose::DeadLetter(_) = purpose {
            // Nobody has to read the retry topic, and a read-only broker still takes sends.
            listed.sort_by_key(|data| data.perm & PERM_WRITE == 0);
            let letters = listed.iter().map(|data| match data.read_queue_nums {
                // The way through the retry topic needs a queue, and this one a permission.
                ..=0 if data.write_queue_nums <= 0 => {
                    Target { topic: dead_letter_topic(group), ..at(&data.broker_name, 0) }
                }
                _ => at(&data.broker_name, 0),
            });
            return unlisted.into_iter().chain(letters).collect();
        }
        listed.retain(|data| usable_queues(data) > 0);
        let spread = |data: &QueueData| (message.offset() % u64::from(usable_queues(data))) as u32;
        let mut targets = Vec::from_iter(listed.iter().map(|it| at(&it.broker_name, spread(it))));
        if *purpose == Purpose::Forward && message.queue().topic() == topic {
            // It goes from queue to queue, until it reaches a member with a handler.
            listed.sort();
            let here = (own, message.queue().id());
            let mut queues = (listed.iter())
                .flat_map(|data| (0..usable_queues(data)).map(|id| (&*data.broker_name, id)));
            if let Some((broker, id)) = queues.clone().find(|it| *it > here).or(queues.next()) {
                targets.retain(|target| target.broker != broker);
                targets.insert(0, at(broker, id));
            }
        }
        targets.extend(unlisted);
        targets
    }

    /// The retry topic's queues on each broker, as last seen.
    pub(in crate::client) async fn retry_route(
        &self,
        group: &str,
        topic: &str,
        own: &str,
    ) -> Vec<QueueData> {
        let listed = || self.route(topic).map(|it| it.queue_datas.clone()).unwrap_or_default();
        let known = listed();
        let has_own = known.iter().any(|data| data.broker_name == own);
        let is_polled = self.state().groups.get(group).is_some_and(|it| it.retry_topic.is_some());
        if is_polled && (has_own || self.name_servers_lost().is_some()) {
            return known;
        }
        let life = if has_own { self.plan().route_interval } else { LOOK_AGAIN_AFTER };
        let fetched = Arc::clone(self.state().outlets.fetched.entry(topic.into()).or_default());
        let mut fetched = fetched.lock().await;
        if fetched.is_none_or(|at| at.elapsed() >= life) {
            if let Err(error) = self.fetch_route(topic).await {
                tracing::debug!(group, %error, "cannot refresh the retry topic's route");
            }
            *fetched = Some(Instant::now());
        }
        listed()
    }

    /// Whether this client runs a broadcasting member of the group.
    pub(super) fn is_broadcasting(&self, group: &str) -> bool {
        self.state().groups.get(group).is_some_and(|group| group.retry_topic.is_none())
    }
}

/// How many of a broker's retry queues are both written and read.
pub(crate) fn usable_queues(data: &QueueData) -> u32 {
    let is_open = data.perm & PERM_READ != 0 && data.perm & PERM_WRITE != 0;
    let count = data.read_queue_nums.min(data.write_queue_nums).min(MAX_QUEUES as i32);
    if is_open { u32::try_from(count).unwrap_or(0) } else { 0 }
}
