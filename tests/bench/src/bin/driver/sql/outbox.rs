//! How soon and how fast the outbox sends.
//!
//! A message counts as sent when a consumer's handler gets it. That includes the way back from the
//! broker, so each time is an upper bound. The consumer is in this process, so there is one clock.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rocketmq_actors::{App, AppHandle, Handler, Message, Outgoing};
use rocketmq_actors_bench::number;
use rocketmq_actors_sqlx::Database;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::Servers;
use crate::measure::PATIENCE;

pub const TOPIC: &str = "booked";
const BETWEEN_COMMITS: Duration = Duration::from_millis(5);
const BODY_BYTES: usize = 256;

/// Whose transaction a message is published in.
#[derive(Clone, Copy)]
pub enum Writer {
    Tx,
    Own,
}

/// For each message, the time from just before its commit to its arrival, with the shortest first.
pub async fn delays(servers: &Servers, writer: Writer, count: usize) -> Result<Vec<Duration>> {
    let database = Database::new(servers.pool.clone()).await?;
    let listener = Listener::start(servers).await?;
    let sender = database.attach(App::new(servers.config("")?)).start().await?;
    let (mut ticks, mut commits) = (interval(BETWEEN_COMMITS), Vec::new());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    for n in 0..count {
        ticks.tick().await;
        let message = message(n, count);
        commits.push(match writer {
            Writer::Tx => {
                let write = database.transaction(async |mut tx| {
                    tx.publish(message).await?;
                    anyhow::Ok(Instant::now())
                });
                write.await?
            }
            Writer::Own => {
                let mut transaction = servers.pool.begin().await?;
                database.publish(&mut transaction, message).await?;
                let before = Instant::now();
                transaction.commit().await?;
                before
            }
        });
    }
    let arrivals = listener.arrivals(count, sender).await?;
    ensure!(database.outbox_status().await?.depth == 0, "sent rows are still in the outbox");
    let mut delays = Vec::from_iter(arrivals.into_iter().zip(commits).map(|(end, at)| end - at));
    delays.sort();
    Ok(delays)
}

/// Rows a second, from the start of an app that finds them all in the outbox to the last arrival.
pub async fn rate(servers: &Servers, keys: usize, count: usize) -> Result<f64> {
    let database = Database::new(servers.pool.clone()).await?;
    for numbers in Vec::from_iter(0..count).chunks(1000) {
        let messages = Vec::from_iter(numbers.iter().map(|&n| message(n, keys)));
        let write =
            database.transaction(async |mut tx| anyhow::Ok(tx.publish_all(messages).await?));
        write.await?;
    }
    let listener = Listener::start(servers).await?;
    let began = Instant::now();
    let sender = database.attach(App::new(servers.config("")?)).start().await?;
    let last = listener.arrivals(count, sender).await?.into_iter().fold(began, Instant::max);
    ensure!(database.outbox_status().await?.depth == 0, "sent rows are still in the outbox");
    Ok(count as f64 / (last - began).as_secs_f64())
}

fn message(n: usize, keys: usize) -> Outgoing {
    let body = format!("{:BODY_BYTES$}", format!(r#"{{"n":{n}}}"#));
    Outgoing::new(TOPIC, body).order_key(format!("key-{}", n % keys))
}

/// A consumer that notes when each message comes.
struct Listener {
    app: AppHandle,
    arrived: UnboundedReceiver<(usize, Instant)>,
}

impl Listener {
    async fn start(servers: &Servers) -> Result<Self> {
        let (note, arrived) = mpsc::unbounded_channel();
        let listen = async move |message: Message| {
            _ = note.send((number(message.body()), Instant::now()));
        };
        let app = App::new(servers.config("groups.listener.handlers = ['listen']")?);
        let app = app.handlers([Handler::from_fn("listen", listen).topic(TOPIC)]).start().await?;
        Ok(Self { app, arrived })
    }

    /// The times by the messages' numbers. It stops both apps, and fails unless each came once.
    async fn arrivals(mut self, count: usize, sender: AppHandle) -> Result<Vec<Instant>> {
        let mut arrivals = Vec::new();
        while arrivals.len() < count {
            let arrival = timeout(PATIENCE, self.arrived.recv()).await.ok().flatten();
            arrivals
                .push(arrival.with_context(|| format!("only {} messages came", arrivals.len()))?);
        }
        sender.shutdown().await?;
        self.app.shutdown().await?;
        arrivals.sort();
        let is_exact = arrivals.iter().map(|&(n, _)| n).eq(0..count) && self.arrived.is_empty();
        ensure!(is_exact, "a message came twice");
        Ok(arrivals.into_iter().map(|(_, at)| at).collect())
    }
}
