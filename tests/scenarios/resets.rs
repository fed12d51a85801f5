//! An operator moves a running group's offsets, through its members or on the broker.

use std::env;
use std::time::{Duration, Instant};

use futures::future::join_all;
use harness::{
    BROKER_A, Call, Fixture, Frame, Gate, Recorder, Relay, code, eventually, mqadmin, numbers,
    stop, until_reason,
};
use rocketmq_actors::embedded::Cluster;

use crate::offset_store::Store;

use crate::offset_file::OffsetFile;

/// Timestamps that stand for a queue's two ends.
const BEGINNING: i64 = 0;
const END: i64 = -1;

/// One queue on a broker that resets in one of the two forms.
struct Scene {
    fixture: Fixture,
    server_side: bool,
    _embedded: Option<Cluster>,
}

impl Scene {
    /// On the real cluster if that has this form, and otherwise on an embedded one.
    async fn new(server_side: bool) -> Self {
        let real_is_server_side = !harness::is_version_4();
        if env::var("RMQA_TEST_NAME_SERVER").is_ok() && real_is_server_side == server_side {
            return Self { fixture: Fixture::new(1).await, server_side, _embedded: None };
        }
        let cluster = Cluster::builder().server_side_reset(server_side).start().await.unwrap();
        let fixture = Fixture::at(&cluster.name_server(), &[BROKER_A], 1).await;
        Self { fixture, server_side, _embedded: Some(cluster) }
    }

    async fn in_both_forms(test: impl AsyncFn(Self)) {
        join_all([false, true].map(async |server_side| test(Self::new(server_side).await).await))
            .await;
    }

    /// The same with two queues, behind a relay that tells `rmqa` the form as a real broker does.
    async fn for_rmqa(&self) -> (Fixture, Relay) {
        let (fixture, relay) = self.fixture.other_topic(&[BROKER_A], 2).await.relayed().await;
        if self._embedded.is_some() {
            relay.show_setting("useServerSideResetOffset", self.server_side);
        }
        (fixture, relay)
    }

    async fn ask_for_reset(&self, timestamp: i64) -> Frame {
        let Fixture { topic, group, referee, .. } = &self.fixture;
        let request = Frame::new(code::RESET).with("topic", topic).with("group", group);
        referee.ask(BROKER_A, request.with("timestamp", timestamp).with("isForce", true)).await
    }

    async fn reset(&self, timestamp: i64) {
        let reply = self.ask_for_reset(timestamp).await;
        assert_eq!(reply.code, 0, "{reply:?}");
    }
}

/// Resets while message 3 of 0 to 9 is in a handler, and checks that the group goes on at `target`.
async fn reset_in_flight(fixture: &Fixture, order: &str, target: usize, reset: impl AsyncFnOnce()) {
    let gate = Gate::default();
    let seen = Recorder::holding("3", &gate);
    let app = fixture.start(&seen, &format!("group.order = '{order}'")).await;
    fixture.publish(0..10).await;
    let before = seen.began.count(if order == "none" { 10 } else { 4 }).await.len();
    fixture.until_committed(3).await;

    reset().await;
    let began = Instant::now();
    // A new message ends the pull that the broker holds.
    fixture.publish([10]).await;
    seen.failed.find("the cancelled call", |delivery| delivery.body == "3").await;
    assert!(began.elapsed() < Duration::from_secs(8), "took {:?}", began.elapsed());
    gate.open();
    seen.done.find("the new message", |delivery| delivery.body == "10").await;
    fixture.until_committed(11).await;
    stop(app).await;
    assert_eq!(numbers(&seen.began.all()[before..]), Vec::from_iter(target..11), "order {order}");
    assert_eq!(fixture.committed().await, [Some(11)]);
}

