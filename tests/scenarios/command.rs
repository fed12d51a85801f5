//! The `rmqa` command.

use std::time::{Duration, Instant};

use harness::{
    BROKER_A, BROKER_B, Call, Draft, Fixture, Gate, Recorder, Signal, code, eventually, numbers,
    rmqa, spawn_rmqa, stop, unique, until_reason,
};
use rocketmq_actors::Outcome;
use serde_json::json;

use crate::reload::Mounted;

const HOSTILE: &str = "a\u{1b}[2J\u{9b}\u{202e}\u{7}b";
const NO_STOCK: &str = "shelf 4 \u{202e}is empty";

#[track_caller]
fn assert_harmless(text: &str) {
    assert!(!text.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'), "{text:?}");
}

#[tokio::test]
async fn a_topic_is_created_listed_filled_and_read_without_a_group() {
    let (mut fixture, relay) = Fixture::new(1).await.relayed().await;
    fixture.topic = unique("made");
    assert!(
        fixture
            .rmqa("topic create TOPIC --queues 1")
            .await
            .text()
            .contains("has 2 queues on 2 brokers")
    );
    assert!(fixture.rmqa("topic list").await.text().contains(&fixture.topic));
    let send =
        fixture.fill_in("send TOPIC --lines --order-key k --tag paid --property region=eu --json");
    let input = format!("\u{feff}one\r\n\r\n{HOSTILE}\n");
    assert_eq!(rmqa(&fixture.name_server, &send, input.as_bytes()).await.json()[1]["offset"], 1);
    fixture.rmqa("send TOPIC unwanted --tag other").await.text();

    let tail = "tail TOPIC --from first --count 2 --tag paid --sql region='eu'";
    let text = fixture.rmqa(tail).await.text();
    assert!(
        text.contains("tag paid  order key k\n  one\n") && text.contains("a\\u{1b}[2J"),
        "{text}"
    );
    assert_harmless(&text);
    let ran = fixture.rmqa(&format!("{tail} --json")).await;
    assert_harmless(&ran.out);
    assert_eq!(ran.json()[1]["body"], HOSTILE);
    assert_eq!(fixture.rmqa("tail TOPIC --from 1h --no-follow --json").await.json().len(), 3);
    assert!(relay.sent(code::HEARTBEAT).is_empty() && relay.sent(code::COMMIT).is_empty());
}

#[tokio::test]
async fn exit_codes_tell_a_mistake_from_a_failure() {
    let fixture = Fixture::new(1).await;
    for (arguments, code, words) in [
        ("send no_such_topic hello", 1, "does not exist"),
        ("status GROUP", 1, "no broker knows the group"),
        ("lag -n 127.0.0.1:1 GROUP", 1, "no name server answered"),
        ("check --config absent.toml", 2, "cannot read"),
        ("lag", 2, "name a group"),
        ("send TOPIC", 2, "the body is empty"),
        ("reset GROUP --topic TOPIC --to yesterday", 2, "a time ago"),
        ("reset GROUP --topic TOPIC --to 0", 2, "write `first`"),
        ("dlq replay GROUP", 2, "--all"),
        ("dlq replay GROUP --all --rate 0", 2, "--rate"),
        ("lag GROUP", 1, "no broker knows the group"),
        ("dlq list GROUP", 1, "no broker knows the group"),
        ("dlq replay GROUP --all", 1, "no broker knows the group"),
        ("reset GROUP --topic TOPIC --to last --execute", 1, "no broker knows the group"),
        ("reset GROUP --topic TOPIC --queue a --to last", 2, "broker-a/0"),
        ("reset GROUP --topic TOPIC --offset 0", 2, "--queue"),
        ("top GROUP", 2, "needs a terminal"),
    ] {
        let ran = fixture.rmqa(arguments).await;
        assert!(ran.code == code && ran.errors.contains(words), "{arguments}: {ran:?}");
    }
    assert_eq!(fixture.committed().await, [None]);
    assert!(fixture.rmqa("completions bash").await.text().contains("replay"));
}

#[tokio::test]
async fn check_holds_the_cluster_against_the_file_and_changes_nothing() {
    let (fixture, relay) = Fixture::new(2).await.relayed().await;
    let file = Mounted::new(&fixture, "handlers.record.sql = 'total > 1'");
    let check = format!("check --config {}", file.path().display());
    let text = fixture.rmqa(&check).await.text();
    assert!(text.contains("can evaluate SQL") && text.contains(", 2 queues"), "{text}");

    relay.refuse(&[code::QUERY_OFFSET], 16, "no permission");
    let ran = fixture.rmqa(&check).await;
    assert!(ran.code == 1 && ran.out.contains("Sub on the group"), "{ran:?}");
    file.set("handlers.record.topic = 'no_such_topic'");
    assert!(fixture.rmqa(&check).await.out.contains("no_such_topic does not exist"));
    assert!(
        [code::HEARTBEAT, code::PULL, code::COMMIT].iter().all(|code| relay.sent(*code).is_empty())
    );
}

#[tokio::test]
async fn lag_names_each_queues_owner_and_keeps_watching() {
    let (fixture, gate) = (Fixture::on(&[BROKER_A, BROKER_B], 1).await, Gate::default());
    let app = fixture.start(&Recorder::holding("1", &gate), "").await;
    fixture.publish(0..10).await;
    fixture.until_committed(5).await;
    until_reason(&app, "it is inside").await;
    let text = fixture.rmqa("lag GROUP --interval 100ms").await.text();
    let line = Vec::from_iter(text.lines().nth(1).unwrap().split_whitespace().take(3));
    assert!(line == [&fixture.group, "1", "5"] && text.contains("stalled  ██████████"), "{text}");

    let watch = spawn_rmqa(
        &fixture.name_server,
        &fixture.fill_in("lag GROUP --topic TOPIC --watch --interval 100ms --json"),
    );
    let stuck = watch.events.count(1).await[0]["queues"][1].clone();
    assert_eq!(
        json!([stuck["owners"], stuck["lag"], stuck["seconds_to_catch_up"]]),
        json!([[app.client_id()], 5, null])
    );
    gate.open();
    let caught_up = watch.events.find("no lag", |report| report["lag"] == 0).await;
    assert!(caught_up["queues"][1]["rate"].as_f64() > Some(0.0));
    stop(app).await;
}

#[tokio::test]
async fn reset_changes_nothing_without_execute_and_moves_a_group_with_or_without_members() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let app = fixture.start(&seen, "").await;
    let mark = humantime::format_rfc3339_millis(fixture.publish_then_mark(0..6).await);
    fixture.publish(6..10).await;
    fixture.until_committed(10).await;
    let text = fixture.rmqa(&format!("reset GROUP --topic TOPIC --to {mark}")).await.text();
    assert!(text.contains("repeats 4 messages") && text.contains("--execute"), "{text}");
    assert_eq!(fixture.committed().await, [Some(10)]);

    fixture.rmqa("reset GROUP --topic TOPIC --to first --execute").await.text();
    fixture.publish([10]).await;
    seen.done.until("the repeats", |all| all.iter().filter(|it| it.body == "9").count() == 2).await;
    fixture.until_committed(11).await;
    stop(app).await;
    fixture.rmqa(&format!("reset GROUP --topic TOPIC --to {mark} --execute")).await.text();
    assert_eq!(fixture.committed().await, [Some(6)]);
}

