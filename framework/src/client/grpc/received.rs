//! Turns what the proxy sends into messages, as if a broker had sent them.

use std::mem;
use std::net::SocketAddr;

use bytes::Bytes;
use md5::{Digest as _, Md5};
use sha1::Sha1;

use super::calls::{decode, hex};
use super::proto::{AckEntry, BodyOnly, Digest, Envelope, SystemProperties, digest_type, encoding};
use crate::client::error::Cause;
use crate::client::{LeaseSource, Popped};
use crate::message::{BAD_CHECKSUM, DecodeOptions, Origin, from_records};
use crate::protocol::compression::Codec;
use crate::protocol::{
    DEAD_LETTER_PREFIX, MAX_FRAME, Part, RETRY_PREFIX, Record, pop_retry_topics, properties,
};
use crate::{Message, MessageQueue};

/// The most that a message may have beside its body. A broker stores 32 KiB of properties.
const LARGEST_HEAD: usize = 128 * 1024;
/// The proxy gets the messages of a pop in one frame, so no true reply comes near these.
const MOST_BYTES: usize = 2 * MAX_FRAME;
const MOST_MESSAGES: usize = 4096;

/// The messages of one pop. Their bodies and properties are gathered in one allocation.
pub struct Gathered<'a> {
    source: &'a LeaseSource,
    options: DecodeOptions<'a>,
    /// The lite topics that the group reads, sorted.
    lite_topics: &'a [String],
    frame: Vec<u8>,
    /// The messages that follow each other in one queue.
    runs: Vec<(Place, Vec<Record>)>,
    handles: Vec<AckEntry>,
    handle_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
struct Place {
    /// Which of the two POP retry topics has it, if any.
    retry_topic: Option<usize>,
    queue_id: u32,
}

impl<'a> Gathered<'a> {
    pub fn new(
        source: &'a LeaseSource,
        options: DecodeOptions<'a>,
        lite_topics: &'a [String],
    ) -> Self {
        let (frame, runs, handles) = Default::default();
        Self { source, options, lite_topics, frame, runs, handles, handle_bytes: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.handles.is_empty()
    }

    pub fn add(&mut self, message: Bytes) -> Result<(), Cause> {
        let size = self.frame.len() + self.handle_bytes + message.len();
        if size > MOST_BYTES || self.handles.len() == MOST_MESSAGES {
            return Err(Cause::Malformed("it has too many messages, or too large ones".into()));
        }
        let mut envelope = open(message)?;
        let mut system = envelope.system.take().unwrap_or_default();
        let receipt = system.receipt.take().filter(|it| !it.is_empty());
        let receipt = receipt.ok_or_else(|| Cause::Malformed("a message has no handle".into()))?;
        // Each lite topic has offsets of its own, so it counts as a queue.
        let lite =
            system.lite_topic.as_ref().and_then(|it| self.lite_topics.binary_search(it).ok());
        let place = Place {
            retry_topic: self.retry_topic_in(&receipt),
            queue_id: lite.map_or(system.queue_id.max(0) as u32, |index| index as u32),
        };
        let restored = self.restore(&envelope, place);
        let record = record(&envelope, &system, restored, &mut self.frame);
        if self.source.topic.strip_prefix(RETRY_PREFIX) == Some(&self.source.group)
            && restored.is_none()
        {
            record.note_defect(
                "gRPC does not tell which topic this retry of a pulling member is from",
            );
        }
        match self.runs.last_mut() {
            Some((last, records)) if *last == place => records.push(record),
            _ => self.runs.push((place, vec![record])),
        }
        let lite_topic = system.lite_topic.filter(|_| !self.lite_topics.is_empty());
        self.handle_bytes += size_of::<AckEntry>() + system.id.len() + receipt.len();
        let receipt = own_receipt(self.source, receipt);
        self.handles.push(AckEntry { message_id: system.id, receipt, lite_topic });
        Ok(())
    }

    /// The fifth word of a handle is 1 or 2 for a POP retry topic.
    fn retry_topic_in(&self, receipt: &str) -> Option<usize> {
        let mark =
            receipt.split(' ').nth(4).filter(|_| !self.source.topic.starts_with(RETRY_PREFIX));
        ["1", "2"].iter().position(|it| Some(*it) == mark)
    }

    /// The property that the proxy leaves out, and by which a retry is known as one.
    fn restore<'b>(&self, envelope: &'b Envelope, place: Place) -> Option<(&'static str, &'b str)>
    where
        'a: 'b,
    {
        if place.retry_topic.is_some() {
            return Some(("ORIGIN_GROUP", &self.source.group));
        }
        let topic = &self.source.topic;
        if !topic.starts_with(RETRY_PREFIX) && !topic.starts_with(DEAD_LETTER_PREFIX) {
            return None;
        }
        let origin = Origin::topic_in(envelope.properties.get(Origin::PROPERTY)?)?;
        let prefixes = pop_retry_topics(&self.source.group, "");
        let origin = prefixes.iter().find_map(|it| origin.strip_prefix(it)).unwrap_or(origin);
        (!origin.starts_with(RETRY_PREFIX)).then_some((properties::RETRY_TOPIC, origin))
    }

