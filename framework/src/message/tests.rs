use std::net::SocketAddr;
use std::time::{Duration, UNIX_EPOCH};

use bytes::{Bytes, BytesMut};
use proptest::prelude::*;

use crate::message::{self, DecodeOptions, Decoded, Stop};
use crate::protocol::compression::{Codec, compress};
use crate::protocol::stored::{self, StoredMessage};
use crate::protocol::tests::damaged;
use crate::protocol::{batch, properties, sys_flag};
use crate::{Message, MessageQueue, seeded};

const MAX_BODY: usize = 4 << 20;

fn at(offset: u64, body: &[u8]) -> StoredMessage<'_> {
    StoredMessage { topic: "T", offset, body, ..StoredMessage::default() }
}

fn reply(messages: &[StoredMessage<'_>]) -> Vec<u8> {
    let mut out = BytesMut::new();
    for message in messages {
        stored::encode(message, &mut out);
    }
    out.into()
}

fn read_from(topic: &str, reply: impl Into<Bytes>) -> Decoded {
    let options = DecodeOptions { group: "g", max_body_size: MAX_BODY, namespace: None };
    message::decode(reply.into(), &MessageQueue::new(topic, "a", 0), &options)
}

fn read(reply: impl Into<Bytes>) -> Decoded {
    read_from("T", reply)
}

fn only(message: StoredMessage<'_>) -> Message {
    let [message] = read_from(message.topic, reply(&[message])).messages.try_into().unwrap();
    message
}

fn inner_batch() -> Bytes {
    let entry = |tag: &'static str| batch::Entry {
        flag: 3,
        body: tag.into(),
        properties: properties::encode([("TAGS", tag)]),
    };
    batch::encode(&[entry("x"), entry("y")])
}

#[test]
fn ipv4_and_ipv6_records_mix_in_one_reply() {
    let [v4, v6] =
        ["10.0.0.1:10911", "[::1]:10911"].map(|host| host.parse::<SocketAddr>().unwrap());
    let stored = [(v4, v4), (v6, v4), (v4, v6), (v6, v6)].map(|(born_host, store_host)| {
        StoredMessage { born_host, store_host, commit_log_offset: 255, ..at(0, b"body") }
    });
    let Decoded { messages, stop, .. } = read(reply(&stored));
    assert_eq!((messages.len(), stop), (4, None));
    assert!(messages.iter().all(|message| message.stored_body() == ("body".into(), 0)));
    assert_eq!(messages[1].id(), "0A00000100002A9F00000000000000FF");
    assert_eq!(messages[2].id(), "0000000000000000000000000000000100002A9F00000000000000FF");
}

#[test]
fn a_body_that_will_not_decompress_spares_its_neighbours() {
    let good = compress(Codec::Zlib, b"good");
    let stored: Vec<_> = (0..32)
        .map(|offset| at(offset, if offset == 4 { b"not zlib" } else { &good }))
        .map(|message| StoredMessage { sys_flag: Codec::Zlib.sys_flag(), ..message })
        .collect();
    let Decoded { mut messages, inflated_bytes, stop } = read(reply(&stored));
    assert_eq!((messages.len(), inflated_bytes, stop), (32, 0, None));

    let bad = messages.remove(4);
    assert!(bad.clone().inflate().is_err());
    assert!(bad.defect().unwrap().contains("will not decompress"));
    assert_eq!((bad.body(), bad.stored_body().1), (&b"not zlib"[..], Codec::Zlib.sys_flag()));
    for message in messages {
        assert_eq!((message.body(), message.defect()), (&b"good"[..], None));
    }
}

#[test]
fn a_body_that_fails_its_checksum_is_a_defect() {
    let mut bytes = reply(&[at(0, b"pay 100"), at(1, b"pay 200")]);
    let digit = memchr::memmem::find(&bytes, b"100").unwrap();
    bytes[digit] = b'9';
    let messages = read(bytes).messages;
    assert!(messages[0].defect().unwrap().contains("checksum"));
    assert_eq!(messages[1].defect(), None);
}

