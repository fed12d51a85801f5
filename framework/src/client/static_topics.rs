//! The queues of static topics, which keep their names while they move between brokers.
//!
//! Such a *logical* queue has a made-up broker name. Its *host* is the broker that takes its
//! requests now. Its messages lie in *segments*: one physical queue for each host that it has had.
//! A queue with a real broker's name is a physical one, also in a static topic.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use futures::future::{try_join, try_join_all};
use serde::Deserialize;
use tokio::time::Instant;

use super::calls::Reply;
use super::error::Failure;
use super::requests::{FAR_PAST_THE_END, about};
use super::routes::Role;
use super::{Client, PullStatus, RequestError, bisect};
use crate::MessageQueue;
use crate::protocol::{Frame, request, response};

/// How long the offsets of a queue's segments serve for counting its lag.
const RANGES_LIFE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Segment {
    bname: String,
    queue_id: u32,
    /// The logical offset of the physical `start_offset`. It is -1 until a move is complete.
    logic_offset: i64,
    start_offset: i64,
}

impl Segment {
    fn queue(&self, topic: &str) -> MessageQueue {
        MessageQueue::new(topic, &*self.bname, self.queue_id)
    }

    fn logical(&self, physical: u64) -> u64 {
        let beyond_start = physical.saturating_sub(self.start_offset.max(0).unsigned_abs());
        self.logic_offset.unsigned_abs().saturating_add(beyond_start)
    }
}

/// The offsets that each segment of a logical queue holds, the oldest first.
#[derive(Default)]
pub(crate) struct StoredRanges(Vec<Range<u64>>);

impl StoredRanges {
    /// From the oldest message to the end.
    #[cfg(feature = "cli")]
    pub fn bounds(&self) -> Range<u64> {
        let end = self.0.last().map_or(0, |last| last.end);
        self.0.iter().find(|it| !it.is_empty()).map_or(end, |first| first.start)..end
    }

    /// How many messages lie within `offsets`.
    ///
    /// The reply from an older segment gives the start of the newest as the queue's end.
    pub fn count(&self, offsets: Range<u64>) -> u64 {
        let Some((newest, older)) = self.0.split_last() else {
            return offsets.end.saturating_sub(offsets.start);
        };
        let newest = newest.start..newest.end.max(offsets.end);
        let ranges = older.iter().chain([&newest]);
        ranges
            .map(|it| it.end.saturating_sub(it.start.max(offsets.start)))
            .fold(0, u64::saturating_add)
    }
}

/// What is known of one logical queue's ranges.
#[derive(Default)]
pub(super) struct KnownRanges {
    ranges: StoredRanges,
    asked: Option<Instant>,
    is_forbidden: bool,
}

