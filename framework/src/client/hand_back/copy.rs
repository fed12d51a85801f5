//! A message as a send: for a retry, as a dead letter, or for a replay.

use std::cmp::Reverse;

use crate::Message;
use crate::client::error::{Failure, RequestError};
use crate::client::send::{BROKER_PROPERTIES, Payload};
use crate::message::{LastError, Origin, Wait};
use crate::protocol::compression::{Codec, compress};
use crate::protocol::{properties, sys_flag};

/// The property of a dead letter that says why it was given up.
pub(crate) const DEAD_LETTER_REASON: &str = "DEAD_LETTER_REASON";
/// The property of a dead letter that is not the whole message. It says what is missing.
pub(crate) const DEAD_LETTER_REDUCED: &str = "DEAD_LETTER_REDUCED";
/// The property of a broadcasting group's dead letter that names the member who gave it up.
pub(crate) const DEAD_LETTER_MEMBER: &str = "DEAD_LETTER_MEMBER";
const LONGEST_REASON: usize = 2048;
/// The longest id, tag or list of keys that a reduced letter keeps.
const LONGEST_KEPT: usize = 1024;
/// The bytes that a reduced letter has for the properties that it keeps.
const KEPT_PROPERTIES: usize = 16 * 1024;

/// Properties that a copy sets anew, or that would have it held back, misrouted or stored without
/// the wait for disk and replica.
const NOT_COPIED: [&str; 25] = [
    properties::UNIQ_KEY,
    properties::ORIGIN_MESSAGE_ID,
    properties::RETRY_TOPIC,
    Origin::PROPERTY,
    Wait::PROPERTY,
    LastError::PROPERTY,
    properties::WAIT,
    properties::DELAY,
    properties::REAL_TOPIC,
    properties::REAL_QID,
    properties::TRAN_MSG,
    properties::TIMER_DELAY_SEC,
    properties::TIMER_DELAY_MS,
    properties::TIMER_DELIVER_MS,
    properties::TIMER_DEL_UNIQKEY,
    "TIMER_OUT_MS",
    "TIMER_ENQUEUE_MS",
    "TIMER_DEQUEUE_MS",
    "TIMER_ROLL_TIMES",
    "TIMER_ROLL_LABEL",
    "TIMER_DELAY_LEVEL",
    "INNER_NUM",
    "INNER_MULTI_DISPATCH",
    "INNER_MULTI_QUEUE_OFFSET",
    "__CRC32#",
];

/// As a limit on retries, it means the dead-letter topic.
const GIVE_UP: i32 = -1;
/// As a limit on retries. Our own policy decides when to give up, not the broker's.
pub(in crate::client) const NO_LIMIT: i32 = i32::MAX;

/// How much of a message its dead letter holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    Whole,
    FewerProperties,
    /// The body only names the message.
    Note,
}

impl Extent {
    pub fn smaller(self) -> Option<Self> {
        match self {
            Self::Whole => Some(Self::FewerProperties),
            Self::FewerProperties => Some(Self::Note),
            Self::Note => None,
        }
    }

    pub fn loss(self) -> Option<&'static str> {
        match self {
            Self::Whole => None,
            Self::FewerProperties => Some("its largest properties are missing"),
            Self::Note => Some("its body and most of its properties are missing"),
        }
    }
}

pub(super) struct Letter<'a> {
    pub reason: &'a str,
    pub member: Option<&'a str>,
    pub extent: Extent,
}

/// A copy that has used up `count` attempts. It has no delay yet, and the `error` if that fits.
pub(super) fn retry(
    group: &str,
    message: &Message,
    count: u32,
    error: Option<&str>,
) -> Result<Payload, RequestError> {
    if is_damaged(message) {
        // The broker would give the copy a valid checksum.
        return Err(RequestError::new(Failure::Unfit("it is damaged")));
    }
    let names = names(message, message.id(), message.whole_topic(), &message.origin());
    let mut copy = assemble(message, names, copied_properties(message), (count, NO_LIMIT));
    let (room, (count, _)) = (room(group, &copy)?, copy.reconsume.unwrap_or_default());
    let error = error.map(|error| (LastError::PROPERTY, LastError::encode(error, count)));
    copy.properties.extend(Some(properties::encode(error)).filter(|it| it.len() <= room));
    Ok(copy)
}

