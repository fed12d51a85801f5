//! A message as a handler receives it.

mod body;
mod builder;
mod decode;
mod history;
mod key;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use bytes::Bytes;

pub use self::builder::MessageBuilder;
#[cfg(any(feature = "cli", feature = "grpc"))]
pub(crate) use self::decode::BAD_CHECKSUM;
#[cfg(feature = "grpc")]
pub(crate) use self::decode::from_records;
pub(crate) use self::decode::{
    DecodeOptions, Decoded, INFLATION_LIMIT, Stop, cut_at_misplaced, decode, outline, unreadable,
};
pub(crate) use self::history::{LastError, Origin, Wait};
pub(crate) use self::key::{KeyFunction, OrderKey};
use crate::MessageQueue;
use crate::protocol::{Part, Record, properties};

/// One message. Cloning it copies no data.
///
/// It shares memory with the messages that were pulled with it. To keep part of one for long,
/// copy that part out.
///
/// ```
/// use rocketmq_actors::{Message, consumer};
///
/// #[consumer(topic = "orders")]
/// async fn audit(message: Message) {
///     let (id, attempt, size) = (message.id(), message.attempt(), message.body().len());
///     println!("{id}, attempt {attempt}: {size} bytes tagged {:?}", message.tag());
/// }
/// ```
pub struct Message {
    reply: Arc<Reply>,
    index: u32,
    /// Deliveries in this process that the broker has not counted.
    redeliveries: u32,
    /// The body, if it is compressed and this clone has inflated it.
    inflated: OnceLock<Arc<Bytes>>,
}

/// The derived one is too large to be inlined, and a clone is made several times for each call.
impl Clone for Message {
    #[inline(always)]
    fn clone(&self) -> Self {
        let Self { reply, index, redeliveries, inflated } = self;
        let inflated = if inflated.get().is_some() { inflated.clone() } else { OnceLock::new() };
        Self { reply: reply.clone(), index: *index, redeliveries: *redeliveries, inflated }
    }
}

/// What the messages of one pull share.
struct Reply {
    queue: MessageQueue,
    /// The queue belongs to the reading group's own retry topic.
    is_retry: bool,
    /// The length of the reading group's name, if the queue may hold its retries from POP mode.
    popping_group: Option<u8>,
    namespace: Option<Box<str>>,
    /// A body that inflates to more is a defect.
    max_body_size: usize,
    frame: Bytes,
    records: Vec<Record>,
}

impl Reply {
    /// The records' [`Part::InFrame`] ranges must lie within `frame`.
    fn new(queue: MessageQueue, frame: Bytes, records: Vec<Record>) -> Self {
        Self {
            queue,
            is_retry: false,
            popping_group: None,
            namespace: None,
            max_body_size: usize::MAX,
            frame,
            records,
        }
    }

    /// The message of its first record.
    fn into_message(self) -> Message {
        Message::new(Arc::new(self), 0)
    }

    fn into_messages(self) -> Vec<Message> {
        let count = u32::try_from(self.records.len()).unwrap_or(u32::MAX);
        let reply = Arc::new(self);
        (0..count).map(|index| Message::new(Arc::clone(&reply), index)).collect()
    }
}

impl Message {
    /// Starts a message for a unit test of a handler.
    ///
    /// ```
    /// use rocketmq_actors::Message;
    ///
    /// let message = Message::builder("orders").tag("paid").body(r#"{"id":7}"#).attempt(3).build();
    /// assert_eq!((message.tag(), message.attempt()), (Some("paid"), 3));
    /// ```
    pub fn builder(topic: impl Into<String>) -> MessageBuilder {
        MessageBuilder::new(topic.into())
    }

    /// The body, as the producer gave it. A compressed one is decompressed.
    #[inline]
    pub fn body(&self) -> &[u8] {
        self.inflated_body().map_or_else(|| self.stored_bytes(), Bytes::as_ref)
    }

