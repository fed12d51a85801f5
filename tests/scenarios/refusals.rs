//! What a member does and says when a broker refuses it, or an operator pauses it.

use std::time::{Duration, Instant};

use harness::{
    BROKER_A, BROKER_B, Call, Fixture, Frame, Gate, Log, Recorder, Relay, Signal, bodies, code,
    numbers, stop, until_reason, until_status,
};
use rocketmq_actors::{AppHandle, GroupState, Outcome, Outgoing, Status};
use serde_json::{Value, json};
use tracing::Level;

const A_FEW_SECONDS: Duration = Duration::from_secs(8);

async fn until_state(app: &AppHandle, state: GroupState) -> Status {
    until_status(app, |status| status.groups[0].state == state).await
}

fn warnings(fixture: &Fixture) -> Vec<Log> {
    fixture.logs().matching(|log| log.level <= Level::WARN)
}

async fn set_group(fixture: &Fixture, broker: &str, mut settings: Value) {
    settings["groupName"] = fixture.group.clone().into();
    let request = Frame::new(code::CREATE_GROUP).with_body(settings.to_string());
    fixture.referee.demand(broker, request).await;
}

/// `Null` if the broker does not have the group.
async fn group_settings(fixture: &Fixture, broker: &str) -> Value {
    let all = fixture.referee.demand(broker, Frame::new(code::ALL_GROUP_CONFIGS)).await.json();
    all["subscriptionGroupTable"][&fixture.group].clone()
}

/// Denies what ACL 2 denies to an account that has only Sub on the group and its topic.
fn allow_only_sub(fixture: &Fixture, relay: &Relay) {
    let group = fixture.group.clone();
    relay.intercept(async move |call: Call| {
        let is_foreign =
            call.frame.code == code::PULL && call.frame.field("consumerGroup") != group;
        match is_foreign || (code::SEARCH_OFFSET..=32).contains(&call.frame.code) {
            true => call.answer(16, "User:app has no permission to access that"),
            false => call.forward().await,
        }
    });
}

#[tokio::test]
async fn a_pause_stops_a_full_buffer_and_holds_a_new_member_and_a_resume_loses_nothing() {
    let (fixture, fast) = (Fixture::on(&[BROKER_A, BROKER_B], 2).await, Gate::default());
    let gate = fast.clone();
    let seen = Recorder::with(async move |_| {
        let _ = tokio::time::timeout(Duration::from_millis(100), gate.pass()).await;
        Outcome::Done
    });
    let first = fixture.start(&seen, "group.concurrency = 1").await;
    fixture.publish(0..400).await;
    // With every message here, no pull brings the news.
    let received = |it: &Status| it.queues().map(|it| it.buffered_messages).sum::<usize>();
    until_status(&first, |status| received(status) + seen.done.size() >= 400).await;

    let text = fixture.rmqa("pause GROUP").await.text();
    assert!(text.contains(&fixture.fill_in("rmqa resume GROUP")), "{text}");
    let paused = Instant::now();
    until_state(&first, GroupState::Paused).await;
    assert!(paused.elapsed() < A_FEW_SECONDS, "{:?}", paused.elapsed());
    let status = until_status(&first, |it| it.queues().all(|it| it.in_flight == 0)).await;
    let (calls, reason) =
        (seen.began.size(), fixture.fill_in("paused on the broker until `rmqa resume GROUP`"));
    assert!(status.live && status.ready && calls < 400, "{status:?}");
    assert!(status.queues().all(|it| it.reason.as_ref() == Some(&reason)), "{status:?}");
    fixture.until_committed(calls as u64).await;
    let logged = warnings(&fixture);
    assert!(logged.len() == 1 && logged[0].warns_of("paused on the broker"), "{logged:?}");

    fast.open();
    let second = fixture.start(&seen, "").await;
    stop(first).await;
    let runs_all = |it: &Status| it.queues().filter(|it| it.position.is_some()).count() == 6;
    until_status(&second, |it| runs_all(it) && it.groups[0].state == GroupState::Paused).await;
    assert!(second.status().await.ready);
    second.resume(&fixture.group).await.unwrap();
    assert_eq!(second.status().await.groups[0].state, GroupState::Paused);
    assert_eq!(seen.began.size(), calls);

    fixture.rmqa("resume GROUP").await.text();
    let resumed = Instant::now();
    fixture.until_committed(400).await;
    assert!(resumed.elapsed() < A_FEW_SECONDS, "{:?}", resumed.elapsed());
    stop(second).await;
    assert_eq!(numbers(&seen.done.all()), Vec::from_iter(0..400));
}

