//! The walk-through of docs/on-call.md.

use harness::{Draft, Fixture, Gate, Recorder, bodies, eventually, stop};
use rocketmq_actors::Outcome;

use crate::reload::Mounted;

#[tokio::test]
async fn a_poison_message_is_found_dead_lettered_by_a_reload_and_replayed_to_a_mended_handler() {
    let (fixture, mended) = (Fixture::new(1).await, Gate::default());
    let is_mended = mended.clone();
    let seen = Recorder::with(async move |delivery| {
        assert!(delivery.body != "poison" || is_mended.is_open(), "unknown currency");
        Outcome::Done
    });
    let settings = "app.watch = '50ms'\ngroup.order = 'key'";
    let file = Mounted::new(&fixture, settings);
    let app = file.start(&seen).await;
    let orders = [("poison", "order-7"), ("behind", "order-7"), ("beside", "order-8")];
    fixture.publish(orders.map(|(body, key)| Draft::from(body).order_key(key))).await;

    let status = async || fixture.rmqa("status GROUP").await.text();
    let text = eventually("the blocked key", status, |text| text.contains("next try in")).await;
    assert!(
        text.contains("blocked by offset 0, key \"order-7\": attempt")
            && text.contains("unknown currency")
    );
    assert_eq!(bodies(&seen.done.count(1).await), ["beside"]);

    file.set(&format!("{settings}\nhandlers.record.retry.attempts = 2"));
    fixture.until_committed(3).await;
    fixture.dead_letters(1).await;
    let letter = fixture.rmqa("dlq list GROUP --json").await.json().remove(0);
    assert!(letter["reason"].as_str().unwrap().contains("unknown currency"), "{letter}");

    mended.open();
    let replay = format!("dlq replay GROUP --id {}", letter["id"].as_str().unwrap());
    assert_eq!(fixture.rmqa(&replay).await.text(), "Replayed 1 dead letter.\n");
    let replayed = seen.done.count(3).await.remove(2);
    assert_eq!((&*replayed.body, replayed.attempt, &replayed.topic), ("poison", 1, &fixture.topic));
    assert!(fixture.rmqa(&replay).await.text().contains("1 had been replayed before"));
    fixture.rmqa(&format!("{replay} --again --via {}", harness::unique("via"))).await.text();
    fixture.until_committed(3).await;
    assert_eq!(seen.done.count(4).await[3].body, "poison");
    assert!(
        fixture
            .rmqa("status GROUP")
            .await
            .text()
            .contains("No member reports a queue that is stuck")
    );
    stop(app).await;
}
