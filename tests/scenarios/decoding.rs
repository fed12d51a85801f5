//! Unusual and broken input from the network.

use harness::{
    Call, Draft, Fixture, Frame, Journal, Recorder, Relay, Stored, code, numbers, start, stop,
};
use regex_lite::Regex;
use rocketmq_actors::{App, Json, State, consumer, handlers};

const FROM_FIRST: &str = "group.start_from = 'first'";

/// Passes each record of the topic's pull replies through `rewrite`.
fn rewrite_records(relay: &Relay, fixture: &Fixture, rewrite: fn(u64, &mut Vec<u8>)) {
    let topic = fixture.topic.clone();
    relay.intercept(async move |call| {
        let is_ours = call.frame.code == code::PULL && call.frame.field("topic") == topic;
        let reply = call.forward().await?;
        if !is_ours {
            return Some(reply);
        }
        let records = Stored::parse_all(reply.body.clone()).into_iter().flat_map(|stored| {
            let mut record = stored.record.to_vec();
            rewrite(stored.offset, &mut record);
            record
        });
        Some(reply.with_body(Vec::from_iter(records)))
    });
}

#[tokio::test]
async fn replies_parse_with_bare_numbers_quoted_numbers_and_objects_as_keys() {
    const OBJECT_KEYS: &str = r#"{"laterTable":{{"brokerName":"}:","queueId":0}:5,{"a":{0:1}}:6},"#;
    for key in ["$1$2:", r#"$1"$2":"#] {
        let (fixture, relay) = Fixture::new(2).await.relayed().await;
        let numeric_key = Regex::new(r#"([{,])"?(\d+)"?:"#).unwrap();
        let restyle = move |reply: Frame| {
            let text = numeric_key.replace_all(&reply.text(), key).replacen('{', OBJECT_KEYS, 1);
            reply.with_body(text)
        };
        relay.intercept(async move |call| match call.frame.code {
            code::ROUTE | code::MEMBERS | code::LOCK | code::ALL_OFFSETS => {
                call.forward().await.map(restyle)
            }
            _ => call.forward().await,
        });
        fixture.publish(0..4).await;
        let seen = Recorder::default();
        let app = fixture.start(&seen, "").await;

        fixture.publish(4..8).await;
        fixture.until_committed(8).await;
        stop(app).await;
        assert_eq!(numbers(&seen.began.all()), [4, 5, 6, 7]);
        let warnings = fixture.logs().matching(|log| log.warns_of(""));
        assert!(warnings.is_empty(), "{warnings:?}");
    }
}

#[tokio::test]
async fn one_pull_may_mix_records_with_ipv4_and_ipv6_hosts() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    rewrite_records(&relay, &fixture, |offset, record| {
        // Each bit of the offset widens one host, the later one first so that places stay valid.
        for (bit, flag, place) in [(1, 0x20, 64), (2, 0x10, 48)] {
            if offset & bit != 0 {
                record[39] |= flag;
                record.splice(place..place + 4, std::net::Ipv6Addr::LOCALHOST.octets());
            }
        }
        let size = record.len() as u32;
        record[..4].copy_from_slice(&size.to_be_bytes());
    });
    fixture.publish(0..12).await;
    let seen = Recorder::default();
    let app = fixture.start(&seen, FROM_FIRST).await;

    assert_eq!(numbers(&seen.done.count(12).await), Vec::from_iter(0..12));
    stop(app).await;
}

#[tokio::test]
async fn a_body_that_will_not_decompress_is_dead_lettered_and_its_neighbours_are_handled() {
    for (codec, flags) in [("zlib", 0x301), ("LZ4", 0x101), ("zstd", 0x201), ("unknown", 0x701)] {
        let fixture = Fixture::new(1).await;
        fixture.publish(0..4).await;
        fixture.publish([Draft::from("not compressed at all").flags(flags)]).await;
        fixture.publish(5..32).await;
        let seen = Recorder::default();
        let app = fixture.start(&seen, FROM_FIRST).await;

        fixture.until_committed(32).await;
        stop(app).await;
        assert_eq!(numbers(&seen.began.all()), Vec::from_iter((0..4).chain(5..32)), "{codec}");
        let [letter] = &fixture.dead_letters(1).await[..] else { panic!("several dead letters") };
        assert_eq!((&letter.body[..], letter.flags), (&b"not compressed at all"[..], flags));
        assert!(letter.property("DEAD_LETTER_REASON").contains("compress"), "{letter:?}");
        let report = fixture.logs().find("the report", |log| log.warns_of("compress")).await;
        assert_eq!(report.field("offset"), "4");
    }
}