#[tokio::test]
async fn a_new_group_that_may_not_even_look_at_its_topic_starts_paused_and_misses_nothing() {
    let (fixture, relay) = Fixture::new(2).await.relayed().await;
    set_group(&fixture, BROKER_A, json!({ "consumeEnable": false })).await;
    allow_only_sub(&fixture, &relay);
    let seen = Recorder::default();
    let app = fixture.start(&seen, "").await;
    assert!(until_state(&app, GroupState::Paused).await.ready);
    fixture.publish(0..4).await;
    let status = until_status(&app, |it| it.queues().count() == 3).await;
    assert!(status.ready && !format!("{status:?}").contains("credentials"), "{status:?}");
    assert_eq!((seen.began.size(), warnings(&fixture).len()), (0, 1), "{:?}", warnings(&fixture));

    fixture.rmqa("resume GROUP").await.text();
    assert_eq!(numbers(&seen.done.count(4).await), [0, 1, 2, 3]);
    stop(app).await;
}

#[tokio::test]
async fn a_commit_that_cannot_be_checked_during_a_pause_is_made_after_the_resume() {
    let ((fixture, relay), gate) = (Fixture::new(1).await.relayed().await, Gate::default());
    allow_only_sub(&fixture, &relay);
    let seen = Recorder::holding("1", &gate);
    let app = fixture.start(&seen, "").await;
    fixture.publish([0]).await;
    fixture.until_committed(1).await;
    fixture.publish([1]).await;
    seen.began.count(2).await;
    fixture.rmqa("pause GROUP").await.text();
    until_state(&app, GroupState::Paused).await;
    gate.open();
    until_reason(&app, "cannot verify").await;
    assert!(app.status().await.ready && warnings(&fixture).len() == 1);

    fixture.rmqa("resume GROUP").await.text();
    fixture.until_committed(2).await;
    stop(app).await;
    assert_eq!(numbers(&seen.done.all()), [0, 1]);
}

#[tokio::test]
async fn a_reset_during_a_pause_holds_after_the_resume() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let app = fixture.start(&seen, "").await;
    fixture.publish(0..2).await;
    fixture.until_committed(2).await;
    fixture.rmqa("pause GROUP").await.text();
    until_state(&app, GroupState::Paused).await;
    fixture.publish(2..4).await;
    fixture.rmqa("reset GROUP --topic TOPIC --to last --execute").await.text();
    fixture.rmqa("resume GROUP").await.text();
    fixture.publish([4]).await;
    fixture.until_committed(5).await;
    stop(app).await;
    assert_eq!(numbers(&seen.done.all()), [0, 1, 4]);
}

#[tokio::test]
#[ignore = "needs Java: run tests/real-broker"]
async fn a_pause_holds_a_java_member() {
    let (fixture, seen) = (Fixture::new(2).await, Recorder::default());
    let mut java = fixture.java("consume", &[]);
    java.events
        .find("its queues", |it| it["queues"].as_array().is_some_and(|it| it.len() == 2))
        .await;
    fixture.rmqa("pause GROUP").await.text();
    fixture.publish(0..4).await;
    let app = fixture.start(&seen, "group.start_from = 'first'").await;
    until_state(&app, GroupState::Paused).await;
    stop(app).await;
    let deliveries = |all: &[Value]| all.iter().filter(|it| it["event"] == "delivery").count();
    assert_eq!((deliveries(&java.events.all()), seen.began.size()), (0, 0));
    fixture.rmqa("resume GROUP").await.text();
    java.events.until("four deliveries", |all| deliveries(all) >= 4).await;
    assert!(java.stop(Signal::SIGTERM).await.success());
}

#[tokio::test]
async fn a_pause_holds_on_a_broker_that_the_group_comes_to_later() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let app = fixture.start(&seen, "client.route_interval = '100ms'").await;
    fixture.rmqa("pause GROUP").await.text();
    until_state(&app, GroupState::Paused).await;
    fixture.referee.create_topic(&fixture.topic, BROKER_B, 1).await;
    let mut grown = fixture.clone();
    grown.queues = fixture.referee.queues(&fixture.topic).await;
    grown.publish(0..2).await;
    let has_both =
        |it: &Status| it.queues().filter(|it| it.queue.topic() == grown.topic).count() == 2;
    until_status(&app, |it| has_both(it) && it.groups[0].state == GroupState::Paused).await;
    assert_eq!(seen.began.size(), 0);

    fixture.rmqa("resume GROUP").await.text();
    grown.until_committed(2).await;
    stop(app).await;
    assert_eq!(numbers(&seen.done.all()), [0, 1]);
}

