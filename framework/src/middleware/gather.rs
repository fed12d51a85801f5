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
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout_at};

use super::chain::{Chain, Delivery, Layer, catch_panic};
use super::failure::{self, Ending, Failure};
use super::single::{AnyMiddleware, Next};
use crate::States;
use crate::outcome::Verdict;

/// For this long after the last news, those that have arrived wait for the others.
const PATIENCE: Duration = Duration::from_millis(20);
/// For this long they wait behind an earlier message, before they are sent back.
const PATIENCE_IN_ORDER: Duration = Duration::from_millis(100);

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
        // The sender is dropped if the message is sent back, or the call is given up.
        let _ = self.arrivals.unbounded_send((self.index, Arrival { states, ending: sender }));
        ending.await.unwrap_or_else(|_| Err(Failure::interrupted()))
    }
}

enum Stage {
    /// Its middleware has not called `run` yet.
    Coming,
    Arrived(Arrival),
    /// It has gone on or been sent back, and its middleware has not returned yet.
    Passed,
    Ended(Ending),
}

struct Gathering {
    stages: Vec<Stage>,
    /// From here on, a message that arrives is sent back. It comes again, and spends no attempt.
    cut: usize,
    is_ordered: bool,
    /// Some have gone on, or been sent back, without the others.
    is_split: bool,
    /// Some have gone on. Every call lets one part go, so that a batch always makes progress.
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
    let mut middleware = FuturesUnordered::new();
    for (index, message) in delivery.messages.iter().enumerate() {
        let states = delivery.own_states.get(index).cloned().flatten().or(delivery.states.clone());
        let entrance = Some(Entrance { index, arrivals: arrivals.clone() });
        let layers = catch_panic(Next::enter(chain, depth, first, message, states, entrance));
        middleware.push(layers.map(move |ending| (index, ending.flatten())));
    }
    let stages = Vec::from_iter(delivery.messages.iter().map(|_| Stage::Coming));
    let mut gathering = Gathering {
        cut: stages.len(),
        stages,
        is_ordered: chain.is_ordered,
        is_split: false,
        has_begun: false,
    };

    let mut part: Option<BoxFuture<'_, ()>> = None;
    while !middleware.is_empty() {
        // The call's own timeout would fail the finished parts too, so a split batch ends earlier.
        let mut end = None;
        if let Some((began, deadline)) = delivery.time.filter(|_| gathering.is_split) {
            let (timeout, now) = (deadline.saturating_duration_since(began), Instant::now());
            if now >= *end.insert(deadline - timeout / 10) {
                return gathering.endings(Failure::new(Verdict::TimedOut(timeout), None));
            }
            // A layer around the batch can fail it as a whole, so that gets only one part.
            if gathering.has_begun && (depth > 0 || now >= began + timeout / 2) {
                gathering.cut = 0;
            }
        }
        gathering.send_back();
        let wait = gathering.wait().filter(|_| part.is_none());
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
        let goes_on_at = wait.map(|wait| Instant::now() + wait);
        let has_news = match goes_on_at.or(end) {
            _ if wait == Some(Duration::ZERO) => false,
            Some(time) => timeout_at(time, news).await.is_ok(),
            None => news.map(|()| true).await,
        };
        if wait.is_some() && !has_news {
            part = Some(call_part(chain, inner_depth, delivery, gathering.take_part()).boxed());
        }
    }
    gathering.endings(Failure::interrupted())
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

impl Gathering {
    /// Their middleware is answered rather than dropped, so that it can undo what it has done.
    fn send_back(&mut self) {
        let comes_again = |it: &Stage| matches!(it, Stage::Ended(it) if failure::comes_again(it));
        if self.is_ordered
            && let Some(index) = self.stages.iter().position(comes_again)
        {
            self.cut = self.cut.min(index);
        }
        for stage in self.stages[self.cut..].iter_mut().filter(|it| it.has_arrived()) {
            *stage = Stage::Passed;
        }
    }

    /// How long those that have arrived wait for news before they go on. `None` if there are none.
    fn wait(&self) -> Option<Duration> {
        self.stages.iter().any(Stage::has_arrived).then(|| {
            let is_whole = !self.stages[..self.cut].iter().any(|it| matches!(it, Stage::Coming));
            match self.stages[..self.part_end()].iter().any(Stage::has_arrived) {
                // Once a batch is split, waiting again for each part would only add up.
                true if is_whole || self.is_split => Duration::ZERO,
                true => PATIENCE,
                false => PATIENCE_IN_ORDER,
            }
        })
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
        if part.is_empty() {
            // The message that they wait behind may need what they hold.
            self.cut = self.cut.min(end + 1);
        }
        let waits = |stage: &Stage| matches!(stage, Stage::Coming | Stage::Arrived(_));
        self.has_begun |= !part.is_empty();
        self.is_split |= self.stages.iter().any(waits);
        part
    }

    fn endings(self, unfinished: Failure) -> Vec<Ending> {
        let ending = |stage| match stage {
            Stage::Ended(ending) => ending,
            _ => Err(unfinished.clone()),
        };
        self.stages.into_iter().map(ending).collect()
    }
}

impl Stage {
    /// Middleware that has dropped its `run` no longer waits.
    fn has_arrived(&self) -> bool {
        matches!(self, Self::Arrived(arrival) if !arrival.ending.is_canceled())
    }
}
