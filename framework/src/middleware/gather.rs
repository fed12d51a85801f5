//! Middleware around each message, in front of a handler that takes many.
//!
//! The messages gather behind their middleware, and go on together. One of them may wait for
//! something that another holds across `run`, such as a permit. So when nothing moves, those that
//! have arrived go on as a part of the batch, and the others follow in later parts.

use std::future::poll_fn;
use std::mem;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::channel::{mpsc, oneshot};
use futures::future::{AbortHandle, Abortable, BoxFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout};

use super::chain::{Chain, Delivery, Layer, catch_panic};
use super::failure::{self, Ending, Failure};
use super::single::{AnyMiddleware, Next};
use crate::States;

/// For this long after the last news, those that have arrived wait for the others.
const PATIENCE: Duration = Duration::from_millis(20);

/// Where one message's last `run` leads.
#[derive(Clone)]
pub(super) struct Entrance {
    index: usize,
    arrivals: mpsc::UnboundedSender<(usize, Arrival)>,
}

struct Arrival {
    states: Option<States>,
    ending: oneshot::Sender<Ending>,
}

impl Entrance {
    pub async fn arrive(&self, states: Option<States>) -> Ending {
        let (sender, ending) = oneshot::channel();
        // If the call has been given up, the sender is dropped with it.
        let _ = self.arrivals.unbounded_send((self.index, Arrival { states, ending: sender }));
        ending.await.unwrap_or_else(|_| Err(Failure::interrupted()))
    }
}

enum Stage {
    /// Its middleware has not called `run` yet.
    Coming,
    Arrived(Arrival),
    /// It has gone on, and its middleware has not returned yet.
    Passed,
    Ended(Ending),
}

struct Gathering {
    stages: Vec<Stage>,
    /// Each cancels one message's middleware.
    cancels: Vec<AbortHandle>,
    is_ordered: bool,
    /// Some have gone on.
    has_begun: bool,
}

/// Runs the layers around messages that begin at `depth`, and all that is inside them.
pub(super) async fn run(
    chain: &Arc<Chain>,
    depth: usize,
    first: &dyn AnyMiddleware,
    delivery: &Delivery,
) -> Vec<Ending> {
    let own_layers = chain.layers[depth..].iter().take_while(|it| matches!(it, Layer::Message(_)));
    let inner_depth = depth + own_layers.count();
    let (arrivals, mut arrived) = mpsc::unbounded();
    let (mut middleware, mut cancels) = (FuturesUnordered::new(), Vec::new());
    for (index, message) in delivery.messages.iter().enumerate() {
        let states = delivery.own_states.get(index).cloned().flatten().or(delivery.states.clone());
        let entrance = Some(Entrance { index, arrivals: arrivals.clone() });
        let (cancel, registration) = AbortHandle::new_pair();
        let layers = catch_panic(Next::enter(chain, depth, first, message, states, entrance));
        middleware.push(Abortable::new(layers, registration).map(move |ending| {
            (index, ending.map_or_else(|_| Err(Failure::interrupted()), Result::flatten))
        }));
        cancels.push(cancel);
    }
    let stages = cancels.iter().map(|_| Stage::Coming).collect();
    let mut gathering =
        Gathering { stages, cancels, is_ordered: chain.is_ordered, has_begun: false };

    let mut part: Option<BoxFuture<'_, ()>> = None;
    while !middleware.is_empty() {
        let is_late = || delivery.begin_until.is_some_and(|time| Instant::now() > time);
        // The call's timeout would fail the finished parts too.
        if gathering.has_begun && is_late() {
            gathering.cancel_from(0);
        }
        let step = if part.is_some() { Step::Wait } else { gathering.next_step() };
        // All middleware is polled while a part runs, since it may hold what the handler needs.
        let news = poll_fn(|cx| {
            let mut news = Poll::Pending;
            while let Poll::Ready(Some((index, ending))) = middleware.poll_next_unpin(cx) {
                gathering.stages[index] = Stage::Ended(ending);
                news = Poll::Ready(());
            }
            while let Poll::Ready(Some((index, arrival))) = arrived.poll_next_unpin(cx) {
                if matches!(gathering.stages[index], Stage::Coming) {
                    gathering.stages[index] = Stage::Arrived(arrival);
                }
                news = Poll::Ready(());
            }
            if part.take_if(|part| part.poll_unpin(cx).is_ready()).is_some() {
                news = Poll::Ready(());
            }
            news
        });
        let goes_on = match step {
            Step::Wait => news.map(|()| false).await,
            Step::GoOnUnlessNews => timeout(PATIENCE, news).await.is_err(),
            Step::GoOn => true,
        };
        if goes_on {
            part = Some(call_part(chain, inner_depth, delivery, gathering.take_part()).boxed());
        }
    }
    let ending = |stage| match stage {
        Stage::Ended(ending) => ending,
        _ => Err(Failure::interrupted()),
    };
    gathering.stages.into_iter().map(ending).collect()
}

