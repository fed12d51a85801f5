//! A table of messages that committed transactions have left to be sent.

use futures::future::BoxFuture;

use super::{OutboxSender, SendLimits};
use crate::OutboxStatus;

/// Runs with an app, which [`App::outbox`](crate::App::outbox) gives it to.
pub trait Outbox: Send + Sync + 'static {
    /// Tells what the app's settings allow in a message. It is called once, when the outbox is added.
    fn set_limits(&self, limits: SendLimits);

    /// Sends messages until `stop` ends, which is after the groups have drained.
    ///
    /// It runs on the handlers' runtime, and is dropped 3 s after that.
    fn run(&self, sender: OutboxSender, stop: BoxFuture<'static, ()>) -> BoxFuture<'static, ()>;

    /// What is known now. It must not wait.
    fn status(&self) -> OutboxStatus;
}