    /// The body as a handle that outlives the message, without a copy.
    pub fn body_bytes(&self) -> Bytes {
        self.inflated_body().map_or_else(|| self.stored_body().0, Bytes::clone)
    }

    /// The topic that the producer sent it to, also on a retry, and without the namespace.
    pub fn topic(&self) -> &str {
        self.without_namespace(self.whole_topic())
    }

    /// The tag, if the producer set one.
    pub fn tag(&self) -> Option<&str> {
        self.property(properties::TAGS)
    }

    /// The keys under which the broker indexes it.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.property(properties::KEYS).unwrap_or_default().split(' ').filter(|key| !key.is_empty())
    }

    /// Its [priority](crate::Outgoing::priority), if it is in a topic of that type.
    pub fn priority(&self) -> Option<u32> {
        self.property(properties::PRIORITY)?.parse().ok()
    }

    /// The [lite topic](crate::Outgoing::lite_topic) that it was sent to, if any.
    pub fn lite_topic(&self) -> Option<&str> {
        self.property(properties::LITE_TOPIC)
    }

    /// One property, set by the producer or by RocketMQ. Bytes that are not UTF-8 read as U+FFFD.
    pub fn property(&self, name: &str) -> Option<&str> {
        properties::find(self.property_bytes(), name)
    }

    /// Every property as a name and a value, RocketMQ's own included.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut seen = BTreeSet::new();
        properties::decode(self.raw_properties()).filter(move |&(name, _)| seen.insert(name))
    }

    /// The id that the producer gave it, or else the broker's id of its first copy.
    ///
    /// It stays the same across retries, so it can be used to detect a repeat.
    pub fn id(&self) -> &str {
        self.property(properties::UNIQ_KEY)
            .or_else(|| self.property(properties::ORIGIN_MESSAGE_ID))
            .unwrap_or_else(|| self.offset_id())
    }

    /// The queue that it was read from. On a retry by the broker, that is in the retry topic.
    pub fn queue(&self) -> &MessageQueue {
        &self.reply.queue
    }

    /// Its position in [`queue`](Self::queue).
    #[inline]
    pub fn offset(&self) -> u64 {
        self.record().offset
    }

    /// Which delivery to this group it is, from 1. A repeat after a crash is not counted.
    pub fn attempt(&self) -> u32 {
        // In any other topic, such as one of dead letters, the count is another group's.
        let stored = if self.reply.is_retry || self.popped_topic().is_some() {
            self.reconsume_times()
        } else {
            0
        };
        let by_broker = u32::try_from(stored).unwrap_or(0);
        (by_broker + 1).saturating_add(self.redeliveries)
    }

    /// When it was sent, by the producer's clock.
    pub fn born_at(&self) -> SystemTime {
        time_at(self.record().born_millis)
    }

    /// When this copy was stored, by the broker's clock.
    pub fn stored_at(&self) -> SystemTime {
        time_at(self.record().stored_millis)
    }

    /// A number that the producer may set and RocketMQ does not interpret. Usually 0.
    pub fn flag(&self) -> i32 {
        self.record().flag
    }
}

impl Message {
    fn new(reply: Arc<Reply>, index: u32) -> Self {
        Self { reply, index, redeliveries: 0, inflated: OnceLock::new() }
    }

    /// One message for each record.
    #[cfg(test)]
    pub(crate) fn from_records(
        queue: MessageQueue,
        is_retry: bool,
        namespace: Option<&str>,
        frame: Bytes,
        records: Vec<Record>,
    ) -> Vec<Self> {
        let namespace = namespace.map(Box::from);
        Reply { is_retry, namespace, ..Reply::new(queue, frame, records) }.into_messages()
    }

    /// Makes messages from the builder share a reply, as those of one pull do.
    #[cfg(test)]
    pub(crate) fn in_one_reply(messages: Vec<Self>) -> Vec<Self> {
        let [first, _, ..] = &messages[..] else { return messages };
        let records = messages.iter().map(|message| message.record().clone()).collect();
        Self::from_records(first.queue().clone(), false, None, Bytes::new(), records)
    }