#[tokio::test]
async fn a_pause_leaves_a_cluster_alone_that_does_not_have_the_group() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    fixture.referee.create_group(&fixture.group, BROKER_A).await;
    relay.intercept(async |call: Call| {
        let lists_brokers = call.frame.code == code::CLUSTER;
        let reply = call.forward().await?;
        if !lists_brokers {
            return Some(reply);
        }
        let mut body = reply.json();
        body["brokerAddrTable"][BROKER_B]["cluster"] = "other".into();
        Some(reply.with_body(body.to_string()))
    });
    let report = fixture.rmqa("pause GROUP --json").await.json().remove(0);
    let brokers = json!([
        { "broker": BROKER_A, "state": "paused", "changed": true },
        { "broker": BROKER_B, "state": "absent", "changed": false },
    ]);
    assert_eq!(report["brokers"], brokers);
    assert_eq!(group_settings(&fixture, BROKER_B).await, Value::Null);
}

#[tokio::test]
async fn pause_and_resume_keep_the_groups_other_settings_and_create_no_unknown_group() {
    let fixture = Fixture::new(1).await;
    for command in ["pause GROUP", "resume GROUP"] {
        let ran = fixture.rmqa(command).await;
        assert!(ran.code == 1 && ran.errors.contains("no broker knows the group"), "{ran:?}");
    }
    assert_eq!(fixture.rmqa("pause no/name").await.code, 2);
    assert_eq!(group_settings(&fixture, BROKER_A).await, Value::Null);

    let unusual = json!({
        "consumeBroadcastEnable": false, "consumeFromMinEnable": false, "retryQueueNums": 3,
        "retryMaxTimes": 5, "whichBrokerWhenConsumeSlowly": 2, "consumeMessageOrderly": true,
        "consumeTimeoutMinute": 7, "attributes": { "+priority.factor": "50" },
        "groupRetryPolicy": {
            "type": "EXPONENTIAL",
            "exponentialRetryPolicy": { "initial": 700, "max": 9000, "multiplier": 3 },
        },
    });
    set_group(&fixture, BROKER_A, unusual).await;
    let mut expected = group_settings(&fixture, BROKER_A).await;
    fixture.rmqa("resume GROUP").await.text();
    assert_eq!(group_settings(&fixture, BROKER_B).await, Value::Null);
    // The settings are read in another way once the group has run.
    for has_run in [false, true] {
        if has_run {
            stop(fixture.start(&Recorder::default(), "").await).await;
        }
        for (command, paused, changed) in
            [("pause", true, true), ("pause", true, false), ("resume", false, true)]
        {
            let report = fixture.rmqa(&format!("{command} GROUP --json")).await.json().remove(0);
            let state = if paused { "paused" } else { "running" };
            let brokers = [BROKER_A, BROKER_B]
                .map(|broker| json!({ "broker": broker, "state": state, "changed": changed }));
            assert_eq!(report, json!({ "group": fixture.group, "brokers": brokers }));
            expected["consumeEnable"] = (!paused).into();
            for broker in [BROKER_A, BROKER_B] {
                assert_eq!(group_settings(&fixture, broker).await, expected, "{broker}");
            }
        }
    }
}

#[tokio::test]
async fn pause_names_a_broker_that_fails_and_still_pauses_the_others() {
    let (fixture, relay) = Fixture::on(&[BROKER_A, BROKER_B], 1).await.relayed().await;
    for broker in [BROKER_A, BROKER_B] {
        fixture.referee.create_group(&fixture.group, broker).await;
    }
    let cutter = std::sync::Arc::new(relay);
    let relay = std::sync::Arc::downgrade(&cutter);
    cutter.intercept(async move |call: Call| match call.server == BROKER_A {
        true => relay.upgrade().map(|it| it.cut(BROKER_A)).and(None),
        false => call.forward().await,
    });
    let ran = fixture.rmqa("pause GROUP").await;
    assert!(
        ran.code == 1 && ran.errors.contains(&fixture.fill_in("cannot pause GROUP on broker-a:")),
        "{ran:?}"
    );
    assert_eq!(group_settings(&fixture, BROKER_B).await["consumeEnable"], false);

    cutter.refuse(&[code::CREATE_GROUP], 1, "AclException: Need admin permission");
    let ran = fixture.rmqa("resume GROUP").await;
    assert!(ran.code == 1 && ran.errors.contains("an administrator's account"), "{ran:?}");
}