#[tokio::test]
async fn a_replay_selects_reaches_only_its_group_and_resumes_where_it_was_cut_off() {
    let ((fixture, relay), mended) = (Fixture::new(1).await.relayed().await, Gate::default());
    let (is_mended, bystander) = (mended.clone(), Recorder::default());
    let seen = Recorder::with(async move |_| {
        if is_mended.is_open() { Outcome::Done } else { Outcome::dead_letter(HOSTILE) }
    });
    let (app, other) =
        (fixture.start(&seen, "").await, fixture.other_group().start(&bystander, "").await);
    fixture.publish((0..6).map(|n| Draft::from(n).tag(if n == 1 { "odd" } else { HOSTILE }))).await;
    fixture.dead_letters(6).await;
    let text = fixture.rmqa("dlq list GROUP").await.text();
    assert!(text.contains("6 dead letters") && text.contains("[2J"), "{text}");
    assert_harmless(&text);
    assert_eq!(fixture.rmqa("dlq list GROUP --until 1h").await.text(), "0 dead letters\n");

    mended.open();
    let id = seen.failed.find("the first", |it| it.body == "0").await.id;
    fixture.rmqa(&format!("dlq replay GROUP --id {id}")).await.text();
    fixture.rmqa("dlq replay GROUP --tag odd").await.text();
    assert_eq!(numbers(&seen.done.count(2).await), [0, 1]);

    let sent = Gate::default();
    relay.intercept(async move |call: Call| {
        if call.frame.code == code::SEND && sent.is_open() {
            return call.answer(14, "the disk is full");
        } else if call.frame.code == code::SEND {
            sent.open();
        }
        call.forward().await
    });
    let cut_off = fixture.rmqa("dlq replay GROUP --since 1h").await;
    assert!(cut_off.code == 1 && cut_off.out.contains("Replayed 1 dead letter."), "{cut_off:?}");
    relay.intercept(Call::forward);
    seen.done.count(3).await;
    let tally = fixture.rmqa("dlq replay GROUP --all --json").await.json();
    assert_eq!(tally, [json!({ "replayed": 3, "replayed_before": 3, "refused": [] })]);

    let done = seen.done.count(6).await;
    assert_eq!(numbers(&done), Vec::from_iter(0..6));
    assert!(done.iter().all(|it| it.attempt == 1 && it.topic == fixture.topic));
    let letters = async || fixture.rmqa("dlq list GROUP --json").await.json();
    eventually("the marks", letters, |all| all.iter().all(|letter| letter["replayed"] == true))
        .await;
    assert_eq!(bystander.done.count(6).await.len(), 6);
    stop(app).await;
    stop(other).await;
}

