//! What an app says of itself while it runs.

use serde::{Deserialize, Serialize};

use crate::MessageQueue;

/// The state of an app, from [`AppHandle::status`](crate::AppHandle::status).
///
/// Its texts are for people and may change. Text from messages is quoted and escaped in them.
///
/// ```no_run
/// # async fn example(app: rocketmq_actors::AppHandle) {
/// let status = app.status().await;
/// for queue in status.queues() {
///     if let Some(reason) = &queue.reason {
///         println!("{} is {} behind: {reason}", queue.queue, queue.lag);
///     }
/// }
/// # }
/// ```
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// The id under which brokers list this member.
    pub client_id: String,
    /// Nothing hangs that a restart would mend.
    pub live: bool,
    /// It is live, and each group that should run has joined and reaches a broker.
    pub ready: bool,
    /// Why it is not live, or not ready.
    pub problems: Vec<String>,
    /// What is wrong without making it unhealthy, such as a file that did not reload.
    pub warnings: Vec<String>,
    /// Its groups, by name.
    pub groups: Vec<GroupStatus>,
    /// The outbox of each database that is attached to it.
    pub outboxes: Vec<OutboxStatus>,
}

impl Status {
    /// The status of each queue of every group.
    pub fn queues(&self) -> impl Iterator<Item = &QueueStatus> {
        self.groups.iter().flat_map(|group| &group.queues)
    }
}

/// One group in one process.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GroupStatus {
    /// Its name on the brokers.
    pub name: String,
    /// What it is doing.
    pub state: GroupState,
    /// The most handler calls at once, as it stands.
    pub concurrency: usize,
    /// What hangs in the group, or keeps it from being ready.
    pub problems: Vec<String>,
    /// What is wrong with the group rather than with one queue, such as a missing topic.
    pub warnings: Vec<String>,
    /// The handlers that make no calls but probes, because most of their calls have failed.
    pub open_breakers: Vec<OpenBreaker>,
    /// The queues that are allocated to this member.
    pub queues: Vec<QueueStatus>,
}

/// The messages that committed transactions have left to be sent, by all processes together.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct OutboxStatus {
    /// The name of its table.
    pub name: String,
    /// How many messages wait.
    pub depth: u64,
    /// Those of them that a broker has refused for good.
    pub set_aside: u64,
    /// How long the oldest has waited.
    pub age_seconds: f64,
    /// Why some messages are not being sent. It is among the app's warnings too.
    pub reason: Option<String>,
}

/// A handler whose circuit breaker is open. Its messages wait in the topic.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct OpenBreaker {
    /// The handler's name.
    pub handler: String,
    /// For how long it has been open.
    pub open_seconds: f64,
    /// It has been open for `breaker.patience`, so its probes spend attempts.
    pub spends_attempts: bool,
    /// All this in one sentence, with the latest failure.
    pub reason: String,
}

/// What a group is doing in one process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum GroupState {
    /// It is registering, or finding where to start.
    Joining,
    /// It handles the messages of its queues.
    Running,
    /// It keeps its queues, and starts no call.
    Paused,
    /// It is handing over its queues.
    Draining,
    /// It is no member: it has drained, or was started paused.
    Out,
    /// A member of a later release has named a state that this one lacks.
    #[default]
    #[serde(other)]
    Unknown,
}

/// One queue at its owner.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QueueStatus {
    /// Which queue it is.
    pub queue: MessageQueue,
    /// The offset that the store is known to hold.
    pub committed: Option<u64>,
    /// The lowest unfinished offset, once it is known.
    pub position: Option<u64>,
    /// One past the queue's last message, as last heard.
    pub end: Option<u64>,
    /// From `position` to `end`, messages that the group filters out included.
    pub lag: u64,
    /// How long ago the broker stored the oldest unfinished message.
    pub lag_seconds: f64,
    /// Unfinished messages in this process.
    pub buffered_messages: usize,
    /// What they take of `client.memory`.
    pub buffered_bytes: usize,
    /// Those of them that are inside a handler.
    pub in_flight: usize,
    /// Messages that wait in this process for their next attempt.
    #[serde(default)]
    pub waiting_retries: usize,
    /// Why the queue is not moving. `None` if it moves, or has nothing to do.
    pub reason: Option<String>,
}

impl QueueStatus {
    pub(crate) fn new(queue: MessageQueue, reason: Option<String>) -> Self {
        Self {
            queue,
            committed: None,
            position: None,
            end: None,
            lag: 0,
            lag_seconds: 0.0,
            buffered_messages: 0,
            buffered_bytes: 0,
            in_flight: 0,
            waiting_retries: 0,
            reason,
        }
    }
}

/// A duration for people: whole seconds, in at most two units.
pub(crate) fn rough(duration: std::time::Duration) -> String {
    let rounded = std::time::Duration::from_secs(duration.as_secs_f64().round() as u64);
    let text = humantime::format_duration(rounded).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}
