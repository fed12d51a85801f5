//! A group member for tests that need a process: `member CONFIG_TOML BEHAVIOUR_JSON`.
//!
//! It prints a JSON line as each delivery begins, and one before it returns the outcome, so the
//! test has heard of every message that the member could have committed.

use std::time::Instant;

use harness::{Behaviour, Delivery, Recorder, Span, stock_app};
use rocketmq_actors::{BoxError, Config, Outcome};
use serde_json::json;

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [config, behaviour] = &arguments[..] else {
        return Err("usage: member CONFIG_TOML BEHAVIOUR_JSON".into());
    };
    let behaviour: Behaviour = serde_json::from_str(behaviour)?;
    let recorder = Recorder::with(move |delivery| handle(delivery, behaviour));
    stock_app(Config::from_toml(config)?, &recorder).run().await.map_err(|e| e.to_string().into())
}

async fn handle(mut delivery: Delivery, behaviour: Behaviour) -> Outcome {
    let began = Instant::now();
    if !behaviour.brief {
        println!("{}", json!({"event": "began", "delivery": delivery}));
    }
    tokio::time::sleep(behaviour.work).await;
    let fails = delivery.attempt <= behaviour.failures
        && behaviour.failing_body.is_none_or(|body| body == delivery.body);
    let (event, outcome) = if fails { ("failed", Outcome::Retry) } else { ("done", Outcome::Done) };
    delivery.took = began.elapsed();
    if behaviour.brief {
        println!("{}", json!(Span::from(&delivery)));
    } else {
        println!("{}", json!({"event": event, "delivery": delivery}));
    }
    outcome
}