#[tokio::test]
async fn dev_runs_a_cluster_until_it_is_interrupted() {
    let mut dev = spawn_rmqa("127.0.0.1:1", "dev --port 0 --topic orders --json");
    let address = dev.events.count(1).await[0]["name_server"].as_str().unwrap().to_owned();
    assert!(rmqa(&address, "send orders hello", b"").await.text().starts_with("Sent "));
    assert!(dev.stop(Signal::SIGINT).await.success());
}

#[tokio::test]
async fn a_letter_that_cannot_be_replayed_is_named_and_holds_up_no_other() {
    let fixture = Fixture::new(1).await;
    let seen = Recorder::default();
    let app = fixture.start(&seen, "").await;
    let letters = format!("%DLQ%{}", fixture.group);
    fixture.referee.create_topic(&letters, BROKER_A, 1).await;
    let drafts =
        [Draft::from("orphan"), Draft::from("good").property("RETRY_TOPIC", &fixture.topic)];
    fixture.referee.send_all(&fixture.referee.queues(&letters).await[0], &drafts).await;
    let ran = fixture.rmqa("dlq replay GROUP --all").await;
    assert!(ran.code == 1 && ran.out.contains("does not name the topic"), "{ran:?}");
    assert_eq!(seen.done.count(1).await[0].body, "good");
    stop(app).await;
}

#[tokio::test]
async fn tail_shows_each_messages_id_and_keys() {
    let fixture = Fixture::new(1).await;
    fixture.rmqa("send TOPIC paid --key order-7 --key invoice-9").await.text();
    let stored = fixture.until_stored(1).await.remove(0);
    let text = fixture.rmqa("tail TOPIC --from first --count 1").await.text();
    assert!(text.contains(stored.property("UNIQ_KEY")), "{text}");
    assert!(text.contains("keys order-7 invoice-9"), "{text}");
}