impl Client {
    /// The name of the broker that takes the queue's requests, as far as the routes tell.
    pub fn host_of<'a>(&self, queue: &'a MessageQueue) -> Cow<'a, str> {
        let host = || Some(self.route(queue.topic())?.host_of(queue)?.to_owned());
        queue.is_logical().then(host).flatten().map_or(queue.broker().into(), Cow::Owned)
    }

    /// Like [`Self::host_of`], but asks the name servers if need be.
    pub async fn find_host<'a>(
        &self,
        queue: &'a MessageQueue,
    ) -> Result<Cow<'a, str>, RequestError> {
        let host = self.host_of(queue);
        if !queue.is_logical() || host != queue.broker() {
            return Ok(host);
        }
        Box::pin(self.fetch_route(queue.topic())).await?;
        Some(self.host_of(queue))
            .filter(|host| host != queue.broker())
            .ok_or_else(|| RequestError::new(Failure::NoHost(queue.clone())))
    }

    /// Whether `host` has refused with this `code` because the queue is now at another, known one.
    pub(super) async fn has_moved(
        &self,
        queue: &MessageQueue,
        host: &str,
        code: Option<i32>,
    ) -> bool {
        if code != Some(response::NOT_LEADER_FOR_QUEUE) {
            return false;
        }
        if self.host_of(queue) == host {
            // If this fails, the caller reports the refusal.
            let _ = Box::pin(self.fetch_route(queue.topic())).await;
        }
        self.host_of(queue) != host
    }

    /// Keeps a broker from taking the id of a static topic's physical queue for a logical one.
    pub(super) fn addressed(&self, queue: &MessageQueue, request: Frame) -> Frame {
        let is_static = || self.route(queue.topic()).is_some_and(|route| route.is_static());
        if !queue.is_logical() && is_static() { request.with("lo", false) } else { request }
    }

    /// Makes a request about `queue` of its host, and once more if the queue has just moved.
    pub(super) async fn call_queue(
        &self,
        queue: &MessageQueue,
        request: Frame,
    ) -> Result<Reply, RequestError> {
        let (mut host, request) = (self.find_host(queue).await?, self.addressed(queue, request));
        let mut again = queue.is_logical().then(|| request.clone());
        let mut request = request;
        loop {
            let reply = self.call_broker(&host, Role::Any, request).await?;
            match again.take() {
                Some(same) if self.has_moved(queue, &host, Some(reply.frame.code)).await => {
                    (host, request) = (self.host_of(queue), same);
                }
                _ => return Ok(reply),
            }
        }
    }

    /// Those whose place is decided, the oldest first.
    async fn segments(&self, queue: &MessageQueue) -> Result<Vec<Segment>, RequestError> {
        let (reply, mut hosted) = self.segments_beside(queue).await?;
        hosted.remove(&queue.id()).ok_or_else(|| reply.malformed("it lacks the queue"))
    }

    /// The same for each logical queue that the host of `queue` knows, by its id.
    async fn segments_beside(
        &self,
        queue: &MessageQueue,
    ) -> Result<(Reply, BTreeMap<u32, Vec<Segment>>), RequestError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Config {
            mapping_detail: Mapping,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Mapping {
            hosted_queues: BTreeMap<u32, Vec<Segment>>,
        }

        let request = Frame::request(request::TOPIC_CONFIG).with("topic", queue.topic());
        let reply = self.call_queue(queue, request.with("lo", true)).await?.success()?;
        let mut hosted = reply.body::<Config>()?.mapping_detail.hosted_queues;
        hosted.values_mut().for_each(|segments| segments.retain(|it| it.logic_offset >= 0));
        Ok((reply, hosted))
    }

    /// The logical queue that a `physical` one belongs to, and what to add to its offsets.
    #[cfg(feature = "cli")]
    pub(super) async fn logical_place(
        &self,
        physical: &MessageQueue,
    ) -> Option<(MessageQueue, i64)> {
        let topic = physical.topic();
        if !self.state().topics.contains_key(topic) {
            self.fetch_route(topic).await.ok()?;
        }
        let queues = self.route(topic).filter(|route| route.is_static())?.readable_queues(topic);
        let by_host = BTreeMap::from_iter(queues.iter().map(|queue| (self.host_of(queue), queue)));
        for queue in by_host.into_values() {
            let Ok((_, hosted)) = self.segments_beside(queue).await else { continue };
            for (id, segments) in hosted {
                if let Some(segment) = segments.iter().find(|it| it.queue(topic) == *physical) {
                    let delta = segment.logic_offset.saturating_sub(segment.start_offset);
                    return Some((MessageQueue::new(topic, queue.broker(), id), delta));
                }
            }
        }
        None
    }

    /// Makes sure that `offset`, which has just been committed, is the one that brokers report.
    ///
    /// They store an offset with its segment, and report that of the newest segment that has one.
    /// So after a step back, the newer segments must lose theirs.
    pub(super) async fn void_later_offsets(
        &self,
        group: &str,
        queue: &MessageQueue,
        offset: u64,
    ) -> Result<(), RequestError> {
        if self.query_offset(group, queue).await? <= Some(offset) {
            return Ok(());
        }
        for segment in self.segments(queue).await?.iter().skip(1) {
            if segment.logical(0) > offset {
                let physical = segment.queue(queue.topic());
                let request = about(request::UPDATE_OFFSET, &physical).with("consumerGroup", group);
                self.call_queue(&physical, request.with("commitOffset", -1)).await?.success()?;
            }
        }
        Ok(())
    }

    /// Asks each broker that has a segment of the logical `queue`.
    pub async fn stored_ranges(&self, queue: &MessageQueue) -> Result<StoredRanges, RequestError> {
        let ranges = self.segments(queue).await?.into_iter().map(|segment| async move {
            let physical = segment.queue(queue.topic());
            let (min, max) =
                try_join(self.min_offset(&physical), self.max_offset(&physical)).await?;
            Ok(segment.logical(min)..segment.logical(max))
        });
        try_join_all(ranges).await.map(StoredRanges)
    }

    /// How many messages lie within `offsets`, which end at the queue's end.
    ///
    /// Each move of a logical queue leaves out thousands of offsets. Those are learnt in the
    /// background, and count as messages until then.
    pub fn count_messages(&self, queue: &MessageQueue, offsets: Range<u64>) -> u64 {
        if !queue.is_logical() {
            return offsets.end.saturating_sub(offsets.start);
        }
        let mut state = self.state();
        let topic = state.topics.entry(queue.topic().to_owned()).or_default();
        let known = topic.ranges.entry(queue.id()).or_default();
        let count = known.ranges.count(offsets.clone());
        let is_fresh = known.asked.is_some_and(|asked| asked.elapsed() < RANGES_LIFE);
        if !offsets.is_empty() && !is_fresh && !known.is_forbidden {
            known.asked = Some(Instant::now());
            drop(state);
            self.spawn(self.weak().learn_ranges(queue.clone()));
        }
        count
    }

    async fn learn_ranges(self, queue: MessageQueue) {
        let ranges = self.stored_ranges(&queue).await;
        let mut state = self.state();
        let topic = state.topics.get_mut(queue.topic());
        match (topic.and_then(|topic| topic.ranges.get_mut(&queue.id())), ranges) {
            (Some(known), Ok(ranges)) => known.ranges = ranges,
            (Some(known), Err(error)) => known.is_forbidden = error.is_forbidden(),
            (None, _) => {}
        }
    }

    /// The first offset of a logical queue from which no message was stored before `millis`.
    ///
    /// A broker's own search can answer from the wrong segment.
    pub(super) async fn search_segments(
        &self,
        queue: &MessageQueue,
        millis: i64,
    ) -> Result<u64, RequestError> {
        let end = self.peek(queue, FAR_PAST_THE_END, 1).await?.max;
        bisect(0..end, |offset| self.is_next_message_before(queue, offset, millis)).await
    }

    async fn is_next_message_before(
        &self,
        queue: &MessageQueue,
        mut offset: u64,
        millis: i64,
    ) -> Result<bool, RequestError> {
        loop {
            let reply = self.peek(queue, offset, 1).await?;
            if reply.status == PullStatus::Found || reply.next <= offset {
                let record = crate::protocol::stored::first_store_time(&reply.body);
                return Ok(record.is_some_and(|stored| stored < millis));
            }
            offset = reply.next;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::StoredRanges;

    #[test]
    fn the_offsets_between_segments_are_no_messages() {
        let ranges = StoredRanges(vec![5..100, 10_000..10_000, 20_000..20_030]);
        assert_eq!(ranges.count(0..20_000), 125);
        assert_eq!(ranges.count(90..20_050), 60);
        assert_eq!(ranges.count(9_000..20_000), 30);
        assert_eq!(ranges.count(20_050..20_050), 0);
        assert_eq!(StoredRanges::default().count(90..10_000), 9_910);
    }
}
