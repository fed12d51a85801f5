//! What travels down a group's tree of actors.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::context::GroupContext;
use super::peers::Peers;
use crate::flow::control::Controls;
use crate::flow::fate::{Fate, Order, Query, Sighting};
use crate::flow::health::Report;
use crate::flow::resets::PendingResets;
use crate::{Message, MessageQueue};

/// What a parent starts its child with. The supervisor owns it, so it outlives every restart.
#[derive(Clone)]
pub struct Setup {
    pub group: Rc<GroupContext>,
    pub controls: Arc<Controls>,
    pub peers: Rc<Peers>,
    /// It is lent rather than sent, so that an actor that fails cannot take a reset with it.
    pub resets: Rc<RefCell<PendingResets>>,
}

impl Setup {
    /// How long a queue's drain and then its `on_queue_lost` callbacks may take.
    pub fn longest_handover(&self) -> Duration {
        self.controls.plan.drain_timeout + self.group.callbacks.longest_loss()
    }
}

/// The way back to whoever asked. An actor adds its own answers and passes clones to its children.
///
/// The answer is complete when the last clone is dropped, so a child that fails holds nobody up.
pub struct Replies<T>(mpsc::UnboundedSender<T>);

impl<T> Replies<T> {
    /// The future gives all the answers.
    pub fn channel() -> (Self, impl Future<Output = Vec<T>>) {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let answers = async move {
            let mut answers = Vec::new();
            while receiver.recv_many(&mut answers, usize::MAX).await > 0 {}
            answers
        };
        (Self(sender), answers)
    }

    /// For a command whose answers nobody waits for.
    pub fn ignored() -> Self {
        Self::channel().0
    }

    pub fn send(&self, answers: impl IntoIterator<Item = T>) {
        answers.into_iter().for_each(|answer| drop(self.0.send(answer)));
    }
}

impl<T> Clone for Replies<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// The mail of `Consumer` and `Rebalance`.
pub enum GroupCommand {
    /// Obey these from now on.
    Apply(Arc<Controls>, Replies<()>),
    /// Hand over every queue, and stop.
    Drain,
    /// Move a queue to this offset. It answers if it runs here.
    Seek(MessageQueue, u64, Replies<()>),
    /// Store the progress so far. Each running queue's receiver fires once that is done.
    Commit(Replies<(MessageQueue, oneshot::Receiver<()>)>),
    ListQueues(Replies<MessageQueue>),
    Report(Replies<Report>),
    /// Each running queue answers for its own messages.
    LookFor(Arc<Query>, Replies<Sighting>),
    /// The queue answers if it is here. The message has the body that it has said it needs.
    Obey(Box<Order>, Option<Message>, Replies<Result<Fate, Refusal>>),
}

/// Why a queue has not looked at an order.
pub enum Refusal {
    NotRunning,
    NotInMemory,
    NeedsBody,
}

impl actix::Message for GroupCommand {
    type Result = ();
}
