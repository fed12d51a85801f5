//! One unfinished message: where it goes, what it waits for, and the memory that it takes.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::LaneId;
use crate::Message;
use crate::flow::memory::{Account, Charge};
use crate::flow::run::FirstOfRun;

/// What the bookkeeping of one buffered message takes, beside its bytes in the frame.
pub const MESSAGE_OVERHEAD: usize = 512;

/// Where a received message goes.
#[derive(Clone, PartialEq, Eq)]
pub struct Destination {
    /// `None` if no handler here takes it. It then waits for a member that has one.
    pub handler: Option<usize>,
    pub lane: LaneId,
    /// It goes to the dead-letter topic without a call, for this reason.
    pub defect: Option<Box<str>>,
}

impl Destination {
    pub fn is_another_member(&self) -> bool {
        self.handler.is_none() && self.defect.is_none()
    }
}

/// The charge for one reply, held until the last of its messages is finished or copied out.
pub struct Reply {
    pub(super) charge: Charge,
    pub(super) messages: usize,
    received: Instant,
}

impl Reply {
    pub fn new(charge: Charge, messages: usize, received: Instant) -> Rc<Self> {
        Rc::new(Self { charge, messages, received })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// For its turn in its lane, or for room with the scheduler.
    Waiting,
    /// In line for a worker, or running.
    Out,
    /// To be retried here at this time.
    Delayed(Instant),
    /// Its retry is due, and its body has to be read again first.
    Unloaded,
    /// Its dead letter waits until the next results show whether the handler is at fault.
    GivingUp,
    /// Being handed to a broker.
    Leaving,
    /// It holds its lane until a member with a handler for it takes over.
    Held,
}

#[derive(Clone)]
pub struct Entry {
    pub message: Message,
    pub destination: Destination,
    pub stage: Stage,
    last_error: Option<Rc<(String, Charge)>>,
    /// It has waited here for a delay, which a second reading of it would not know.
    pub(super) has_waited: bool,
    /// How often its call has failed here.
    pub(super) failures: u8,
    /// Its last failure has not raised its attempt.
    pub is_attempt_unspent: bool,
    /// It counts among its class's retries that are under way.
    pub(super) is_retrying: bool,
    pub(super) reply: Rc<Reply>,
}

impl FirstOfRun for Entry {
    fn after(&self, distance: u32) -> Self {
        let mut entry = self.clone();
        entry.advance(distance);
        entry
    }

    fn advance(&mut self, distance: u32) {
        self.message.advance(distance);
    }
}

impl Entry {
    pub fn new(message: Message, destination: Destination, reply: Rc<Reply>) -> Self {
        let stage = Stage::Waiting;
        Self {
            message,
            destination,
            stage,
            last_error: None,
            has_waited: false,
            failures: 0,
            is_attempt_unspent: false,
            is_retrying: false,
            reply,
        }
    }

    pub fn last_error(&self) -> Option<&str> {
        self.last_error.as_ref().map(|error| error.0.as_str())
    }

    /// The text is only for status, so it is kept only if the budget has room for it.
    pub(super) fn note_failure(
        &mut self,
        mut text: String,
        spends_attempt: bool,
        account: &Account,
    ) {
        (self.failures, self.is_attempt_unspent) =
            (self.failures.saturating_add(1), !spends_attempt);
        self.last_error = None;
        text.shrink_to_fit();
        let charge = account.overdraw(text.len() + size_of::<(String, Charge)>());
        self.last_error = charge.map(|charge| Rc::new((text, charge)));
    }

    /// For how long it has been here.
    pub fn age(&self, now: Instant) -> Duration {
        now - self.reply.received
    }

    /// The memory that it would take apart from its reply.
    pub fn size(&self) -> usize {
        Self::size_of(&self.message)
    }

    /// The [`size`](Self::size) of an entry for `message`.
    pub fn size_of(message: &Message) -> usize {
        message.footprint() + MESSAGE_OVERHEAD
    }

    /// Whether nothing is lost if it is forgotten and read again.
    pub fn is_untouched(&self) -> bool {
        self.stage == Stage::Waiting && !self.has_waited && self.message.is_readable()
    }

    /// What remains of a delay that was too long for the broker.
    pub(super) fn remaining_delay(&self) -> Option<Duration> {
        Some(self.message.wait().remaining).filter(|delay| !delay.is_zero() && !self.has_waited)
    }

    /// Whether a worker or a request has the message too, and keeps its reply alive.
    pub(super) fn is_shared(&self) -> bool {
        matches!(self.stage, Stage::Out | Stage::Leaving)
    }

    /// Copies the message out of a reply that has others, unless the budget is well overdrawn.
    pub(super) fn detach_if_room(&mut self, account: &Account) {
        if self.reply.messages > 1 && account.overdraw(self.size()).is_some() {
            self.detach(self.message.detached(), account);
        }
    }

    /// Replaces the message by a `copy` that has memory of its own.
    pub fn detach(&mut self, copy: Message, account: &Account) {
        self.message = copy;
        self.reply = Reply::new(account.force(self.size()), 1, self.reply.received);
    }
}
