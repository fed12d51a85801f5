//! What a pool shares with its workers, or with the stream that stands in for them.

use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::inflate::BodyMemory;
use super::meters::HandlerMeters;
use super::replies::Replies;
use super::time_slice::Overruns;
use crate::Message;
use crate::flow::scheduler::{Call, Scheduler};
use crate::middleware::Chain;
use crate::outcome::{Verdict, Verdicts};
use crate::telemetry::ByTopic;

/// Is shown each delivery that has ended: its handler's place, message, verdict and duration.
pub(crate) type Observer = Box<dyn Fn(usize, &Message, &Verdict, Duration) + Send + Sync>;

pub(super) struct Shared {
    pub group: String,
    /// Empty for a stream.
    pub handlers: Vec<Arc<Chain>>,
    pub meters: Vec<ByTopic<HandlerMeters>>,
    pub observers: OnceLock<Vec<Observer>>,
    pub body_memory: OnceLock<BodyMemory>,
    pub replies: OnceLock<Replies>,
    pub state: Mutex<PoolState>,
    /// The last call of an ended epoch is over.
    pub quieted: Notify,
    pub has_replays: Notify,
    /// The runtime has shut down.
    pub closed: CancellationToken,
    /// Wakes the pool's `keep_time`.
    pub look_again: Notify,
    pub runtime: Handle,
}

impl Shared {
    pub fn body_memory(&self) -> &BodyMemory {
        self.body_memory.get_or_init(BodyMemory::default)
    }

    /// Counts and traces a call that has ended.
    #[inline]
    pub fn record(&self, call: &Call, verdicts: &Verdicts, took: Duration) {
        HandlerMeters::record_call(&self.meters[call.handler], &call.messages, verdicts, took);
        for observe in self.observers.get().into_iter().flatten() {
            for (message, verdict) in call.messages.iter().zip(verdicts.as_slice().iter().cycle()) {
                observe(call.handler, message, verdict, took);
            }
        }
    }

    /// A call waits where the last ones did not, so those in line need workers of their own.
    pub fn wake_more_workers(&self) {
        self.state.lock().scheduler.wakeups.call_waits();
        self.look_again.notify_one();
    }
}

pub(super) struct PoolState {
    pub scheduler: Scheduler,
    pub workers: Vec<Arc<Signals>>,
    /// The last to fall idle is the first to be woken: its memory is still in the cache.
    pub idle: Vec<Arc<Signals>>,
    /// Workers that were woken or spawned, or have yielded, and have not looked for a call yet.
    pub waking: usize,
    /// When the first of those was woken, or one last looked.
    pub waking_since: Instant,
    /// For each worker, the handler that it runs, since when, and that call's timeout.
    pub calls: Vec<Option<(usize, Instant, Duration)>>,
    /// Wakes the stream that stands in for the workers, if there is one.
    pub reader: Option<Waker>,
    pub overruns: Overruns,
    pub alarm: Option<Instant>,
    /// The pool was dropped, or the runtime has shut down.
    pub closed: bool,
}

/// How the pool reaches one worker.
#[derive(Default)]
pub(super) struct Signals {
    pub wake: Notify,
    /// Some epoch has ended, which may be that of the running call.
    pub cancel: Notify,
}
