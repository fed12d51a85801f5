//! Sends the replies that a group's handlers return, and reports those that reach nobody.

use std::time::Duration;

use metrics::counter;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::client::{Client, Undelivered};
use crate::trouble::Trouble;
use crate::{Message, Reply, telemetry};

/// A worker that is held for much longer than its call's timeout counts as hung.
const PATIENCE: Duration = Duration::from_secs(15);

pub(super) struct Replies {
    client: Client,
    group: String,
    losses: Mutex<Trouble>,
}

impl Replies {
    pub fn new(client: Client, group: String) -> Self {
        Self { client, group, losses: Mutex::default() }
    }

    /// The message is finished either way: another call would repeat the work for an asker that
    /// has most likely stopped waiting.
    pub async fn send(&self, handler: &str, request: &Message, reply: Reply) {
        let (result, reason) = match timeout(PATIENCE, self.client.reply(request, reply)).await {
            Ok(Ok(())) => ("delivered", None),
            Ok(Err(cause @ Undelivered::NoRequest)) => ("no_request", Some(cause.to_string())),
            Ok(Err(cause @ Undelivered::AskerGone)) => ("asker_gone", Some(cause.to_string())),
            Ok(Err(cause)) => ("failed", Some(cause.to_string())),
            Err(_) => ("failed", Some(format!("no broker took it within {PATIENCE:?}"))),
        };
        let (group, id) = (&*self.group, request.id());
        let labels = telemetry::owned([("group", group), ("handler", handler), ("result", result)]);
        counter!("rocketmq_consumer_replies_total", &labels).increment(1);
        let Some(reason) = reason else { return };
        if self.losses.lock().fail(&reason, Instant::now()).is_some() {
            tracing::warn!(group, handler, id, reason, "a reply may not have been delivered");
        } else {
            tracing::debug!(group, handler, id, reason, "a reply may not have been delivered");
        }
    }
}
