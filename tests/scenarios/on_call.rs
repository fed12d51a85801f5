//! The runbooks of docs/on-call.md.

use harness::{Draft, Fixture, Gate, Recorder, bodies, eventually, stop, until_status};
use rocketmq_actors::{Outcome, QueueStatus};

use crate::one_message::until_state;
use crate::reload::Mounted;

#[tokio::test]
async fn a_stuck_key_is_found_retried_skipped_and_replayed_in_a_group_of_two() {
    let (fixture, mended) = (Fixture::new(2).await, Gate::default());
    let is_mended = mended.clone();
    let seen = Recorder::with(async move |delivery| {
        assert!(delivery.body.ends_with("EUR") || is_mended.is_open(), "unknown currency");
        Outcome::Done
    });
    let settings = "group.order = 'key'\nhandlers.record.retry.backoff = '1h'";
    let members = [fixture.start(&seen, settings).await, fixture.start(&seen, settings).await];
    for member in &members {
        let runs = |it: &&QueueStatus| it.queue.topic() == fixture.topic && it.position.is_some();
        until_status(member, |status| status.queues().filter(runs).count() == 1).await;
    }
    // Each member gets one account.
    let payments = [("5 CHF", "7"), ("1 NOK", "8"), ("9 EUR", "7"), ("2 EUR", "8")];
    let draft = |(body, account)| Draft::from(body).order_key(&format!("account-{account}"));
    fixture.publish(payments.map(draft)).await;
    let status = async || fixture.rmqa("status GROUP").await.text();
    let names_both = |it: &String| it.contains("account-7") && it.contains("account-8");
    let text = eventually("both keys", status, names_both).await;
    assert_eq!((text.matches("unknown").count(), text.matches("(id ").count()), (1, 2), "{text}");

    let find = async |account| {
        let command = format!("find --key account-{account} --group GROUP --json");
        eventually("two payments", async || fixture.rmqa(&command).await.json(), |it| it.len() == 2)
            .await
    };
    let (seven, eight) = (find(7).await, find(8).await);
    let (stuck, fate) = (seven[0]["id"].as_str().unwrap(), &seven[0]["fates"][0]);
    assert_eq!(
        (&seven[0]["message"]["body"], &fate["state"]),
        (&"5 CHF".into(), &"waiting".into())
    );
    assert!(fate["error"].as_str().unwrap().contains("unknown currency"), "{fate}");
    assert_eq!(seven[1]["fates"][0]["behind"], stuck);
    assert_ne!(fate["member"], eight[0]["fates"][0]["member"]);

    let run = async |command: String| fixture.rmqa(&command).await.text();
    assert!(run(format!("retry GROUP --id {stuck}")).await.contains("add --execute"));
    assert_eq!(seen.began.size(), 2);
    run(format!("retry GROUP --id {stuck} --execute")).await;
    assert_eq!(seen.failed.count(3).await[2].attempt, 2);
    run(format!("skip GROUP --id {stuck} --reason no-CHF-yet --execute")).await;
    assert_eq!(bodies(&seen.done.count(1).await), ["9 EUR"]);

    mended.open();
    run(format!("retry GROUP --id {} --execute", eight[0]["id"].as_str().unwrap())).await;
    seen.done.count(3).await;
    fixture.dead_letters(1).await;
    run(format!("dlq replay GROUP --id {stuck}")).await;
    until_state(&fixture, stuck, "replayed").await;
    let booked = Vec::from_iter(seen.done.all().into_iter().map(|it| it.body));
    assert_eq!(booked, ["9 EUR", "1 NOK", "2 EUR", "5 CHF"]);
    for member in members {
        stop(member).await;
    }
}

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