    pub fn finish(mut self) -> Popped<AckEntry> {
        let LeaseSource { group, topic, broker, is_orderly, .. } = self.source;
        self.frame.shrink_to_fit();
        let bytes = self.frame.len() + self.handle_bytes + self.handles.len() * size_of::<Record>();
        let frame = Bytes::from(mem::take(&mut self.frame));
        // An orderly pop repeats a message from its own queue, and the proxy counts that.
        let counts_repeats = *is_orderly && !topic.starts_with(DEAD_LETTER_PREFIX);
        let mut messages = Vec::with_capacity(self.handles.len());
        for (Place { retry_topic, queue_id }, records) in self.runs {
            let stored_in =
                retry_topic.map(|it| mem::take(&mut pop_retry_topics(group, topic)[it]));
            let queue =
                MessageQueue::new(stored_in.as_deref().unwrap_or(topic), &**broker, queue_id);
            let run = from_records(frame.clone(), records, &queue, &self.options).into_iter();
            messages.extend(run.map(|it| if counts_repeats { it.at_stored_attempt() } else { it }));
        }
        let messages = messages.into_iter().zip(self.handles).collect();
        Popped { messages, bytes, unread: None, expired: Vec::new() }
    }
}

/// A broker marks the handles of every retry topic as those of a POP retry topic. The proxy would
/// then look for the message in a topic that does not exist.
pub fn own_receipt(source: &LeaseSource, receipt: String) -> String {
    if !source.topic.starts_with(RETRY_PREFIX) {
        return receipt;
    }
    let words = receipt.split(' ').enumerate().map(|(at, word)| if at == 4 { "0" } else { word });
    Vec::from_iter(words).join(" ")
}

/// The half message of a transaction's check. The proxy does not tell its broker.
pub fn half_message(message: Bytes, options: &DecodeOptions<'_>) -> Result<Message, Cause> {
    let mut envelope = open(message)?;
    let (system, mut frame) = (envelope.system.take().unwrap_or_default(), Vec::new());
    let record = record(&envelope, &system, None, &mut frame);
    let topic = envelope.topic.unwrap_or_default();
    let separator = if topic.namespace.is_empty() { "" } else { "%" };
    let queue = super::sends::any_queue(&format!("{}{separator}{}", topic.namespace, topic.name));
    Ok(from_records(frame.into(), vec![record], &queue, options).swap_remove(0))
}

/// Decoded properties can take many times their size, so that is checked first.
fn open(message: Bytes) -> Result<Envelope, Cause> {
    if message.len() > LARGEST_HEAD
        && message.len() - decode::<BodyOnly>(message.clone())?.body.len() > LARGEST_HEAD
    {
        return Err(Cause::Malformed("a message's properties are too large".into()));
    }
    decode(message)
}