#[tokio::test]
async fn a_broker_that_is_closed_to_reads_or_writes_is_not_blamed_on_the_keys() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    relay.refuse(&[code::SEND], 16, "the broker[10.0.0.1] sending message is forbidden");
    let sent = fixture.producer().await.send(Outgoing::new(&fixture.topic, "x")).await;
    let error = sent.unwrap_err().to_string();
    assert!(error.contains("is read-only") && !error.contains("credentials"), "{error}");

    let app = fixture.start(&Recorder::default(), "").await;
    relay.refuse(&[code::PULL], 16, "the broker[10.0.0.1] pulling message is forbidden");
    relay.cut(BROKER_A);
    let reason = until_reason(&app, "`brokerPermission`").await.reason.unwrap();
    assert!(!reason.contains("credentials"), "{reason}");
    relay.intercept(Call::forward);
    stop(app).await;
}

#[tokio::test]
async fn a_lasting_denial_fails_readiness_and_is_logged_once_for_all_queues() {
    let (fixture, relay) = Fixture::new(8).await.relayed().await;
    let seen = Recorder::default();
    relay.refuse(&[code::PULL], 16, "User:app has no permission to access Topic:orders");
    let app = fixture.start(&seen, "group.start_from = 'first'").await;
    fixture.publish(0..8).await;
    let status = until_status(&app, |it| it.problems.iter().any(|it| it.contains("denied"))).await;
    assert!(status.live && !status.ready && status.problems[0].contains("Sub on the group"));
    assert_eq!(warnings(&fixture).len(), 1, "{:?}", warnings(&fixture));

    relay.intercept(Call::forward);
    seen.done.count(8).await;
    until_status(&app, |it| it.ready && it.queues().all(|it| it.reason.is_none())).await;
    let ends = fixture.logs().matching(|log| log.field("message") == "pulls succeed again");
    assert_eq!(ends.len(), 1);
    stop(app).await;
}

#[tokio::test]
async fn queues_that_take_messages_and_cannot_be_read_are_a_warning() {
    let fixture = Fixture::new(2).await;
    let app = fixture.start(&Recorder::default(), "client.route_interval = '100ms'").await;
    for (write_queues, permission, words) in [
        (2, 2, Some("may not be read on broker \"broker-a\"")),
        (4, 6, Some("4 write queues and 2 read queues on broker \"broker-a\"")),
        (1, 4, None),
    ] {
        let request = Frame::new(code::CREATE_TOPIC)
            .with("topic", &fixture.topic)
            .with("defaultTopic", "TBW102")
            .with("readQueueNums", 2)
            .with("writeQueueNums", write_queues)
            .with("perm", permission)
            .with("topicFilterType", "SINGLE_TAG")
            .with("order", false);
        fixture.referee.demand(BROKER_A, request).await;
        until_status(&app, |status| match (&status.groups[0].warnings[..], words) {
            ([warning], Some(words)) => warning.contains(words),
            (warnings, words) => warnings.is_empty() && words.is_none(),
        })
        .await;
    }
    stop(app).await;
}

#[tokio::test]
async fn a_reader_of_dead_letters_is_quiet_until_the_first_one() {
    let billing = Fixture::new(1).await;
    let (reader, letters) = (billing.other_group(), Recorder::default());
    let settings = "group.start_from = 'first'\nhandlers.record.topic = '%DLQ%GROUP'";
    let app = reader.start(&letters, &billing.fill_in(settings)).await;
    let status = until_status(&app, |it| it.ready).await;
    assert_eq!(status.groups[0].warnings, [""; 0]);
    // The shipped alerts go by these three.
    reader.until_metric("queues", &[], 1.0).await;
    until_status(&app, |it| it.queues().all(|it| it.end.is_some())).await;
    assert_eq!(["warnings", "waiting_queues"].map(|it| reader.metric(it, &[])), [Some(0.0); 2]);
    assert!(warnings(&reader).is_empty(), "{:?}", warnings(&reader));

    let failing = billing.start(&Recorder::with(async |_| Outcome::dead_letter("no")), "").await;
    billing.publish(["fraud"]).await;
    assert_eq!(bodies(&letters.done.count(1).await), ["fraud"]);
    stop(failing).await;
    stop(app).await;
}
