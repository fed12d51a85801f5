//! What does a consumer look like? Orders are billed, one is retried, one is dead-lettered, and
//! clicks are archived in a batch.
//!
//! Run it with `cargo run --example orders`.

use std::time::Duration;

use rocketmq_actors::{
    App, Batch, BoxError, Json, Message, Outcome, Outgoing, State, consumer, handlers,
};
use rocketmq_actors_examples::Stage;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

const SETTINGS: &str = r#"
    [groups.example_billing]
    handlers = ["bill", "refund"]

    [groups.example_archive]
    handlers = ["archive"]
"#;

#[derive(Serialize, Deserialize)]
struct Order {
    id: u64,
    cents: u64,
}

/// Tells `main` how many messages a handler has dealt with for good.
type Settled = mpsc::UnboundedSender<usize>;

#[consumer(topic = "example_orders", tag = "created || paid", retry(attempts = 5, backoff = "1s"))]
async fn bill(
    Json(order): Json<Order>,
    message: Message,
    State(settled): State<Settled>,
) -> Result<(), BoxError> {
    let attempt = message.attempt();
    if order.id == 2 && attempt == 1 {
        println!("bill     order 2: the bank is not answering; it will be retried");
        return Err("the bank is not answering".into());
    }
    println!("bill     order {}: charged {} cents at attempt {attempt}", order.id, order.cents);
    Ok(settled.send(1)?)
}

#[consumer(topic = "example_orders", tag = "cancelled")]
async fn refund(
    Json(order): Json<Order>,
    State(settled): State<Settled>,
) -> Result<Outcome, BoxError> {
    settled.send(1)?;
    if order.cents == 0 {
        println!("refund   order {}: nothing was paid; it goes to the dead-letter topic", order.id);
        return Ok(Outcome::dead_letter("nothing was paid"));
    }
    println!("refund   order {}: returned {} cents", order.id, order.cents);
    Ok(Outcome::Done)
}

#[consumer(topic = "example_clicks", batch(size = 100, wait = "2s"))]
async fn archive(clicks: Batch<String>, State(settled): State<Settled>) -> Result<(), BoxError> {
    println!("archive  stored {} clicks in one call", clicks.len());
    Ok(settled.send(clicks.len())?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let stage = Stage::set(SETTINGS, &["example_orders", "example_clicks"]).await?;
    let (settled, mut progress): (Settled, _) = mpsc::unbounded_channel();
    // A service would end with `.run()`, which goes on until SIGINT or SIGTERM.
    let app = App::new(stage.config.clone())
        .state(settled)
        .handlers(handlers![bill, refund, archive])
        .start()
        .await?;

    let orders =
        [(1, 1200, "created"), (2, 850, "paid"), (3, 400, "cancelled"), (4, 0, "cancelled")];
    for (id, cents, tag) in orders {
        let order = Outgoing::json("example_orders", &Order { id, cents })?;
        stage.producer.send(order.tag(tag)).await?;
    }
    let clicks = (0..100).map(|page| Outgoing::new("example_clicks", format!("/page/{page}")));
    let sent = orders.len() + stage.producer.send_batch(clicks).await?.len();

    let mut count = 0;
    while count < sent {
        let more = tokio::time::timeout(Duration::from_secs(60), progress.recv()).await;
        count += more.ok().flatten().ok_or("no message for a minute; RUST_LOG=info shows why")?;
    }
    app.shutdown().await?;
    println!("\nAll {sent} messages are settled, and their offsets are committed.");
    Ok(())
}
