//! A member with handlers that are not idempotent: `bookkeeper CONFIG_TOML DATABASE_URL EVENT_TOPIC`.
//!
//! `book` and `book_batch` add payments to the table `booked`, and publish an event for each.
//! `audit` and `audit_batch` add those events to the table `audited`.
//!
//! It prints `"write"` within each transaction, `"send"` at each request that sends from the
//! outbox, and `{"repeats": {handler: n}}` whenever its inbox has dropped more.

use std::collections::BTreeMap;
use std::time::Duration;

use harness::{Payment, capture_metrics, code, metric};
use rocketmq_actors::{
    App, Batch, BoxError, Config, Handler, Json, Message, Request, RequestHook, State,
};
use rocketmq_actors_sqlx::{Backend, Database, Tx};
use serde_json::json;
use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, Executor, MySql, Postgres, Sqlite};
use tokio::time::interval;

const HANDLERS: [&str; 4] = ["book", "book_batch", "audit", "audit_batch"];

#[derive(Clone)]
struct EventTopic(String);

/// The row's lock makes `history` list the account's payments in the order of their commits.
async fn add<DB: Backend>(tx: &mut Tx<DB>, table: &str, payment: &Payment) -> sqlx::Result<()>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let Payment { number, account, amount } = payment;
    let update = format!(
        "UPDATE {table} SET balance = balance + {amount}, history = CONCAT(history, ' {number}')
         WHERE account = {account}"
    );
    (&mut **tx).execute(AssertSqlSafe(update)).await?;
    println!("{}", json!("write"));
    Ok(())
}

fn handlers<DB: Backend>() -> [Handler; 4]
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let book = async |Json(payment): Json<Payment>, topic: State<EventTopic>, mut tx: Tx<DB>| {
        add(&mut tx, "booked", &payment).await?;
        tx.publish(payment.event(&topic.0.0)).await?;
        Ok::<_, BoxError>(())
    };
    let book_batch = async |all: Batch<Json<Payment>>, topic: State<EventTopic>, mut tx: Tx<DB>| {
        let mut events = Vec::new();
        for Json(payment) in all {
            add(&mut tx, "booked", &payment).await?;
            events.push(payment.event(&topic.0.0));
        }
        tx.publish_all(events).await?;
        Ok::<_, BoxError>(())
    };
    let audit =
        async |Json(event): Json<Payment>, mut tx: Tx<DB>| add(&mut tx, "audited", &event).await;
    let audit_batch = async |all: Batch<Json<Payment>>, mut tx: Tx<DB>| {
        for Json(event) in all {
            add(&mut tx, "audited", &event).await?;
        }
        Ok::<_, BoxError>(())
    };
    [
        Handler::from_fn("book", book),
        Handler::from_fn("book_batch", book_batch),
        Handler::from_fn("audit", audit),
        Handler::from_fn("audit_batch", audit_batch),
    ]
}

struct AnnounceSends;

impl RequestHook for AnnounceSends {
    fn before(&self, request: &mut Request<'_>) {
        if [code::SEND, code::SEND_BATCH].map(i32::from).contains(&request.code()) {
            println!("{}", json!("send"));
        }
    }
}

async fn report_repeats() {
    let (mut ticks, mut reported) = (interval(Duration::from_millis(50)), BTreeMap::new());
    loop {
        ticks.tick().await;
        let count = |name| metric("rocketmq_consumer_inbox_repeats_total", &[("handler", name)]);
        let repeats = BTreeMap::from(HANDLERS.map(|it| (it, count(it).unwrap_or(0.0) as u64)));
        if repeats != reported {
            println!("{}", json!({ "repeats": repeats }));
            reported = repeats;
        }
    }
}

async fn run<DB: Backend>(config: Config, url: &str, topic: EventTopic) -> Result<(), BoxError>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let pool = PoolOptions::<DB>::new().max_connections(5).connect(url).await?;
    let app = App::new(config).state(topic).handlers(handlers::<DB>());
    let key = |message: &Message| message.json::<Payment>().ok()?.business_key();
    let app = app.inbox_key("book", key).inbox_key("book_batch", key);
    Ok(Database::new(pool).await?.attach(app).run().await?)
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), BoxError> {
    let log = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    log.with_writer(std::io::stderr).with_ansi(false).init();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [config, url, topic] = &arguments[..] else {
        return Err("usage: bookkeeper CONFIG_TOML DATABASE_URL EVENT_TOPIC".into());
    };
    capture_metrics();
    tokio::spawn(report_repeats());
    let config = Config::from_toml(config)?.with_request_hook(AnnounceSends);
    let topic = EventTopic(topic.clone());
    match url.split(':').next() {
        Some("postgres") => run::<Postgres>(config, url, topic).await,
        Some("mysql") => run::<MySql>(config, url, topic).await,
        _ => run::<Sqlite>(config, url, topic).await,
    }
}
