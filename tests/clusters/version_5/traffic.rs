//! Steady sends of numbered messages with order keys, by the framework's producer.

use std::collections::BTreeSet;
use std::time::Duration;

use harness::{Delivery, Fixture, Gate, Journal, Recorder, within};
use rocketmq_actors::{Outgoing, Receipt};
use tokio::task::JoinHandle;
use tokio::time::{MissedTickBehavior, interval};

/// Message `n` has the key `n % KEYS`.
pub const KEYS: usize = 8;

pub struct Traffic {
    /// By number. A send that fails is repeated, so no number is missing.
    pub receipts: Journal<Receipt>,
    stop: Gate,
    sender: JoinHandle<()>,
}

impl Traffic {
    pub async fn start(fixture: &Fixture) -> Self {
        let (producer, topic) = (fixture.producer().await, fixture.topic.clone());
        let (receipts, stop) = (Journal::default(), Gate::default());
        let (sent, stopped) = (receipts.clone(), stop.clone());
        let sender = tokio::spawn(async move {
            let mut ticks = interval(Duration::from_millis(20));
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let number = sent.size();
                let message = Outgoing::new(&topic, number.to_string());
                match producer.send(message.order_key(format!("key-{}", number % KEYS))).await {
                    Ok(receipt) => sent.push(receipt),
                    Err(_) => continue,
                }
                if stopped.is_open() {
                    return;
                }
            }
        });
        Self { receipts, stop, sender }
    }

    /// Waits until `count` more messages have been sent, and gives the total.
    pub async fn until_more(&self, count: usize) -> usize {
        self.receipts.count(self.receipts.size() + count).await.len()
    }

    pub async fn stop(self) -> Vec<Receipt> {
        self.stop.open();
        within("the last send", self.sender).await.unwrap();
        self.receipts.all()
    }
}

/// Waits until every number below `count` is done, without regard to repeats.
pub async fn until_all_done(seen: &Recorder, count: usize) {
    let has_all = |done: &[Delivery]| {
        let numbers = BTreeSet::from_iter(done.iter().map(Delivery::number));
        (0..count).all(|number| numbers.contains(&number))
    };
    seen.done.until(&format!("every number below {count}"), has_all).await;
}
