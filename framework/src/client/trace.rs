//! RocketMQ's message trace. Records wait in a bounded line, and are dropped when it is full.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::time::{Duration, SystemTime};

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

use super::{Client, Outgoing, Producer, SendError, epoch_millis};
use crate::Message;
use crate::outcome::{Outcome, Verdict};
use crate::protocol::properties;
use crate::trouble::Trouble;

const LINE_LENGTH: usize = 8192;
const GATHER: Duration = Duration::from_millis(250);
const FULL_TEXT: usize = 100_000;
/// The ids and keys go in one property, and all properties must fit in 32 KiB.
const FULL_KEYS: usize = 24_000;
const LONGEST_KEYS: usize = 1024;
const REGION: &str = "DefaultRegion";

#[derive(Clone)]
pub(crate) struct Tracer {
    line: mpsc::Sender<Item>,
    client: Client,
}

enum Item {
    /// The record, and the words by which it is found.
    Record {
        text: String,
        keys: String,
    },
    Flush(oneshot::Sender<()>),
}

/// A send that a broker has confirmed.
pub(super) struct Sent<'a> {
    pub group: &'a str,
    pub topic: &'a str,
    pub broker: &'a str,
    pub id: &'a str,
    pub tag: Option<&'a str>,
    pub keys: Option<&'a str>,
    pub bytes: usize,
    pub is_delayed: bool,
    pub is_durable: bool,
    pub took: Duration,
}

impl Tracer {
    /// `None` unless `client.trace` is on.
    pub fn start(client: &Client) -> Option<Self> {
        let topic = client.plan().trace_topic.clone()?;
        let (line, items) = mpsc::channel(LINE_LENGTH);
        client.spawn(write(Producer::untraced(client.weak()), topic, items));
        Some(Self { line, client: client.weak() })
    }

    pub fn handled(&self, group: &str, message: &Message, verdict: &Verdict, took: Duration) {
        let outcome = match verdict {
            _ if message.property("TRACE_ON") == Some("false") => return,
            Verdict::Interrupted | Verdict::Shed => return,
            Verdict::Returned(Outcome::Done) => 0,
            Verdict::TimedOut(_) => 1,
            Verdict::Failed(_) | Verdict::Panicked(_) | Verdict::Delayed(..) => 2,
            Verdict::Returned(_) | Verdict::Undecodable(_) | Verdict::Damaged(_) => 4,
        };
        let (group, began) = (self.client.plan().namespace.unwrap(group), self.began(took));
        let (id, keys) = (message.id(), fitted(message.property(properties::KEYS)));
        let (request, retries) = (format!("{id}-{began}"), message.attempt() - 1);
        let region = message.property("MSG_REGION").unwrap_or(REGION);
        let (millis, success) = (took.as_millis(), outcome == 0);
        let before =
            record(&[&"SubBefore", &began, &region, &group, &request, &id, &retries, &keys]);
        let after = record(&[
            &"SubAfter",
            &request,
            &id,
            &millis,
            &success,
            &keys,
            &outcome,
            &began,
            &group,
        ]);
        self.push(before + &after, id, keys);
    }

    pub(super) fn sent(&self, sent: &Sent<'_>) {
        let Sent { group, broker, id, bytes, is_durable, took, .. } = sent;
        let topic = self.client.plan().namespace.unwrap(sent.topic);
        let (began, tag, keys) = (self.began(*took), fitted(sent.tag), fitted(sent.keys));
        let (millis, kind) = (took.as_millis(), if sent.is_delayed { 3 } else { 0 });
        let text = record(&[
            &"Pub", &began, &REGION, group, &topic, id, &tag, &keys, broker, bytes, &millis, &kind,
            id, is_durable,
        ]);
        self.push(text, id, keys);
    }

    /// Gives the records so far a moment to be written.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        if self.line.try_send(Item::Flush(done)).is_ok() {
            let _ = timeout(GATHER * 4, flushed).await;
        }
    }

    fn began(&self, took: Duration) -> i64 {
        let now = self.client.environment().now();
        epoch_millis(now.checked_sub(took).unwrap_or(SystemTime::UNIX_EPOCH))
    }

    fn push(&self, text: String, id: &str, keys: &str) {
        let id = fitted(Some(id));
        let keys = if keys == NONE { id.to_owned() } else { format!("{id} {keys}") };
        if self.line.try_send(Item::Record { text, keys }).is_err() {
            count_dropped(1);
        }
    }
}

/// Apache's decoder fails on an empty last field.
const NONE: &str = "null";

fn fitted(text: Option<&str>) -> &str {
    text.map_or(NONE, |text| &text[..text.floor_char_boundary(LONGEST_KEYS)])
}

fn record(fields: &[&dyn std::fmt::Display]) -> String {
    let mut text = String::new();
    for field in fields {
        // Writing to a `String` cannot fail.
        let _ = write!(text, "{field}\u{1}");
    }
    text.pop();
    text + "\u{2}"
}

fn count_dropped(records: u64) {
    metrics::counter!("rocketmq_client_traces_dropped_total").increment(records);
}

async fn write(producer: Producer, topic: String, mut items: mpsc::Receiver<Item>) {
    let mut trouble = Trouble::default();
    while let Some(first) = items.recv().await {
        let (mut body, mut words, mut key_bytes, mut records) =
            (String::new(), BTreeSet::new(), 0, 0);
        let (mut next, mut flushed, due) = (Some(first), None, Instant::now() + GATHER);
        while let Some(item) = next.take() {
            match item {
                Item::Flush(done) => flushed = Some(done),
                Item::Record { text, keys } => {
                    (body, key_bytes, records) =
                        (body + &text, key_bytes + keys.len() + 1, records + 1);
                    words.extend(keys.split_whitespace().map(str::to_owned));
                    if body.len() < FULL_TEXT && key_bytes < FULL_KEYS {
                        next = timeout_at(due, items.recv()).await.ok().flatten();
                    }
                }
            }
        }
        if records > 0 {
            let message = words.into_iter().fold(Outgoing::new(&topic, body), Outgoing::key);
            // A trace that is stored but not yet durable has no gap.
            if let Err(error) = producer.send_untraced(message).await
                && !matches!(error, SendError::NotDurable(_))
            {
                count_dropped(records);
                if let Some(reason) = trouble.fail(error, Instant::now()) {
                    tracing::warn!(topic, reason, "cannot write the message trace; it has gaps");
                }
            }
        }
        drop(flushed);
    }
}