pub(super) fn dead_letter(
    group: &str,
    message: &Message,
    &Letter { reason, member, extent }: &Letter<'_>,
) -> Result<Payload, RequestError> {
    let damage = is_damaged(message).then_some("its body is damaged");
    let loss = extent.loss().or(damage).or(message.property(DEAD_LETTER_REDUCED));
    let id = if extent == Extent::Whole { message.id() } else { cut(message.id(), LONGEST_KEPT) };
    let origin = message.origin();
    let mut own = names(message, id, cut(message.whole_topic(), LONGEST_KEPT), &origin);
    own += &properties::encode([
        (DEAD_LETTER_REDUCED, loss.unwrap_or_default()),
        (DEAD_LETTER_MEMBER, member.unwrap_or_default()),
    ]);
    let mut kept = Vec::from_iter(copied_properties(message).filter(|(name, _)| {
        ![DEAD_LETTER_REASON, DEAD_LETTER_REDUCED, DEAD_LETTER_MEMBER].contains(name)
    }));
    match extent {
        Extent::Whole => {}
        Extent::FewerProperties => drop_largest(&mut kept),
        Extent::Note => kept.retain(|(name, value)| {
            [properties::TAGS, properties::KEYS].contains(name) && value.len() <= LONGEST_KEPT
        }),
    }
    let mut letter = assemble(message, own, kept.into_iter(), (message.attempt(), GIVE_UP));
    if extent == Extent::Note {
        let note = format!("No broker took a copy of the message {id}. It is in {origin}.");
        (letter.body, letter.sys_flag) = (note.into(), 0);
    }
    let reason = cut(reason, room(group, &letter)?.min(LONGEST_REASON));
    let reason = reason.replace(char::is_control, " ");
    letter.properties += &properties::encode([(DEAD_LETTER_REASON, reason)]);
    Ok(letter)
}

/// A dead letter as a first delivery of the message that was sent to `topic`.
#[cfg(any(feature = "cli", all(test, feature = "testing")))]
pub(in crate::client) fn replay(letter: &Message, topic: &str, mark: (&str, &str)) -> Payload {
    let origin = letter.property(Origin::PROPERTY).and_then(Origin::parse);
    let names = names(letter, letter.id(), topic, &origin.unwrap_or_else(|| letter.origin()));
    let kept =
        copied_properties(letter).filter(|(name, _)| ![DEAD_LETTER_REASON, mark.0].contains(name));
    assemble(letter, names + &properties::encode([mark]), kept, (0, NO_LIMIT))
}

/// The properties by which a copy is known as the same message.
fn names(message: &Message, id: &str, topic: &str, origin: &Origin) -> String {
    let first_id = message.property(properties::ORIGIN_MESSAGE_ID).unwrap_or(message.offset_id());
    properties::encode([
        (properties::UNIQ_KEY, id),
        (properties::ORIGIN_MESSAGE_ID, cut(first_id, LONGEST_KEPT)),
        (properties::RETRY_TOPIC, topic),
        (Origin::PROPERTY, cut(&origin.encode(), LONGEST_KEPT)),
    ])
}

fn copied_properties(message: &Message) -> impl Iterator<Item = (&str, &str)> {
    message.properties().filter(|(name, _)| !NOT_COPIED.contains(name))
}

fn assemble<'a>(
    message: &Message,
    own: String,
    kept: impl Iterator<Item = (&'a str, &'a str)>,
    (count, limit): (u32, i32),
) -> Payload {
    let (body, flags) = message.stored_body();
    let mut copy = Payload {
        body,
        properties: properties::encode(kept) + &own,
        sys_flag: flags & !sys_flag::TRANSACTION,
        flag: message.flag(),
        // A 4.9 broker gives up a message whose count has reached the limit.
        reconsume: Some((i32::try_from(count).unwrap_or(NO_LIMIT).min(NO_LIMIT - 1), limit)),
        born_millis: Some(message.born_millis()),
        ..Payload::default()
    };
    // Every version of every client reads zlib.
    if copy.body.is_empty() {
        // A send must have a body, and compressing gives it one.
        (copy.body, copy.sys_flag) = (compress(Codec::Zlib, &[]).into(), Codec::Zlib.sys_flag());
    } else if message.is_inner() && copy.sys_flag & sys_flag::COMPRESSED == 0 {
        // Its batch may have fitted only because that was compressed.
        copy.compress(Codec::Zlib);
    }
    copy
}

/// The bytes of properties that the copy can still take.
///
/// A broker adds some when a delay ends, and then drops a message that has no room for them.
fn room(group: &str, copy: &Payload) -> Result<usize, RequestError> {
    let used = copy.properties.len() + group.len() + BROKER_PROPERTIES;
    let room = properties::MAX_LENGTH.checked_sub(used);
    room.ok_or_else(|| RequestError::new(Failure::Unfit("its properties are too long")))
}

/// A body that is merely over `max_body_size` is intact.
fn is_damaged(message: &Message) -> bool {
    message.defect().is_some_and(|defect| !defect.contains("`max_body_size`"))
}

fn drop_largest(pairs: &mut Vec<(&str, &str)>) {
    let size = |(name, value): &(&str, &str)| name.len() + value.len() + 2;
    pairs.sort_by_key(|pair| Reverse(size(pair)));
    let mut total: usize = pairs.iter().map(size).sum();
    pairs.retain(|pair| {
        let fits = total <= KEPT_PROPERTIES;
        total -= if fits { 0 } else { size(pair) };
        fits
    });
}

fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
