//! Keeps a handler's reply until all middleware is done, since an outer layer can still fail.

use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::erased::{Function, Input};
use super::returns::Answer;
use crate::Reply;

/// That of one call. It reaches the handler among the states.
#[derive(Clone, Default)]
pub(crate) struct PendingReply(Arc<Mutex<Option<Reply>>>);

impl PendingReply {
    pub fn take(&self) -> Option<Reply> {
        self.0.lock().take()
    }
}

/// A function whose return type can hold a [`Reply`].
pub(super) struct Replying(pub Box<dyn Function>);

impl Function for Replying {
    fn call<'a>(&'a self, &input: &Input<'a>) -> BoxFuture<'a, Answer> {
        let Ok(pending) = input.states.get::<PendingReply>() else { return self.0.call(&input) };
        // Middleware may run the handler again, and only its last run counts.
        drop(pending.take());
        Box::pin(async move {
            let mut answer = self.0.call(&input).await;
            *pending.0.lock() = answer.take_reply();
            answer
        })
    }
}
