//! What does a poison message do to an ordered group? The service of `docs/on-call.md`.
//!
//! It reads `./consumers.toml`, and knows the currencies that are its arguments.

use rocketmq_actors::{App, BoxError, Config, State, consumer, handlers};

#[derive(Clone)]
struct Currencies(Vec<String>);

#[consumer(topic = "payments")]
async fn book(payment: String, State(known): State<Currencies>) -> Result<(), &'static str> {
    if !known.0.iter().any(|currency| payment.ends_with(currency)) {
        return Err("unknown currency");
    }
    println!("booked {payment:?}");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let currencies = Currencies(std::env::args().skip(1).collect());
    let app = App::new(Config::load("consumers.toml")?).state(currencies);
    Ok(app.handlers(handlers![book]).run().await?)
}