    /// Why no handler may see it. Its body is then the bytes as stored, to be dead-lettered.
    ///
    /// It checks the body against its checksum each time. A body that will not inflate shows here,
    /// in every clone, once one of them has tried.
    #[inline]
    pub(crate) fn defect(&self) -> Option<&str> {
        let record = self.record();
        let is_damaged = || !decode::matches_checksum(record, &self.reply.frame);
        record.defect().or_else(|| is_damaged().then(|| record.note_defect(decode::BAD_CHECKSUM)))
    }

    /// Like [`defect`](Self::defect), but it does not read the body.
    #[inline]
    pub(crate) fn known_defect(&self) -> Option<&str> {
        self.record().defect()
    }

    /// A topic's or a group's name, without the namespace of the client that has read this message.
    pub(crate) fn without_namespace<'a>(&self, whole: &'a str) -> &'a str {
        let bare = |namespace: &str| whole.strip_prefix(namespace)?.strip_prefix('%');
        self.reply.namespace.as_deref().and_then(bare).unwrap_or(whole)
    }

    /// That of the client which has read it.
    #[cfg(feature = "otel")]
    pub(crate) fn namespace(&self) -> Option<&str> {
        self.reply.namespace.as_deref()
    }

    /// The broker's id of this copy.
    pub(crate) fn offset_id(&self) -> &str {
        self.record().offset_id()
    }

    /// The place of this copy in its broker's commit log.
    #[cfg(feature = "cli")]
    pub(crate) fn log_offset(&self) -> u64 {
        self.record().commit_log_offset
    }

    /// Whether its properties and times are its own, which those of a damaged batch are not.
    pub(crate) fn is_readable(&self) -> bool {
        !self.is_inner() || self.known_defect().is_none()
    }

    /// The address of the broker that stored this copy.
    pub(crate) fn store_host(&self) -> std::net::SocketAddr {
        self.record().store_host.into()
    }

    /// The broker's count of retries, as stored.
    pub(crate) fn reconsume_times(&self) -> i32 {
        self.record().reconsume_times
    }

    pub(crate) fn born_millis(&self) -> i64 {
        self.record().born_millis
    }

    /// Whether it was stored inside a batch.
    pub(crate) fn is_inner(&self) -> bool {
        self.record().is_inner
    }

    /// The [`topic`](Self::topic) as brokers know it.
    pub(crate) fn whole_topic(&self) -> &str {
        if self.reply.is_retry
            && let Some(original) = self.property(properties::RETRY_TOPIC)
        {
            return original;
        }
        self.popped_topic().unwrap_or_else(|| self.stored_topic())
    }

    /// The topic that this copy is in.
    pub(crate) fn stored_topic(&self) -> &str {
        self.reply.queue.topic()
    }

    /// The properties as stored, where a name can occur twice.
    pub(crate) fn raw_properties(&self) -> &str {
        str::from_utf8(self.property_bytes()).unwrap_or_default()
    }

    /// Whether it comes `distance` places after `first` in the same reply, and is no retry. Then
    /// [`after`](Self::after) can make it again.
    #[inline]
    pub(crate) fn follows(&self, first: &Self, distance: u32) -> bool {
        Arc::ptr_eq(&self.reply, &first.reply)
            && (self.index, self.redeliveries) == (first.index + distance, first.redeliveries)
            && !self.reply.is_retry
            && self.reply.popping_group.is_none()
    }

    /// The message that [`follows`](Self::follows) it at this `distance`.
    #[inline]
    #[must_use]
    pub(crate) fn after(&self, distance: u32) -> Self {
        let first = Self::new(self.reply.clone(), self.index + distance);
        Self { redeliveries: self.redeliveries, ..first }
    }

    /// Becomes the message that [`after`](Self::after) would give.
    #[inline]
    pub(crate) fn advance(&mut self, distance: u32) {
        self.index += distance;
        self.deflate();
    }

    /// The same message at its next attempt.
    #[must_use]
    pub(crate) fn redelivered(&self) -> Self {
        Self { redeliveries: self.redeliveries.saturating_add(1), ..self.clone() }
    }

    /// The same message at the attempt that its stored count gives, whatever its topic.
    #[cfg(feature = "grpc")]
    #[must_use]
    pub(crate) fn at_stored_attempt(self) -> Self {
        let stored = u32::try_from(self.reconsume_times()).unwrap_or(0) + 1;
        Self { redeliveries: stored.saturating_sub(self.attempt()), ..self }
    }

    /// The same message at the attempt that `other` has reached.
    #[must_use]
    pub(crate) fn with_attempts_of(self, other: &Self) -> Self {
        Self { redeliveries: other.redeliveries, ..self }
    }

    /// A copy that keeps neither the frame, nor its neighbours, nor an inflated body alive.
    #[must_use]
    pub(crate) fn detached(&self) -> Self {
        self.copy_with(self.stored_bytes(), self.record().clone())
    }

    /// A [`detached`](Self::detached) copy with an empty body. It must not reach a handler, and
    /// must not be sent to a broker.
    #[must_use]
    pub(crate) fn without_body(&self) -> Self {
        let record = Record { checksum: 0, codec: None, has_body: false, ..self.record().clone() };
        self.copy_with(&[], record)
    }

    /// A copy that shows the topic and the origin that it carries, as one in the retry topic does.
    #[must_use]
    pub(crate) fn as_retry(&self) -> Self {
        let mut copy = self.detached();
        Arc::get_mut(&mut copy.reply).into_iter().for_each(|reply| reply.is_retry = true);
        copy
    }

    /// False for a copy made by [`without_body`](Self::without_body).
    pub(crate) fn has_body(&self) -> bool {
        self.record().has_body
    }

    fn copy_with(&self, body: &[u8], record: Record) -> Self {
        let frame = Bytes::from([body, self.property_bytes()].concat());
        let record = Record {
            body: Part::in_frame(0..body.len()),
            properties: Part::in_frame(body.len()..frame.len()),
            ..record
        };
        let Reply { queue, namespace, .. } = &*self.reply;
        let (queue, namespace) = (queue.clone(), namespace.clone());
        let reply = Reply { queue, namespace, frame, records: vec![record], ..*self.reply };
        Self { redeliveries: self.redeliveries, ..reply.into_message() }
    }

    /// The bytes that a [`detached`](Self::detached) copy takes on the heap.
    pub(crate) fn footprint(&self) -> usize {
        let arc_counts = 2 * size_of::<usize>();
        arc_counts
            + size_of::<Reply>()
            + size_of::<Record>()
            + self.stored_len()
            + self.property_bytes().len()
            + self.reply.namespace.as_deref().map_or(0, str::len)
            + self.record().notes_size()
    }

    #[inline]
    fn record(&self) -> &Record {
        &self.reply.records[self.index as usize]
    }

    fn property_bytes(&self) -> &[u8] {
        self.record().properties.get(&self.reply.frame)
    }
}

/// A time that is negative, or too late for this platform, reads as the epoch.
fn time_at(millis: i64) -> SystemTime {
    let since_epoch = Duration::from_millis(u64::try_from(millis).unwrap_or(0));
    SystemTime::UNIX_EPOCH.checked_add(since_epoch).unwrap_or(SystemTime::UNIX_EPOCH)
}

/// Leaves out the body, which may be large or private.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("id", &self.id())
            .field("topic", &self.topic())
            .field("tag", &self.tag())
            .field("queue", &format_args!("{}", self.queue()))
            .field("offset", &self.offset())
            .field("attempt", &self.attempt())
            .field("body_len", &self.body().len())
            .finish_non_exhaustive()
    }
}
