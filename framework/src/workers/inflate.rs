//! Inflates the bodies of a call, within the memory that an app sets aside for that.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;

use crate::Message;
use crate::protocol::compression::doubling;

/// However small `client.memory` is, 64 calls can have 128 KiB each.
const SMALLEST_LIMIT: usize = 8 << 20;
/// A call that could fit waits this long for room, since smaller ones may keep taking it.
const PATIENCE: Duration = Duration::from_secs(5);

/// The memory for the inflated bodies of all the running calls of an app, as one group sees it.
///
/// Beside other groups, a group takes at most half of what they leave, so its hung calls stop no
/// other. One call at a time may go past the limit, so a body of any size gets its turn.
#[derive(Clone)]
pub(crate) struct BodyMemory {
    shared: Arc<Shared>,
    group: usize,
}

struct Shared {
    usage: Mutex<Usage>,
    past_the_limit: Arc<Semaphore>,
    freed: Notify,
}

struct Usage {
    limit: usize,
    used: usize,
    by_group: Vec<usize>,
}

impl Usage {
    fn room_for(&self, group: usize) -> usize {
        let others = self.used - self.by_group[group];
        self.limit.saturating_sub(others) / self.by_group.len().min(2)
    }
}

/// Bytes that count against a [`BodyMemory`] until this is dropped.
pub(super) struct Reservation {
    memory: BodyMemory,
    bytes: usize,
    past_the_limit: Option<OwnedSemaphorePermit>,
}

impl Default for BodyMemory {
    fn default() -> Self {
        Self::for_groups(1)
    }
}

impl BodyMemory {
    pub fn for_groups(groups: usize) -> Self {
        let usage = Mutex::new(Usage { limit: SMALLEST_LIMIT, used: 0, by_group: vec![0; groups] });
        let shared =
            Shared { usage, past_the_limit: Arc::new(Semaphore::new(1)), freed: Notify::new() };
        Self { shared: Arc::new(shared), group: 0 }
    }

    pub fn of_group(&self, group: usize) -> Self {
        Self { shared: self.shared.clone(), group }
    }

    /// Takes a quarter of `client.memory`, and gives what is left for the queues' buffers.
    pub fn take_share_of(&self, client_memory: usize) -> usize {
        let share = client_memory / 4;
        self.shared.usage.lock().limit = share.max(SMALLEST_LIMIT);
        self.shared.freed.notify_waiters();
        client_memory - share
    }

    fn nothing(&self) -> Reservation {
        Reservation { memory: self.clone(), bytes: 0, past_the_limit: None }
    }

    async fn reserve(&self, bytes: usize) -> Reservation {
        let mut reservation = self.nothing();
        let fits = async {
            loop {
                let freed = pin!(self.shared.freed.notified());
                if reservation.resize(bytes) {
                    return None;
                }
                freed.await;
            }
        };
        let turn = async {
            if bytes <= self.shared.usage.lock().room_for(self.group) {
                sleep(PATIENCE).await;
            }
            self.shared.past_the_limit.clone().acquire_owned().await.ok()
        };
        let turn = tokio::select! {
            biased;
            turn = fits => turn,
            turn = turn => turn,
        };
        reservation.past_the_limit = turn;
        reservation
    }
}

impl Reservation {
    /// It may always shrink, and may grow within its group's part.
    fn resize(&mut self, bytes: usize) -> bool {
        let BodyMemory { shared, group } = &self.memory;
        let mut usage = shared.usage.lock();
        let own = (usage.by_group[*group] - self.bytes).saturating_add(bytes);
        if bytes < self.bytes {
            shared.freed.notify_waiters();
        } else if bytes > self.bytes && own > usage.room_for(*group) {
            return false;
        }
        (usage.used, usage.by_group[*group]) = (usage.used - self.bytes + bytes, own);
        self.bytes = bytes;
        true
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// The first messages of a batch, which can go into one call.
pub(super) struct Fitting {
    /// The length of each body once it is inflated, or 0 if it is not compressed.
    lengths: Vec<usize>,
    /// `None` if there was no memory for the bodies, so that they were only measured.
    pub reservation: Option<Reservation>,
}

impl Fitting {
    /// Inflates the messages up to the first that is defective or would pass `batch_bytes`. The
    /// very first may be of any size, and its defect is the error.
    ///
    /// Nothing tells a body's length in advance, so memory is reserved while the body grows.
    pub fn inflate(
        messages: &mut [Message],
        batch_bytes: usize,
        memory: &BodyMemory,
    ) -> Result<Self, String> {
        let mut reservation = memory.nothing();
        let (mut lengths, mut total, mut inflated, mut all_fit) = (Vec::new(), 0_usize, 0, true);
        for message in messages.iter_mut() {
            let mut fits = all_fit;
            let length = message.inflate_within(|needed| {
                let capacity = doubling(needed)?;
                fits = fits && reservation.resize(inflated + capacity);
                fits.then_some(capacity)
            });
            match length {
                Err(defect) if lengths.is_empty() => return Err(defect.to_owned()),
                Ok(length) if lengths.is_empty() || total.saturating_add(length) <= batch_bytes => {
                    let own = if message.is_compressed() { length } else { 0 };
                    (total, inflated, all_fit) = (total + length, inflated + own, fits);
                    lengths.push(own);
                }
                _ => {
                    message.deflate();
                    break;
                }
            }
        }
        // Calls that held some memory while they waited for more could wait for each other.
        if !(all_fit && reservation.resize(inflated)) {
            messages.iter_mut().for_each(Message::deflate);
            return Ok(Self { lengths, reservation: None });
        }
        Ok(Self { lengths, reservation: Some(reservation) })
    }

    pub fn count(&self) -> usize {
        self.lengths.len()
    }

    /// Waits until there is memory for the bodies that were only measured.
    pub async fn reserve(&self, memory: &BodyMemory) -> Reservation {
        memory.reserve(self.lengths.iter().sum()).await
    }

    /// Inflates the bodies that were only measured, now that there is memory for them.
    pub fn inflate_reserved(&self, messages: &[Message]) {
        for (message, length) in messages.iter().zip(&self.lengths) {
            // These bytes have inflated once, so they will again.
            let _ = message.inflate_within(|_| Some(*length));
        }
    }
}