/// Six dead letters with the keys `k0` to `k5`, of which the last two have another cause.
///
/// The group is running, and handles each of them once it is replayed.
async fn six_dead_letters(fixture: &Fixture) -> (rocketmq_actors::AppHandle, Recorder) {
    let mended = Gate::default();
    let is_mended = mended.clone();
    let seen = Recorder::with(async move |it| match it.number() {
        _ if is_mended.is_open() => Outcome::Done,
        n @ ..4 => Outcome::dead_letter(format!("order {n} ({}) has no account", it.id)),
        _ => Outcome::dead_letter(NO_STOCK),
    });
    let app = fixture.start(&seen, "").await;
    let keyed = |n| match Draft::from(n) {
        draft if n == 5 => draft.order_key("k5"),
        draft => draft.property("KEYS", &format!("other k{n}")),
    };
    fixture.publish((0..6_usize).map(keyed)).await;
    fixture.dead_letters(6).await;
    mended.open();
    (app, seen)
}

#[tokio::test]
async fn a_summary_groups_dead_letters_whose_reasons_differ_only_in_numbers_and_ids() {
    let fixture = Fixture::new(1).await;
    let (app, _) = six_dead_letters(&fixture).await;
    let kinds = fixture.rmqa("dlq list GROUP --summary --json").await.json();
    assert_eq!(
        Vec::from_iter(kinds.iter().map(|it| json!([it["count"], it["reason"]]))),
        [json!([4, "order # (#) has no account"]), json!([2, NO_STOCK])]
    );
    let text = fixture.rmqa("dlq list GROUP --summary").await.text();
    assert!(text.matches("no account").count() == 1 && text.contains("6 dead letters"), "{text}");
    assert_harmless(&text);
    assert_eq!(fixture.rmqa("dlq list GROUP --reason (#) --json").await.json().len(), 4);
    stop(app).await;
}

#[tokio::test]
async fn a_replay_selects_by_key_or_reason_keeps_to_its_rate_and_can_be_tried_first() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let (app, seen) = six_dead_letters(&fixture).await;
    let (id, sent) = (seen.began.all().remove(0).id, relay.sent(code::SEND).len());
    for wrong in [format!("--id {id} --id absent"), "--key k1 --key absent".to_owned()] {
        let ran = fixture.rmqa(&format!("dlq replay GROUP {wrong}")).await;
        assert!(ran.code == 1 && ran.errors.contains("\"absent\""), "{ran:?}");
    }
    let text = fixture.rmqa("dlq replay GROUP --reason account --dry-run").await.text();
    assert!(text.contains("would replay 4 dead letters"), "{text}");
    assert_eq!(relay.sent(code::SEND).len(), sent);

    fixture.rmqa("dlq replay GROUP --key k4 --key k5").await.text();
    assert_eq!(numbers(&seen.done.count(2).await), [4, 5]);
    let began = Instant::now();
    fixture.rmqa("dlq replay GROUP --reason account --rate 5").await.text();
    assert!(began.elapsed() >= Duration::from_millis(600), "{:?}", began.elapsed());
    assert_eq!(numbers(&seen.done.count(6).await), Vec::from_iter(0..6));
    stop(app).await;
}

#[tokio::test]
async fn no_replay_books_a_message_twice_at_once() {
    let (fixture, mended) = (Fixture::new(1).await, Gate::default());
    let is_mended = mended.clone();
    let seen = Recorder::with(async move |_| match is_mended.is_open() {
        true => Outcome::Done,
        false => Outcome::dead_letter(NO_STOCK),
    });
    let app = fixture.start(&seen, "group.order = 'key'").await;
    fixture.publish([1]).await;
    fixture.dead_letters(1).await;
    fixture.rmqa("dlq replay GROUP --all").await.text();
    fixture.dead_letters(2).await;

    mended.open();
    let tally =
        async |more| fixture.rmqa(&format!("dlq replay GROUP --all --json{more}")).await.json();
    assert_eq!(tally(" --again").await[0]["replayed"], 1);
    assert_eq!(tally("").await[0]["replayed"], 0);
    seen.done.count(1).await;
    stop(app).await;
}
