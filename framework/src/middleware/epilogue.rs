//! Work that middleware leaves for the time when its message is certain to be done.
//!
//! A layer sees only what comes out of the layers inside it. An outer one, such as a transaction
//! whose commit fails, can still have the message retried.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;

use super::failure::Ending;
use crate::{Message, MessageQueue, Outcome};

/// A message's place, and the name of the work.
type Id = (MessageQueue, u64, String);

/// Those of one call. They reach each layer among its states.
#[derive(Clone, Default)]
pub(super) struct Epilogues(Arc<Mutex<BTreeMap<Id, BoxFuture<'static, ()>>>>);

impl Epilogues {
    pub fn add(&self, message: &Message, name: &str, work: BoxFuture<'static, ()>) {
        self.0.lock().insert(id(message, name), work);
    }

    /// An outer layer may run the rest of the way again.
    pub fn remove(&self, message: &Message, name: &str) {
        self.0.lock().remove(&id(message, name));
    }

    /// Runs those of the messages that are done, and drops the others.
    pub async fn run(&self, messages: &[Message], endings: &[Ending]) {
        let done = messages.iter().zip(endings).filter(|it| matches!(it.1, Ok(Outcome::Done)));
        let done = BTreeSet::from_iter(done.map(|(it, _)| (it.queue(), it.offset())));
        let mut all = std::mem::take(&mut *self.0.lock());
        all.retain(|(queue, offset, _), _| done.contains(&(queue, *offset)));
        join_all(all.into_values()).await;
    }
}

fn id(message: &Message, name: &str) -> Id {
    (message.queue().clone(), message.offset(), name.to_owned())
}