/// Adds the message's body and properties to `frame`.
fn record(
    envelope: &Envelope,
    system: &SystemProperties,
    restored: Option<(&str, &str)>,
    frame: &mut Vec<u8>,
) -> Record {
    let (body, start) = (&*envelope.body, frame.len());
    frame.extend_from_slice(body);
    let (keys, priority) = (system.keys.join(" "), system.priority.map(|it| it.to_string()));
    let own = [
        (properties::TAGS, system.tag.as_deref()),
        (properties::UNIQ_KEY, Some(&*system.id)),
        (properties::KEYS, Some(&*keys)),
        (properties::SHARDING_KEY, system.order_key.as_deref()),
        (properties::TRACE_CONTEXT, system.trace_context.as_deref()),
        (properties::LITE_TOPIC, system.lite_topic.as_deref()),
        (properties::PRIORITY, priority.as_deref()),
    ];
    let own = own.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let users = envelope.properties.iter().map(|(name, value)| (&**name, &**value));
    let pairs = own.chain(restored).chain(users);
    let pairs = pairs.filter(|it| properties::is_encodable(it.0) && properties::is_encodable(it.1));
    frame.extend_from_slice(properties::encode(pairs).as_bytes());

    let codec = (system.encoding == encoding::COMPRESSED).then(|| Codec::of_bytes(body));
    let is_intact = system.digest.as_ref().is_none_or(|digest| matches(digest, body));
    let defaults = Record::default();
    let store_host = system.store_host.parse().map(|it: SocketAddr| it.into());
    let record = Record {
        body: Part::in_frame(start..start + body.len()),
        properties: Part::in_frame(start + body.len()..frame.len()),
        codec: codec.filter(|_| is_intact),
        sys_flag: codec.map_or(0, Codec::sys_flag),
        offset: system.offset.unwrap_or_default().max(0) as u64,
        born_millis: system.born_at.unwrap_or_default().millis(),
        stored_millis: system.stored_at.unwrap_or_default().millis(),
        store_host: store_host.unwrap_or(defaults.store_host),
        reconsume_times: system.attempt.unwrap_or(1).max(1) - 1,
        ..defaults
    };
    if !is_intact {
        record.note_defect(BAD_CHECKSUM);
    }
    record
}

/// A kind of digest that is not known here passes.
fn matches(Digest { kind, checksum }: &Digest, body: &[u8]) -> bool {
    let claimed = || u128::from_str_radix(checksum, 16);
    match *kind {
        digest_type::CRC32 => claimed() == Ok(crc32fast::hash(body).into()),
        digest_type::MD5 => claimed() == Ok(u128::from_be_bytes(Md5::digest(body).into())),
        digest_type::SHA1 => checksum.eq_ignore_ascii_case(&hex(&Sha1::digest(body))),
        _ => true,
    }
}

/// Reads `input` as each thing that the proxy sends.
#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz(input: &[u8]) {
    use super::proto::{AckReply, Command, ReceiveItem, RouteReply, Settings, StatusOnly};

    const LIMIT: usize = 1 << 20;
    let input = Bytes::copy_from_slice(input);
    let options = DecodeOptions { group: "g", max_body_size: LIMIT, namespace: Some("n") };
    let mut messages = Vec::from_iter(half_message(input.clone(), &options));
    for (topic, lite_topics) in [("t", vec![]), ("%RETRY%g", vec![]), ("t", vec!["a".to_owned()])] {
        let source = LeaseSource {
            group: "g".into(),
            topic: topic.into(),
            broker: "b".into(),
            subscription: Default::default(),
            is_orderly: input.len().is_multiple_of(2),
        };
        let mut gathered = Gathered::new(&source, options, &lite_topics);
        let count = (0..2).filter(|_| gathered.add(input.clone()).is_ok()).count();
        let popped = gathered.finish().messages;
        assert_eq!(popped.len(), count);
        messages.extend(popped.into_iter().map(|(message, _)| message));
    }
    for message in messages {
        assert!(message.inflate().is_err() || message.body().len() <= LIMIT);
        let copy = message.detached();
        assert_eq!(format!("{copy:?}"), format!("{message:?}"));
        assert!(copy.properties().eq(message.properties()) && message.attempt() > 0);
    }
    if let Ok(RouteReply { queues }) = decode(input.clone()) {
        assert!(super::routes::route_of(&queues, "a:1").readable_queues("t").len() <= queues.len());
    }
    if let Ok(StatusOnly { status: Some(status) }) = decode(input.clone())
        && let Err(cause) = status.accept(&[])
    {
        assert!(!cause.to_string().contains(char::is_control));
    }
    let _ = (decode::<Command>(input.clone()), decode::<Settings>(input.clone()));
    let _ = (decode::<ReceiveItem>(input.clone()), decode::<AckReply>(input));
}
