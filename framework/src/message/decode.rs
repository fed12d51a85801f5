//! Turns the reply to a pull into messages.

use bytes::Bytes;

use super::{Message, Reply};
use crate::MessageQueue;
use crate::protocol::compression::{self, Codec};
use crate::protocol::{
    DecodeError, Part, RETRY_PREFIX, Reader, Record, batch, properties, stored, sys_flag,
};

/// The defect of a message whose body cannot be trusted.
pub(crate) const BAD_CHECKSUM: &str =
    "the body does not match its checksum: it was damaged in storage or in transit";

/// Once a reply has inflated by this much, the rest of it is left for another pull.
pub(crate) const INFLATION_LIMIT: usize = 4 << 20;

/// The most messages that a broker returns from one pull, unless it is set otherwise.
const USUAL_COUNT: usize = 32;

#[derive(Debug, Clone, Copy)]
pub(crate) struct DecodeOptions<'a> {
    /// The reading group. Messages in its retry topic show their original topic.
    pub(crate) group: &'a str,
    /// A larger body, once decompressed, is a defect.
    pub(crate) max_body_size: usize,
    /// It is left out of the topic that messages show.
    pub(crate) namespace: Option<&'a str>,
}

#[derive(Debug)]
pub(crate) struct Decoded {
    /// In stored order. An inner batch comes whole, so the first few can lie below the offset
    /// that was pulled.
    pub(crate) messages: Vec<Message>,
    /// The memory that unpacking inner batches and repairing properties took, beside the frame.
    pub(crate) inflated_bytes: usize,
    /// Why the reply was not read to its end. If set, its `nextBeginOffset` does not apply.
    pub(crate) stop: Option<Stop>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Stop {
    /// At least one message was decoded, and the rest has to be pulled again from `next`.
    Full { next: u64 },
    /// Nothing past the last decoded message can be trusted.
    Broken(DecodeError),
}

/// Decodes the body of a pull's reply.
///
/// Only inner batches are checked and inflated here. Any other body is left to whoever reads it,
/// which is usually a worker: see [`Message::defect`].
pub(crate) fn decode(body: Bytes, queue: &MessageQueue, options: &DecodeOptions<'_>) -> Decoded {
    let mut reader = Reader::new(&body);
    let mut unpacker =
        Unpacker { frame: &body, max_body_size: options.max_body_size, inflated_bytes: 0 };
    let mut records = Vec::with_capacity((body.len() / stored::MIN_SIZE).min(USUAL_COUNT));
    let mut stop = None;
    while stop.is_none() && !reader.is_empty() {
        let start = reader.position();
        match stored::read(&mut reader) {
            Ok((record, _)) if unpacker.inflated_bytes >= INFLATION_LIMIT => {
                stop = Some(Stop::Full { next: end_of(&records).unwrap_or(record.offset) });
            }
            Ok((record, _)) => {
                records.push(record);
                unpacker.unpack_last(&mut records);
            }
            Err(error) => {
                stop = Some(Stop::Broken(DecodeError::new(format_args!(
                    "the message at byte {start} of the reply is broken: {error}"
                ))));
            }
        }
    }
    let inflated_bytes = unpacker.inflated_bytes;
    records.shrink_to_fit();
    Decoded { messages: assemble(body, records, queue, options), inflated_bytes, stop }
}

/// Like [`decode`], for records that have not come in the stored layout.
#[cfg(feature = "grpc")]
pub(crate) fn from_records(
    frame: Bytes,
    records: Vec<Record>,
    queue: &MessageQueue,
    options: &DecodeOptions<'_>,
) -> Vec<Message> {
    let unpacker =
        Unpacker { frame: &frame, max_body_size: options.max_body_size, inflated_bytes: 0 };
    records.iter().for_each(|record| unpacker.check_size(record));
    assemble(frame, records, queue, options)
}

fn assemble(
    body: Bytes,
    records: Vec<Record>,
    queue: &MessageQueue,
    options: &DecodeOptions<'_>,
) -> Vec<Message> {
    let suffix =
        queue.topic().strip_prefix(RETRY_PREFIX).and_then(|it| it.strip_prefix(options.group));
    let reply = Reply {
        is_retry: suffix == Some(""),
        popping_group: suffix
            .filter(|it| it.starts_with(['_', '+']))
            .and(options.group.len().try_into().ok()),
        namespace: options.namespace.map(Box::from),
        max_body_size: options.max_body_size,
        ..Reply::new(queue.clone(), body, records)
    };
    reply.into_messages()
}

/// Keeps the messages before the first whose offset is out of order or range. True if there is one.
///
/// The checksum covers only the body, so a damaged offset would otherwise hide its message.
pub(crate) fn cut_at_misplaced(messages: &mut Vec<Message>, offsets: std::ops::Range<u64>) -> bool {
    let mut previous = None;
    let misplaced = messages.iter().position(|message| {
        let offset = message.offset();
        // A pull into the middle of a batch returns all of the batch.
        let in_range = offsets.contains(&offset) || (message.is_inner() && offset < offsets.end);
        previous.replace(offset) >= Some(offset) || !in_range
    });
    misplaced.inspect(|place| messages.truncate(*place)).is_some()
}

/// Stands for the record at `offset`, which cannot be read, so that it can be dead-lettered.
pub(crate) fn unreadable(
    bytes: Bytes,
    queue: &MessageQueue,
    offset: u64,
    cause: &str,
) -> Vec<Message> {
    let id = format!("{queue}@{offset}");
    let record = Record {
        body: Part::owned(bytes),
        properties: Part::owned(properties::encode([(properties::UNIQ_KEY, &id)])),
        offset,
        // As with a damaged batch, no filter can tell whose it is.
        is_inner: true,
        ..Record::default()
    };
    record.note_defect(format_args!("the stored record {id} is damaged: {cause}"));
    Reply::new(queue.clone(), Bytes::new(), vec![record]).into_messages()
}

/// Stands for a message of which only the topic and the properties are known.
pub(crate) fn outline(topic: &str, properties: &str) -> Message {
    let record = Record { properties: Part::owned(properties.to_owned()), ..Record::default() };
    Reply::new(MessageQueue::new(topic, "", 0), Bytes::new(), vec![record]).into_message()
}

/// One past the last record, unless that is a damaged batch, whose length is unknown.
///
/// Nothing checks the offset of a record that is left out, so going on there could skip some.
fn end_of(records: &[Record]) -> Option<u64> {
    let last = records.last().filter(|last| !last.is_inner || last.defect().is_none())?;
    Some(last.offset + 1)
}

/// Unlike the standard one, this does not go through the last bytes one by one.
#[inline(always)]
fn is_ascii(text: &[u8]) -> bool {
    let Some(last) = text.last_chunk() else { return text.is_ascii() };
    let words = text.as_chunks().0.iter().map(|word| u128::from_ne_bytes(*word));
    words.fold(u128::from_ne_bytes(*last), |bits, word| bits | word)
        & u128::from_ne_bytes([0x80; 16])
        == 0
}

/// A checksum of 0 is what Java's encoder writes where nobody has set one.
#[inline]
pub(super) fn matches_checksum(record: &Record, frame: &[u8]) -> bool {
    record.checksum == 0 || record.checksum == stored::checksum(record.body.get(frame))
}

/// Turns records as stored into records as a handler sees them.
struct Unpacker<'a> {
    frame: &'a Bytes,
    max_body_size: usize,
    inflated_bytes: usize,
}

