//! What the handlers were given, and how that ended.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::config::GroupPlan;
use crate::outcome::Verdict;
use crate::workers::Observer;
use crate::{Message, Outcome};

/// One message in one call that has ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Delivery {
    /// The message, which knows its attempt.
    pub message: Message,
    /// What the handler returned. Any failure counts as a retry, and an undecodable body as a
    /// dead letter.
    pub outcome: Outcome,
    /// The text of the error or the panic, or that the call timed out.
    pub error: Option<String>,
    /// The handler's name.
    pub handler: String,
    /// The group's name.
    pub group: String,
    /// The [`Member`](super::Member)'s name.
    pub member: String,
    /// When the call began, on tokio's clock.
    pub began: Instant,
}

#[derive(Clone, Default)]
pub(super) struct Journal(pub Arc<watch::Sender<Vec<Delivery>>>);

impl Journal {
    pub fn all(&self) -> Vec<Delivery> {
        self.0.borrow().clone()
    }

    pub fn observer(&self, member: &str, group: &str, plan: &GroupPlan) -> Observer {
        let (journal, member, group) = (self.clone(), member.to_owned(), group.to_owned());
        let handlers: Vec<_> = plan.handlers.iter().map(|handler| handler.name.clone()).collect();
        let retries =
            Vec::from_iter(plan.handlers.iter().map(|it| it.retries_undecodable(plan.order)));
        Box::new(move |handler, message, verdict, took| {
            let (outcome, error) = match verdict.clone() {
                Verdict::Interrupted | Verdict::Shed => return,
                Verdict::Returned(outcome) => (outcome, None),
                Verdict::Failed(text) | Verdict::Panicked(text) => (Outcome::Retry, Some(text)),
                Verdict::Delayed(cause, delay) => (Outcome::RetryAfter(delay), cause.failure()),
                Verdict::TimedOut(time) => {
                    (Outcome::Retry, Some(format!("timed out after {time:?}")))
                }
                Verdict::Undecodable(text) if retries[handler] => (Outcome::Retry, Some(text)),
                Verdict::Undecodable(text) | Verdict::Damaged(text) => {
                    (Outcome::dead_letter(&text), Some(text))
                }
            };
            let delivery = Delivery {
                message: message.clone(),
                outcome,
                error,
                handler: handlers[handler].clone(),
                group: group.clone(),
                member: member.clone(),
                began: Instant::now() - took,
            };
            journal.0.send_modify(|all| all.push(delivery));
        })
    }
}
