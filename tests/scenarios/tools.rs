//! Apache's tools see and control our members.

use harness::{BROKER_A, Fixture, Frame, Gate, Recorder, code, mqadmin, stop};
use rocketmq_actors::Outcome;

#[tokio::test]
async fn a_member_tells_the_broker_its_offsets() {
    let (fixture, gate) = (Fixture::new(1).await, Gate::default());
    let app = fixture.start(&Recorder::holding("3", &gate), "").await;
    fixture.publish(0..5).await;
    fixture.until_committed(3).await;
    let request = Frame::new(code::MEMBER_OFFSETS)
        .with("topic", &fixture.topic)
        .with("group", &fixture.group);
    let text = fixture.referee.demand(BROKER_A, request).await.text();
    assert!(
        text.contains(app.client_id()) && text.contains(&format!("\"{}\"}}:3", fixture.topic)),
        "{text}"
    );
    gate.open();
    stop(app).await;
}

#[tokio::test]
async fn a_direct_delivery_calls_the_handler_once_and_has_no_consequence() {
    let (fixture, failing) = (Fixture::new(1).await, Gate::default());
    let fails = failing.clone();
    let seen =
        Recorder::with(async move |_| if fails.is_open() { Outcome::Retry } else { Outcome::Done });
    let app = fixture.start(&seen, "").await;
    fixture.publish(["again"]).await;
    fixture.until_committed(1).await;
    let request = (Frame::new(code::DELIVER).with("consumerGroup", &fixture.group))
        .with("clientId", app.client_id())
        .with("msgId", fixture.until_stored(1).await[0].offset_id());
    for result in ["CR_SUCCESS", "CR_LATER"] {
        assert_eq!(
            fixture.referee.demand(BROKER_A, request.clone()).await.json()["consumeResult"],
            result
        );
        failing.open();
    }
    stop(app).await;
    let deliveries = seen.began.all();
    assert!(deliveries.len() == 3 && deliveries.iter().all(|it| it.queue == fixture.queues[0]));
    assert_eq!(fixture.metric("messages_total", &[("outcome", "retry")]), Some(0.0));
}

#[tokio::test]
#[ignore = "needs Apache's broker and mqadmin: run tests/real-broker"]
async fn mqadmin_shows_a_members_connection_status_and_progress_and_delivers_directly() {
    let (fixture, gate) = (Fixture::new(1).await, Gate::default());
    let seen = Recorder::holding("3", &gate);
    let app = fixture.start(&seen, "group.order = 'queue'").await;
    fixture.publish(0..5).await;
    fixture.until_committed(3).await;
    let (group, topic, id) = (&*fixture.group, &*fixture.topic, app.client_id());
    let has_row = |text: &str, start: &[&str]| {
        text.lines().any(|it| Vec::from_iter(it.split_whitespace()).starts_with(start))
    };

    let connection = mqadmin(&["consumerConnection", "-g", group]).await;
    assert!(
        connection.contains("RUST") && connection.contains("CONSUME_PASSIVELY"),
        "{connection}"
    );
    let status = mqadmin(&["consumerStatus", "-g", group, "-i", id]).await;
    assert!(
        has_row(&status, &[topic, BROKER_A, "0", "3"]) && status.contains("locked=true"),
        "{status}"
    );
    let progress = mqadmin(&["consumerProgress", "-g", group, "-s", "true"]).await;
    assert!(
        has_row(&progress, &[topic, BROKER_A, "0", "5", "3", id.split('@').next().unwrap()]),
        "{progress}"
    );

    let message = fixture.until_stored(5).await[1].offset_id();
    let mut direct = vec!["queryMsgById", "-i", &message, "-g", group, "-d", id];
    if !harness::is_version_4() {
        direct.extend(["-t", topic]);
    }
    let result = mqadmin(&direct).await;
    assert!(result.contains("CR_SUCCESS"), "{result}");
    assert_eq!(seen.done.matching(|delivery| delivery.body == "1").len(), 2);
    gate.open();
    stop(app).await;
}