impl Unpacker<'_> {
    /// It works in place, because moving a record costs as much as reading it.
    fn unpack_last(&mut self, records: &mut Vec<Record>) {
        let Some(record) = records.last_mut() else { return };
        record.is_inner = record.sys_flag & sys_flag::INNER_BATCH == sys_flag::INNER_BATCH;
        record.sys_flag &=
            !(sys_flag::INNER_BATCH | sys_flag::BORN_HOST_V6 | sys_flag::STORE_HOST_V6);
        self.repair_properties(record);
        match self.open(record) {
            Ok(None) => self.check_size(record),
            Ok(Some(entries)) => self.replace_last(records, entries),
            Err(defect) => _ = record.note_defect(defect),
        }
    }

    fn repair_properties(&mut self, record: &mut Record) {
        let text = record.properties.get(self.frame);
        if !is_ascii(text) && str::from_utf8(text).is_err() {
            let repaired = String::from_utf8_lossy(text).into_owned();
            self.inflated_bytes += repaired.len();
            record.properties = Part::owned(repaired);
        }
    }

    /// Returns the body's entries if it is an inner batch.
    fn open(&mut self, record: &mut Record) -> Result<Option<Vec<batch::Entry>>, DecodeError> {
        if record.is_inner && !matches_checksum(record, self.frame) {
            return Err(DecodeError::new(BAD_CHECKSUM));
        }
        let body = record.body.get(self.frame);
        match Codec::of(record.sys_flag)? {
            Some(codec) if record.is_inner => {
                let batch = compression::decompress(codec, body, self.max_body_size)?;
                self.inflated_bytes += batch.len();
                (record.body, record.checksum) = (Part::owned(batch), 0);
            }
            Some(codec) => {
                record.codec = Some(codec);
                return Ok(None);
            }
            None => {}
        }
        record.sys_flag &= !(sys_flag::COMPRESSED | sys_flag::CODEC);
        record.is_inner.then(|| batch::decode(&record.body.share(self.frame))).transpose()
    }

    fn replace_last(&mut self, records: &mut Vec<Record>, entries: Vec<batch::Entry>) {
        let Some(outer) = records.pop() else { return };
        for (entry, offset) in entries.into_iter().zip(outer.offset..) {
            self.inflated_bytes += size_of::<(Record, Bytes, Bytes)>() + entry.properties.len();
            let record = Record {
                body: Part::owned(entry.body),
                properties: Part::owned(entry.properties),
                checksum: 0,
                flag: entry.flag,
                offset,
                ..outer.clone()
            };
            self.check_size(&record);
            records.push(record);
        }
    }

    fn check_size(&self, record: &Record) {
        let (size, limit) = (record.body.get(self.frame).len(), self.max_body_size);
        if size > limit && record.codec.is_none() {
            // Raising the limit would not help a body that is damaged too.
            if !matches_checksum(record, self.frame) {
                record.note_defect(BAD_CHECKSUM);
            }
            record.note_defect(format_args!(
                "the body has {size} bytes, more than {limit}; raise `max_body_size` to accept it"
            ));
        }
    }
}
