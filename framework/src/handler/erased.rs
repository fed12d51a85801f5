//! A handler with its types erased.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures::future::BoxFuture;

use super::{RequiredStates, States};
use crate::Message;
use crate::config::Declared;
use crate::outcome::{Verdict, Verdicts};

/// A function marked [`#[consumer]`](crate::consumer), as [`handlers!`](crate::handlers) lists it.
#[derive(Clone)]
pub struct Handler(Arc<Inner<Call>>);

type Call = dyn Fn(&[Message], &States, Sequence) -> BoxFuture<'static, Verdicts> + Send + Sync;

struct Inner<F: ?Sized> {
    declared: Declared,
    required: RequiredStates,
    call: F,
}

impl Handler {
    pub(super) fn new<F>(declared: Declared, required: RequiredStates, call: F) -> Self
    where
        F: Fn(&[Message], &States, Sequence) -> BoxFuture<'static, Verdicts>
            + Send
            + Sync
            + 'static,
    {
        Self(Arc::new(Inner { declared, required, call }))
    }

    /// The function's name, by which the configuration refers to it.
    pub fn name(&self) -> &str {
        &self.0.declared.name
    }

    pub(crate) fn declared(&self) -> &Declared {
        &self.0.declared
    }

    /// The names of the types that the arguments need and `states` lacks.
    pub(crate) fn missing_states(&self, states: &States) -> Vec<&'static str> {
        self.0.required.missing_from(states)
    }

    /// Runs the extractors now, and the function when the future is polled. A panic in an extractor
    /// becomes a verdict; one in the function is the caller's to catch.
    ///
    /// A handler that takes no `Batch` must be given exactly one message.
    pub(crate) fn call(
        &self,
        messages: &[Message],
        states: &States,
    ) -> BoxFuture<'static, Verdicts> {
        (self.0.call)(messages, states, Sequence::Free)
    }

    /// [`call`](Self::call) for an ordered group. A batch ends before a message that an extractor
    /// refuses, so that the function never sees its successors first. Those are
    /// [`Verdict::Interrupted`].
    pub(crate) fn call_in_order(
        &self,
        messages: &[Message],
        states: &States,
    ) -> BoxFuture<'static, Verdicts> {
        (self.0.call)(messages, states, Sequence::Kept)
    }
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handler").field(&self.name()).finish()
    }
}

/// Whether a message of a batch may reach the function before an earlier one that will be retried.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Sequence {
    Free,
    Kept,
}

/// Runs extractors, whose panic is a verdict on their message.
pub(super) fn catch_panic<T>(extract: impl FnOnce() -> Result<T, Verdict>) -> Result<T, Verdict> {
    catch_unwind(AssertUnwindSafe(extract))
        .unwrap_or_else(|panic| Err(Verdict::from_panic(&*panic)))
}
