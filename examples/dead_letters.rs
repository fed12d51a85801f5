//! Where do messages go that cannot be handled? Three fail in three ways, and a second group
//! reads them from the dead-letter topic, each with its reason. `rmqa dlq` lists and replays them.
//!
//! Run it with `cargo run --example dead_letters`.

use rocketmq_actors::{App, BoxError, Json, Message, Outcome, Outgoing, State, consumer, handlers};
use rocketmq_actors_examples::{Progress, Stage};

const SETTINGS: &str = r#"
    groups.example_payouts.handlers = ["pay"]
    groups.example_payout_alerts.handlers = ["alert"]
"#;

// A body that is no number never reaches the function: it is dead-lettered without a retry.
#[consumer(topic = "example_payouts", retry(attempts = 2, backoff = "1s"))]
async fn pay(Json(cents): Json<i64>) -> Result<Outcome, &'static str> {
    if cents < 0 {
        return Ok(Outcome::dead_letter("a retry cannot mend a negative amount"));
    }
    Err("the bank is closed")
}

#[consumer(topic = "%DLQ%example_payouts")]
async fn alert(letter: Message, State(progress): State<Progress>) {
    let reason = letter.property("DEAD_LETTER_REASON").unwrap_or_default();
    println!("{:?}: {reason:?}", String::from_utf8_lossy(letter.body()));
    progress.add(1);
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let stage = Stage::set(SETTINGS, &["example_payouts"]).await?;
    let progress = Progress::default();
    let app = App::new(stage.config.clone()).state(progress.clone());
    let app = app.handlers(handlers![pay, alert]).start().await?;

    for body in ["a lot", "-5", "1200"] {
        stage.producer.send(Outgoing::new("example_payouts", body)).await?;
    }

    progress.reach(3).await?;
    Ok(app.shutdown().await?)
}