#[test]
fn a_body_over_the_limit_is_a_defect_compressed_or_not() {
    let large = vec![0; MAX_BODY + 1];
    let small = compress(Codec::Zstd, &large);
    for (body, sys_flag) in [(&large, 0), (&small, Codec::Zstd.sys_flag())] {
        let message = only(StoredMessage { sys_flag, ..at(0, body) });
        assert!(message.inflate().unwrap_err().contains("max_body_size"));
        assert!(message.body() == *body);
    }
}

#[test]
fn a_body_is_inflated_only_in_the_clone_that_reads_it() {
    let (body, sys_flag) = (vec![7; 100_000], Codec::Zlib.sys_flag());
    let stored = compress(Codec::Zlib, &body);
    let buffered = only(StoredMessage { sys_flag, ..at(0, &stored) });
    let mut called = buffered.clone();
    let bytes = called.body_bytes();
    assert!(bytes == body && called.clone().body().as_ptr() == bytes.as_ptr());
    assert_eq!(called.stored_body(), (stored.into(), sys_flag));
    assert!(called.footprint() < 1000 && called.detached().body() == body);
    called.deflate();
    assert!(bytes.is_unique(), "{} is still buffered", buffered.offset());
}

#[test]
fn a_message_without_its_body_keeps_everything_else() {
    let (properties, sys_flag) = ("TAGS\u{1}t", Codec::Zlib.sys_flag());
    let stored = StoredMessage { properties, sys_flag, stored_millis: 9, ..at(5, &[1; 1000]) };
    let whole = only(stored).redelivered();
    let rest = whole.without_body();
    assert!(whole.has_body() && !rest.has_body() && !rest.detached().has_body());
    assert_eq!(
        (rest.body(), rest.tag(), rest.offset(), rest.attempt()),
        (&[][..], Some("t"), 5, 2)
    );
    assert_eq!((rest.id(), rest.stored_at()), (whole.id(), whole.stored_at()));
    assert_eq!(rest.footprint(), whole.footprint() - 1000);
}

#[test]
fn inner_batches_that_inflate_a_lot_are_left_for_the_next_pull() {
    let entry = batch::Entry { body: vec![0; MAX_BODY / 2].into(), ..Default::default() };
    let body = compress(Codec::Zstd, &batch::encode([&entry]));
    let sys_flag = sys_flag::INNER_BATCH | Codec::Zstd.sys_flag();
    let stored = [10, 15, 20].map(|offset| StoredMessage { sys_flag, ..at(offset, &body) });
    let Decoded { messages, inflated_bytes, stop } = read(reply(&stored));
    assert_eq!((messages.len(), stop), (2, Some(Stop::Full { next: 16 })));
    assert!(inflated_bytes > MAX_BODY);
    assert_eq!(read(reply(&stored[2..])).stop, None);
}

#[test]
fn nothing_is_read_past_broken_framing() {
    let whole = reply(&[at(0, b"a"), at(1, b"b"), at(2, b"c")]);
    let size = whole.len() / 3;
    let with_byte = |at: usize, byte| {
        let mut bytes = whole.clone();
        bytes[size + at] = byte;
        bytes
    };
    let swallows_the_next = with_byte(3, 2 * size as u8);
    let (no_size, no_magic, negative_offset) =
        (with_byte(3, 0), with_byte(4, 0), with_byte(20, 0xFF));
    let cuts = (size + 1..2 * size).map(|length| whole[..length].to_vec());
    for bytes in
        cuts.chain([swallows_the_next, no_size, no_magic, negative_offset, with_byte(84, 0x7F)])
    {
        let Decoded { messages, stop, .. } = read(bytes);
        assert_eq!(messages.len(), 1);
        assert!(matches!(stop, Some(Stop::Broken(_))), "{stop:?}");
    }
}

