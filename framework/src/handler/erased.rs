//! A handler with its types erased.

use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::extract::without_paths;
use super::returns::Answer;
use super::{RequiredStates, States};
use crate::Message;
use crate::config::Declared;
use crate::message::KeyFunction;

/// A function or method marked [`#[consumer]`](crate::consumer), as [`handlers!`](crate::handlers)
/// lists it, or a closure given to [`from_fn`](Self::from_fn).
///
/// Its methods set what the attribute's keys set. Their values are checked when the app starts,
/// and `[handlers.NAME]` in the settings overrides them.
#[derive(Clone)]
#[must_use = "a handler does nothing until it is given to `App::handlers`"]
pub struct Handler {
    pub(super) declared: Declared,
    pub(super) required: RequiredStates,
    /// Its return type can hold a [`Reply`](crate::Reply).
    pub(crate) replies: bool,
    /// It takes a transaction as part of each item of its batch, which cannot work.
    pub(super) has_transaction_in_batch: bool,
    pub(crate) inbox_key: Option<KeyFunction>,
    pub(super) function: Arc<dyn Function>,
}

/// Makes the arguments and calls the user's code. A panic is the caller's to catch.
pub(super) trait Function: Send + Sync {
    fn call<'a>(&'a self, input: &Input<'a>) -> BoxFuture<'a, Answer>;
}

/// What one call makes its arguments from.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    /// Exactly one, unless the handler takes a `Batch`.
    pub messages: &'a [Message],
    pub states: &'a States,
    /// For each message, what replaces `states` because its middleware has added to them. It may
    /// be empty.
    pub own_states: &'a [Option<States>],
    /// A batch then ends before a message that an extractor refuses, so that the function never
    /// sees its successors first.
    pub is_ordered: bool,
}

impl<'a> Input<'a> {
    pub fn new(messages: &'a [Message], states: &'a States, is_ordered: bool) -> Self {
        Self { messages, states, own_states: &[], is_ordered }
    }

    pub fn states_of(&self, index: usize) -> &'a States {
        self.own_states.get(index).and_then(Option::as_ref).unwrap_or(self.states)
    }
}

impl Handler {
    /// The name by which the settings refer to it: the function's, unless it was given another.
    pub fn name(&self) -> &str {
        &self.declared.name
    }

    pub(crate) fn declared(&self) -> &Declared {
        &self.declared
    }

    /// The names of the types that the arguments need and `states` lacks.
    pub(crate) fn missing_states(&self, states: &States) -> Vec<&'static str> {
        self.required.missing_from(states)
    }

    pub(crate) fn takes_transaction(&self) -> bool {
        !self.required.inboxes.is_empty()
    }

    /// Why it cannot be given its transaction.
    pub(crate) fn transaction_mistake(&self, states: &States) -> Option<String> {
        let (inbox, others) = self.required.inboxes.split_first()?;
        let name = without_paths(inbox.name);
        if self.has_transaction_in_batch {
            Some(format!("takes `{name}` inside its `Batch`; make it an argument of its own"))
        } else if !others.is_empty() {
            Some("takes two transactions, which cannot commit together; take one".to_owned())
        } else {
            (!inbox.is_in(states)).then(|| format!("takes `{name}`; {}", inbox.how_to_add))
        }
    }

    #[inline]
    pub(crate) fn call<'a>(&'a self, input: &Input<'a>) -> BoxFuture<'a, Answer> {
        self.function.call(input)
    }
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handler").field(&self.name()).finish()
    }
}