async fn call_part(
    chain: &Arc<Chain>,
    depth: usize,
    whole: &Delivery,
    part: Vec<(usize, Arrival)>,
) {
    let messages = part.iter().map(|(index, _)| whole.messages[*index].clone()).collect();
    let (own_states, mut senders): (_, Vec<_>) =
        part.into_iter().map(|(_, arrival)| (arrival.states, arrival.ending)).unzip();
    let delivery = Delivery { messages, own_states, states: whole.states.clone(), ..*whole };
    // The handler is cancelled when no middleware waits for it, and not called if none does.
    let abandoned = async {
        for sender in &mut senders {
            sender.cancellation().await;
        }
    };
    let endings = tokio::select! {
        biased;
        () = abandoned => return,
        endings = chain.call_from(depth, delivery) => endings,
    };
    for (sender, ending) in senders.into_iter().zip(endings) {
        let _ = sender.send(ending);
    }
}

enum Step {
    Wait,
    GoOnUnlessNews,
    GoOn,
}

impl Gathering {
    fn next_step(&mut self) -> Step {
        let comes_again = |it: &Stage| matches!(it, Stage::Ended(it) if failure::comes_again(it));
        if self.is_ordered
            && let Some(index) = self.stages.iter().position(comes_again)
        {
            self.cancel_from(index);
        }
        if !self.stages.iter().any(Stage::has_arrived) {
            return Step::Wait;
        }
        let is_whole = !self.stages.iter().any(|stage| matches!(stage, Stage::Coming));
        let has_part = self.stages[..self.part_end()].iter().any(Stage::has_arrived);
        // Once a batch is split, waiting again for each part would only add up.
        if has_part && (is_whole || self.has_begun) { Step::GoOn } else { Step::GoOnUnlessNews }
    }

    /// In an ordered group, nothing overtakes a message whose middleware is still at work.
    fn part_end(&self) -> usize {
        let is_at_work = |stage: &Stage| !stage.has_arrived() && !matches!(stage, Stage::Ended(_));
        let first = self.stages.iter().position(is_at_work).filter(|_| self.is_ordered);
        first.unwrap_or(self.stages.len())
    }

    fn take_part(&mut self) -> Vec<(usize, Arrival)> {
        let (end, mut part) = (self.part_end(), Vec::new());
        for (index, stage) in self.stages[..end].iter_mut().enumerate() {
            if stage.has_arrived()
                && let Stage::Arrived(arrival) = mem::replace(stage, Stage::Passed)
            {
                part.push((index, arrival));
            }
        }
        // The message that they wait behind may need what they hold.
        if part.is_empty()
            && let Some(first) = self.stages.iter().position(Stage::has_arrived)
        {
            self.cancel_from(first);
        }
        self.has_begun |= !part.is_empty();
        part
    }

    /// Those that have not gone on are delivered again, and spend no attempt.
    fn cancel_from(&mut self, first: usize) {
        for (stage, cancel) in self.stages.iter_mut().zip(&self.cancels).skip(first) {
            if stage.has_arrived() || matches!(stage, Stage::Coming) {
                cancel.abort();
                *stage = Stage::Ended(Err(Failure::interrupted()));
            }
        }
    }
}

impl Stage {
    /// Middleware that has dropped its `run` no longer waits.
    fn has_arrived(&self) -> bool {
        matches!(self, Self::Arrived(arrival) if !arrival.ending.is_canceled())
    }
}