#[test]
fn an_inner_batch_is_unwrapped_compressed_or_not() {
    let plain = inner_batch();
    let compressed = compress(Codec::Lz4, &plain);
    for (body, codec) in [(&plain[..], 0), (&compressed, Codec::Lz4.sys_flag())] {
        let stored = StoredMessage { sys_flag: sys_flag::INNER_BATCH | codec, ..at(7, body) };
        let messages = read(reply(&[stored])).messages;
        let seen: Vec<_> = messages.iter().map(|m| (m.offset(), m.tag(), m.body())).collect();
        assert_eq!(seen, [(7, Some("x"), &b"x"[..]), (8, Some("y"), b"y")]);
        assert!(messages.iter().all(|m| m.is_inner() && m.flag() == 3 && m.stored_body().1 == 0));
    }
}

#[test]
fn a_broken_or_empty_inner_batch_is_one_message_with_a_defect() {
    for body in [&inner_batch()[..40], b""] {
        let message = only(StoredMessage { sys_flag: sys_flag::INNER_BATCH, ..at(7, body) });
        assert!(message.defect().unwrap().contains("of the batch is broken"));
        assert_eq!(message.body(), body);
    }
}

#[test]
fn properties_that_are_not_utf8_lose_only_their_bad_bytes() {
    let mut bytes =
        reply(&[StoredMessage { properties: "TAGS\u{1}t\u{2}p\u{1}a?", ..at(0, b"x") }]);
    *bytes.last_mut().unwrap() = 0xFF;
    let message = &read(bytes).messages[0];
    assert_eq!(message.properties().collect::<Vec<_>>(), [("TAGS", "t"), ("p", "a\u{FFFD}")]);
    assert_eq!((message.property("p"), message.defect()), (Some("a\u{FFFD}"), None));
}

#[test]
fn only_the_groups_own_retry_topic_shows_the_original_topic() {
    let properties = &properties::encode([("RETRY_TOPIC", "orders")]);
    for (topic, shown) in [("%RETRY%g", "orders"), ("%RETRY%g2", "%RETRY%g2"), ("%DLQ%g", "%DLQ%g")]
    {
        let message = only(StoredMessage { topic, properties, ..at(0, b"x") });
        assert_eq!((message.topic(), message.stored_topic()), (shown, topic));
        assert_eq!(message.detached().topic(), shown);
    }
}

#[test]
fn the_id_is_the_producers_or_else_that_of_the_first_copy() {
    let retried = Message::builder("T").property("ORIGIN_MESSAGE_ID", "first");
    assert_eq!(retried.clone().build().id(), "first");
    assert_eq!(retried.property("UNIQ_KEY", "own").build().id(), "own");
}

#[test]
fn attempts_count_from_one_and_add_local_redeliveries() {
    for (reconsume_times, attempt) in [(-1, 1), (0, 1), (2, 3), (i32::MAX, 1 << 31)] {
        let read_from = |topic| {
            let record = crate::protocol::Record { reconsume_times, ..Default::default() };
            let (queue, is_retry) = (crate::MessageQueue::new(topic, "a", 0), topic == "%RETRY%g");
            Message::from_records(queue, is_retry, None, Bytes::new(), vec![record]).remove(0)
        };
        let message = read_from("%RETRY%g");
        assert_eq!((message.attempt(), read_from("%DLQ%other").attempt()), (attempt, 1));
        assert_eq!(message.redelivered().redelivered().detached().attempt(), attempt + 2);
    }
}

#[test]
fn a_body_is_a_slice_of_the_frame_until_the_message_is_detached() {
    let stored = StoredMessage { properties: "TAGS\u{1}t", ..at(5, &[1; 1000]) };
    let frame = Bytes::from(reply(&[stored]));
    let message = read(frame.clone()).messages.remove(0);
    assert!(frame.as_ptr_range().contains(&message.body_bytes().as_ptr()));

    let copy = message.detached();
    drop(message);
    assert!(frame.is_unique());
    assert_eq!((copy.body(), copy.tag(), copy.offset()), (&[1; 1000][..], Some("t"), 5));
    assert!((1000..1500).contains(&copy.footprint()));
}