#[tokio::test]
async fn a_reset_in_either_direction_cancels_the_calls_in_flight() {
    let cases = ["none", "queue"].map(|order| [(order, BEGINNING, 0), (order, END, 10)]);
    join_all(cases.as_flattened().iter().map(|&(order, timestamp, target)| {
        Scene::in_both_forms(async move |scene| {
            reset_in_flight(&scene.fixture, order, target, async || scene.reset(timestamp).await)
                .await;
        })
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs Java and Apache's broker: run tests/real-broker"]
async fn mqadmin_resets_a_running_group_in_either_direction() {
    for (time, target) in [("0", 0), ("-1", 10)] {
        let fixture = Fixture::new(1).await;
        let (group, topic) = (&fixture.group, &fixture.topic);
        let reset = ["resetOffsetByTime", "-g", group, "-t", topic, "-s", time, "-f", "true"];
        reset_in_flight(&fixture, "none", target, async || println!("{}", mqadmin(&reset).await))
            .await;
    }
}

/// It takes 15 s, since nothing tells an idle member of a reset on the broker.
#[tokio::test]
async fn an_idle_queue_follows_a_reset_once() {
    Scene::in_both_forms(async |scene| {
        let (fixture, seen) = (&scene.fixture, Recorder::default());
        let app = fixture.start(&seen, "").await;
        fixture.publish(0..3).await;
        fixture.until_committed(3).await;

        scene.reset(BEGINNING).await;
        let began = Instant::now();
        seen.done.count(6).await;
        assert!(began.elapsed() < Duration::from_secs(25), "took {:?}", began.elapsed());
        fixture.until_committed(3).await;
        stop(app).await;
        assert_eq!(numbers(&seen.began.all()), [0, 0, 1, 1, 2, 2]);
    })
    .await;
}

#[tokio::test]
async fn a_reset_whose_one_notice_is_swallowed_is_found_before_the_next_commit() {
    let scene = Scene::new(true).await;
    let ((fixture, relay), seen) = (scene.fixture.relayed().await, Recorder::default());
    let swallowed = Gate::default();
    let noted = swallowed.clone();
    // To the member it is as if a former owner's pull had taken the notice.
    relay.intercept(async move |call| {
        let asked = call.frame.field("queueOffset").to_owned();
        let mut reply = call.forward().await?;
        if reply.remark == "OFFSET_RESET" {
            noted.open();
            (reply.code, reply.remark) = (19, String::new());
            reply = reply.with("nextBeginOffset", asked);
        }
        Some(reply)
    });
    let app = fixture.start(&seen, "").await;
    fixture.publish(0..3).await;
    fixture.until_committed(3).await;

    scene.reset(BEGINNING).await;
    fixture.publish([3]).await;
    fixture.until_committed(4).await;
    stop(app).await;
    assert!(swallowed.is_open());
    assert_eq!(numbers(&seen.began.matching(|it| it.number() < 3)), [0, 0, 1, 1, 2, 2]);
}

#[tokio::test]
async fn a_reset_of_a_broadcasting_group_reaches_one_member_at_most() {
    Scene::in_both_forms(async |scene| {
        let (fixture, seen) = (&scene.fixture, Recorder::default());
        let files = [OffsetFile::new(), OffsetFile::new()];
        let apps =
            join_all(files.iter().map(async |file| fixture.start(&seen, &file.settings("")).await))
                .await;
        fixture.publish(0..3).await;
        join_all(files.iter().map(|file| file.until_total(3))).await;

        let reply = scene.ask_for_reset(BEGINNING).await;
        assert_eq!(reply.code == 0, scene.server_side, "{reply:?}");
        fixture.publish([3]).await;
        let last = async || seen.done.matching(|delivery| delivery.body == "3").len();
        eventually("both members to catch up", last, |count| *count == 2).await;
        join_all(apps.into_iter().map(stop)).await;
        let firsts = seen.began.matching(|delivery| delivery.body == "0").len();
        assert_eq!(firsts, 2 + usize::from(scene.server_side));
    })
    .await;
}

#[tokio::test]
async fn a_reset_that_comes_while_a_member_waits_for_the_lock_is_kept() {
    let scene = Scene::new(false).await;
    let ((fixture, relay), seen) = (scene.fixture.relayed().await, Recorder::default());
    let (Fixture { group, referee, .. }, queue) = (&fixture, &fixture.queues[0]);
    fixture.publish(0..3).await;
    assert!(referee.lock(group, queue, "rival").await);
    let app = fixture.start(&seen, "group.order = 'queue'").await;
    fixture.until_stored(3).await;
    referee.commit(group, queue, 3).await;
    until_reason(&app, "another member has held it").await;

    scene.reset(BEGINNING).await;
    relay.requests.find("the notice", |request| request.frame.code == code::RESET_NOTICE).await;
    referee.unlock(group, queue, "rival").await;
    assert_eq!(numbers(&seen.done.count(3).await), [0, 1, 2]);
    stop(app).await;
}

#[tokio::test]
async fn that_reset_holds_even_if_the_member_stops_before_it_gets_the_lock() {
    let scene = Scene::new(false).await;
    let ((fixture, relay), seen) = (scene.fixture.relayed().await, Recorder::default());
    let (Fixture { group, referee, .. }, queue) = (&fixture, &fixture.queues[0]);
    fixture.publish(0..3).await;
    assert!(referee.lock(group, queue, "rival").await);
    let app = fixture.start(&seen, "group.order = 'queue'").await;
    until_reason(&app, "another member has held it").await;
    assert_eq!(fixture.committed().await, [Some(3)]);

    scene.reset(BEGINNING).await;
    relay.requests.find("the notice", |request| request.frame.code == code::RESET_NOTICE).await;
    // The broker answers this after it has sent the notice, so the member has that by then.
    let ask = Frame::new(code::MEMBER_OFFSETS).with("topic", &fixture.topic).with("group", group);
    referee.demand(BROKER_A, ask).await;
    stop(app).await;
    assert_eq!(fixture.committed().await, [Some(0)]);
}

#[tokio::test]
async fn rmqa_moves_one_queue_of_a_running_group_and_leaves_the_other_alone() {
    Scene::in_both_forms(async |scene| {
        let ((fixture, _relay), gate) = (scene.for_rmqa().await, Gate::default());
        let seen = Recorder::holding("5", &gate);
        let app = fixture.start(&seen, "").await;
        fixture.publish(0..10).await;
        fixture.until_committed(7).await;
        let reset = "reset GROUP --topic TOPIC --queue broker-a/0 --offset 3";
        let text = fixture.rmqa(reset).await.text();
        assert!(text.contains("repeats 2 messages") && !text.contains("broker-a/1"), "{text}");
        assert_eq!(fixture.committed().await, [Some(5), Some(2)]);

        fixture.rmqa(&format!("{reset} --execute")).await.text();
        fixture.publish([10]).await;
        seen.done
            .until("the repeat", |all| all.iter().filter(|it| it.body == "8").count() == 2)
            .await;
        gate.open();
        fixture.until_committed(11).await;
        stop(app).await;
        let below_ten = seen.began.matching(|it| it.number() < 10);
        assert_eq!(numbers(&below_ten), [0, 1, 2, 3, 4, 5, 6, 6, 7, 8, 8, 9]);
    })
    .await;
}

#[tokio::test]
async fn rmqa_moves_one_queue_of_a_stopped_group_and_refuses_a_place_that_does_not_exist() {
    Scene::in_both_forms(async |scene| {
        let (fixture, _relay) = scene.for_rmqa().await;
        let app = fixture.start(&Recorder::default(), "").await;
        fixture.publish(0..10).await;
        fixture.until_committed(10).await;
        stop(app).await;
        let reset = async |place| {
            fixture.rmqa(&format!("reset GROUP --topic TOPIC --execute --queue {place}")).await
        };
        for (place, words) in [
            ("broker-a/2 --to first", "has no queue broker-a/2"),
            ("broker-z/0 --to first", "has no queue broker-z/0"),
            ("broker-a/1 --offset 6", "has no offset 6; give 0 to 5"),
        ] {
            let ran = reset(place).await;
            assert!(ran.code == 1 && ran.errors.contains(words), "{ran:?}");
        }
        assert_eq!(fixture.committed().await, [Some(5), Some(5)]);
        reset("broker-a/1 --offset 2").await.text();
        assert_eq!(fixture.committed().await, [Some(5), Some(2)]);

        // Until a pull has reported its own reset, such a broker ignores commits.
        if scene.server_side {
            let request = Frame::new(code::RESET).with("topic", &fixture.topic);
            let request = request.with("group", &fixture.group).with("isForce", true);
            fixture.referee.demand(BROKER_A, request.with("timestamp", END)).await;
        }
        reset("broker-a/0 --to first").await.text();
        assert_eq!(fixture.committed().await[0], Some(0));
    })
    .await;
}

#[tokio::test]
async fn rmqa_moves_one_queue_of_a_group_that_has_a_store_of_its_own() {
    Scene::in_both_forms(async |scene| {
        let ((fixture, _relay), store) = (scene.for_rmqa().await, Store::default());
        let seen = Recorder::default();
        let app = store.start(&fixture, &seen, "").await;
        fixture.publish(0..6).await;
        store.until_total(6).await;
        let reset = "reset GROUP --topic TOPIC --queue broker-a/0 --offset 2 --execute";
        fixture.rmqa(reset).await.text();
        fixture.publish([6]).await;
        seen.done.count(8).await;
        store.until_total(7).await;
        stop(app).await;
        assert_eq!(numbers(&seen.began.all()), [0, 1, 2, 3, 4, 4, 5, 6]);
    })
    .await;
}

#[tokio::test]
async fn rmqa_does_not_claim_to_move_one_queue_of_a_member_that_would_not_notice() {
    let scene = Scene::new(false).await;
    let app = scene.fixture.start(&Recorder::default(), "").await;
    scene.fixture.publish(0..3).await;
    scene.fixture.until_committed(3).await;
    let (fixture, relay) = scene.fixture.relayed().await;
    // Without these properties, the member looks like Java's.
    relay.intercept(async |call: Call| {
        let is_status = call.frame.code == code::RUNNING_INFO;
        let reply = call.forward().await?;
        let body = is_status.then(|| reply.text().replace("RMQA_", "OTHER_"));
        Some(if let Some(body) = body { reply.with_body(body) } else { reply })
    });
    let ran =
        fixture.rmqa("reset GROUP --topic TOPIC --queue broker-a/0 --to first --execute").await;
    assert!(ran.code == 1 && ran.errors.contains("stop the group"), "{ran:?}");
    assert!(relay.sent(code::COMMIT).is_empty() && relay.sent(code::RESET).is_empty());
    stop(app).await;
}