#[tokio::test]
async fn the_offset_does_not_pass_a_record_whose_framing_broke_on_its_way() {
    let check = async |damage| {
        let (fixture, relay) = Fixture::new(1).await.relayed().await;
        rewrite_records(&relay, &fixture, damage);
        fixture.publish(0..32).await;
        let seen = Recorder::default();
        let app = fixture.start(&seen, FROM_FIRST).await;

        fixture.logs().find("a warning", |log| log.warns_of(&fixture.topic)).await;
        let is_data = |(request, reply): &&(harness::Request, Frame)| {
            request.frame.code == code::PULL && reply.code == 0
        };
        relay.replies.until("more tries", |all| all.iter().filter(is_data).count() >= 3).await;
        assert!(relay.highest_commit(&fixture.topic) <= Some(4));

        relay.intercept(Call::forward);
        fixture.until_committed(32).await;
        stop(app).await;
        assert_eq!(numbers(&seen.began.all()), Vec::from_iter(0..32));
    };
    futures::future::join_all(DAMAGES.map(|damage| check(damage))).await;
}

fn spoil<const PLACE: usize, const WORD: u32>(offset: u64, record: &mut Vec<u8>) {
    if offset == 4 {
        record.splice(PLACE..PLACE + 4, WORD.to_be_bytes());
    }
}

/// The record's size, twice, its magic number and its offset.
const DAMAGES: [fn(u64, &mut Vec<u8>); 4] =
    [spoil::<0, 0>, spoil::<0, 0x7FFF_FFFF>, spoil::<4, 0>, spoil::<24, 0x7FFF_FFFF>];

#[tokio::test]
async fn a_record_that_stays_broken_becomes_a_dead_letter_that_names_it() {
    let check = async |damage| {
        let (fixture, relay) = Fixture::new(1).await.relayed().await;
        rewrite_records(&relay, &fixture, damage);
        let tag = |number| if number == 3 { "other" } else { "ours" };
        fixture.publish((0..8).map(|number| Draft::from(number).tag(tag(number)))).await;
        let seen = Recorder::default();
        let app =
            fixture.start(&seen, &format!("{FROM_FIRST}\nhandlers.record.tag = 'ours'")).await;

        fixture.until_committed(8).await;
        stop(app).await;
        assert_eq!(numbers(&seen.began.all()), [0, 1, 2, 5, 6, 7]);
        let letters = fixture.dead_letters(1).await;
        let reason = &letters[0].properties["DEAD_LETTER_REASON"];
        assert!(
            letters.len() == 1 && reason.contains(&format!("{}@4", fixture.queues[0])),
            "{reason}"
        );
    };
    futures::future::join_all(DAMAGES.map(|damage| check(damage))).await;
}

#[derive(serde::Deserialize)]
struct Order {
    id: u32,
}

#[consumer(topic = "unset")]
async fn bill(Json(order): Json<Order>, State(billed): State<Journal<u32>>) {
    billed.push(order.id);
}

#[tokio::test]
async fn a_body_of_the_wrong_shape_is_dead_lettered_at_once_with_the_reason() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let billed = Journal::<u32>::default();
    let config = fixture.config("group = { handlers = ['bill'], concurrency = 1 }");
    let app = start(App::new(config).state(billed.clone()).handlers(handlers![bill])).await;
    fixture.publish([r#"{"id":1}"#, "42", r#"{"id":3}"#]).await;

    fixture.until_committed(3).await;
    stop(app).await;
    assert_eq!(billed.all(), [1, 3]);
    assert!(relay.sent(code::SEND).len() == 1, "it was retried");
    let letter = fixture.dead_letters(1).await.remove(0);
    assert_eq!(letter.body, "42");
    assert!(letter.property("DEAD_LETTER_REASON").contains("expected struct Order"), "{letter:?}");
    let log = fixture.logs().find("the reason", |log| log.warns_of("expected struct Order")).await;
    let place = ["topic", "broker", "queue", "offset"].map(|name| log.field(name));
    assert_eq!(place, [&fixture.topic, harness::BROKER_A, "0", "1"]);
    assert_eq!(fixture.metric("handler_failures_total", &[("cause", "undecodable")]), Some(1.0));
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_body_that_inflates_to_gigabytes_is_dead_lettered_without_that_memory() {
    // A zstd frame of 65,536 blocks, each of which repeats one byte 128 Ki times: 8 GiB.
    let block = |last: u8| [2 | last, 0, 0x10, b'x'];
    let header = [0x28, 0xB5, 0x2F, 0xFD, 0, 0x58];
    let bomb = [&header[..], &block(0).repeat(65_535), &block(1)].concat();
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    fixture.publish([Draft::new(bomb).flags(0x201), Draft::from("after")]).await;
    let member = fixture.member(&seen, FROM_FIRST, harness::Behaviour::default());

    let reason = fixture.dead_letters(1).await[0].property("DEAD_LETTER_REASON").to_owned();
    assert!(reason.contains("decompresses to more than 33554432 bytes"), "{reason}");
    assert_eq!(seen.done.count(1).await[0].body, "after");
    assert!(member.peak_memory() < 128 << 20, "{} bytes", member.peak_memory());
}