#[test]
fn a_built_message_reads_back_and_keeps_its_body_out_of_debug_output() {
    let message =
        Message::builder("T").body("private").tag("a\n").key("k1").key("k2").offset(4).build();
    assert_eq!(message.keys().collect::<Vec<_>>(), ["k1", "k2"]);
    assert_eq!((message.body(), message.offset(), message.attempt()), (&b"private"[..], 4, 1));
    let shown = format!("{message:?}");
    assert!(shown.contains(r#""a\n""#) && !shown.contains("private"), "{shown}");
}

#[test]
#[should_panic(expected = "RocketMQ's separators")]
fn the_builder_refuses_a_property_that_would_read_as_two() {
    let _ = Message::builder("T").property("a", "b\u{2}TAGS\u{1}c");
}

fn varied_reply() -> Vec<u8> {
    let (batch, zlib) = (inner_batch(), compress(Codec::Zlib, b"body"));
    reply(&[
        StoredMessage { properties: "TAGS\u{1}杭州\u{2}KEYS\u{1}a b", ..at(0, b"x") },
        StoredMessage { sys_flag: sys_flag::INNER_BATCH, ..at(1, &batch) },
        StoredMessage { sys_flag: sys_flag::COMPRESSED, ..at(3, &zlib) },
    ])
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_record_survives_encoding_with_a_topic_of_any_length(
        topic in "[a-z]{1,300}",
        (offset, commit_log_offset) in (0..=i64::MAX as u64, 0..=i64::MAX as u64),
        (born, stored) in (0..1_i64 << 42, 0..1_i64 << 42),
        (flag, body, properties) in any::<(i32, Vec<u8>, String)>(),
    ) {
        let message = only(StoredMessage {
            topic: &topic,
            commit_log_offset,
            flag,
            born_millis: born,
            stored_millis: stored,
            properties: &properties,
            ..at(offset, &body)
        });
        let time = |millis| UNIX_EPOCH + Duration::from_millis(millis as u64);
        prop_assert_eq!(message.offset(), offset);
        let digits = format!("{commit_log_offset:016X}");
        prop_assert!(message.offset_id().ends_with(&digits));
        prop_assert_eq!((message.born_at(), message.stored_at()), (time(born), time(stored)));
        prop_assert_eq!((message.body(), message.raw_properties()), (&body[..], &properties[..]));
        prop_assert_eq!((message.flag(), message.defect()), (flag, None));
    }

    #[test]
    fn a_damaged_reply_never_loses_a_record_in_silence(bytes in damaged(varied_reply())) {
        let is_whole = bytes.len() == varied_reply().len();
        let Decoded { messages, stop, .. } = read(bytes);
        prop_assert!(!is_whole || stop.is_some() || messages.len() >= 3);
        for message in messages {
            let copy = message.detached();
            prop_assert_eq!(format!("{copy:?}"), format!("{message:?}"));
            prop_assert!(copy.properties().eq(message.properties()));
            prop_assert_eq!((copy.born_at(), copy.stored_at()), (message.born_at(), message.stored_at()));
        }
    }
}

#[test]
fn only_the_groups_own_retry_from_pop_mode_shows_the_original_topic_and_its_attempt() {
    let shown = |topic, properties| {
        let message = only(StoredMessage { topic, properties, reconsume_times: 2, ..at(0, b"x") });
        (message.detached().topic().to_owned(), message.attempt())
    };
    let (ours, other) = (("T".to_owned(), 3), ("%RETRY%g_T".to_owned(), 1));
    assert_eq!(shown("%RETRY%g+T", ""), ours);
    assert_eq!(shown("%RETRY%g_T", "ORIGIN_GROUP\u{1}g"), ours);
    assert_eq!(shown("%RETRY%g_T", "1ST_POP_TIME\u{1}1"), ours);
    assert_eq!(shown("%RETRY%g_T", "1ST_POP_TIME\u{1}1\u{2}ORIGIN_GROUP\u{1}h"), other);
    assert_eq!(shown("%RETRY%g_T", "1ST_POP_TIME\u{1}1\u{2}RETRY_TOPIC\u{1}T"), ours);
    assert_eq!(shown("%RETRY%g_T", "1ST_POP_TIME\u{1}1\u{2}REAL_TOPIC\u{1}%RETRY%g_T"), other);
    assert_eq!(shown("%RETRY%g_T", ""), other);
}
