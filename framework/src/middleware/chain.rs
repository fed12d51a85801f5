//! Takes each message of a call through the middleware, and those that come out to the handler.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Either, join, join_all, select};
use tokio::sync::oneshot;

use super::{AnyMiddleware, Middleware, Next};
use crate::config::{GroupPlan, Order};
use crate::outcome::{Verdict, Verdicts};
use crate::{Message, Outcome};

/// An app's middleware, outermost first, each with the one handler that it is for, if any.
#[derive(Default)]
pub(crate) struct Layers(Vec<(Option<String>, Arc<dyn AnyMiddleware>)>);

impl Layers {
    pub fn push(&mut self, handler: Option<String>, middleware: impl Middleware) {
        self.0.push((handler, Arc::new(middleware)));
    }

    /// The handlers that have middleware of their own.
    pub fn named_handlers(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|(handler, _)| handler.as_deref())
    }

    pub fn chain(&self, group: &GroupPlan, handler: &str) -> Option<Arc<Chain>> {
        let applying =
            self.0.iter().filter(|(only, _)| only.as_ref().is_none_or(|it| it == handler));
        let layers: Vec<_> = applying.map(|(_, layer)| layer.clone()).collect();
        let order_key = (group.order == Order::Key).then(|| group.order_key.clone());
        let retries_undecodable = group
            .handlers
            .iter()
            .any(|it| it.name == handler && it.retries_undecodable(group.order));
        let (group, ordered) = (group.name.clone(), group.order != Order::None);
        (!layers.is_empty()).then(|| {
            Arc::new(Chain {
                group,
                handler: handler.into(),
                ordered,
                order_key,
                retries_undecodable,
                layers,
            })
        })
    }
}

/// The middleware of one handler in one group, outermost first.
pub(crate) struct Chain {
    pub group: String,
    pub handler: String,
    pub ordered: bool,
    pub order_key: Option<String>,
    pub retries_undecodable: bool,
    pub layers: Vec<Arc<dyn AnyMiddleware>>,
}

/// How far a message got before the handler's call.
enum Way<'a> {
    Answered(Verdict),
    /// Its middleware waits for the handler's outcome.
    Arrived(oneshot::Sender<Outcome>, BoxFuture<'a, Outcome>),
}

impl Chain {
    pub async fn call(
        self: &Arc<Self>,
        messages: &[Message],
        handle: impl FnOnce(&[Message]) -> BoxFuture<'static, Verdicts>,
    ) -> Verdicts {
        let ways = join_all(messages.iter().map(|message| self.enter(message))).await;
        // In an ordered group, nothing may overtake a message that is to come again.
        let comes_again = |way: &Way<'_>| matches!(way, Way::Answered(it) if it.may_come_again());
        let cut = ways.iter().position(comes_again).filter(|_| self.ordered).unwrap_or(ways.len());
        let passing = messages.iter().zip(&ways[..cut]);
        let arrived = passing.filter(|(_, way)| matches!(way, Way::Arrived(..)));
        let arrived: Vec<_> = arrived.map(|(message, _)| message.clone()).collect();

        let verdicts = if arrived.is_empty() {
            Verdicts::Each(Vec::new())
        } else {
            let result = AssertUnwindSafe(handle(&arrived)).catch_unwind().await;
            result.unwrap_or_else(|panic| Verdicts::All(Verdict::from_panic(&*panic)))
        };
        let mut verdicts = (0..arrived.len()).map(|index| verdicts.of(index));
        let mut failed_lanes = Vec::new();
        let leaving = ways.into_iter().zip(messages).map(|(way, message)| {
            let verdict = matches!(way, Way::Arrived(..)).then(|| verdicts.next()).flatten();
            let verdict = verdict.unwrap_or(Verdict::Interrupted);
            let lane =
                (message.queue(), self.order_key.as_deref().and_then(|it| message.order_key(it)));
            // It is delivered again, so no middleware may remember it as done.
            let repeats = failed_lanes.contains(&lane)
                || (self.retries_undecodable && matches!(verdict, Verdict::Undecodable(_)));
            if self.ordered && verdict.may_come_again() {
                failed_lanes.push(lane);
            }
            leave(way, verdict, repeats)
        });
        Verdicts::Each(join_all(leaving.collect::<Vec<_>>()).await)
    }

    async fn enter(self: &Arc<Self>, message: &Message) -> Way<'static> {
        let (arrival, arrived) = oneshot::channel();
        let next = Next { chain: self.clone(), depth: 0, message: message.clone(), arrival };
        let (outcome, error) = match select(next.run().boxed(), arrived).await {
            Either::Left((outcome, mut arrived)) => {
                (outcome, arrived.try_recv().ok().and_then(Result::err))
            }
            Either::Right((Ok(Ok(answer)), rest)) => return Way::Arrived(answer, rest),
            Either::Right((stopped, rest)) => (rest.await, stopped.ok().and_then(Result::err)),
        };
        Way::Answered(own_verdict(outcome, error))
    }
}

/// Middleware has no errors, so its plain retry stands for one, and counts for the breaker.
fn own_verdict(outcome: Outcome, error: Option<String>) -> Verdict {
    match outcome {
        Outcome::Retry => {
            Verdict::Failed(error.unwrap_or_else(|| "middleware asked for a retry".to_owned()))
        }
        outcome => Verdict::from_outcome(outcome),
    }
}

/// Shows the middleware the handler's verdict. That stands, with its reason, unless it is changed.
async fn leave(way: Way<'_>, verdict: Verdict, repeats: bool) -> Verdict {
    let (answer, rest) = match way {
        Way::Answered(verdict) => return verdict,
        // The handler never saw the message, so there is no outcome to show.
        Way::Arrived(..) if verdict == Verdict::Interrupted => return verdict,
        Way::Arrived(answer, rest) => (answer, rest),
    };
    let shown = match &verdict {
        _ if repeats => Outcome::Retry,
        Verdict::Returned(outcome) => outcome.clone(),
        Verdict::Undecodable(reason) => Outcome::dead_letter(reason),
        _ => Outcome::Retry,
    };
    let (_, outcome) = join(async { answer.send(shown.clone()) }, rest).await;
    if outcome == shown { verdict } else { own_verdict(outcome, None) }
}
