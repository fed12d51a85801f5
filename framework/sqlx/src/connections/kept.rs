//! Empty transactions that wait a moment for a handler's next call.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Transaction;
use crate::backend::Backend;

/// It is short, because `now()` in SQL gives the time at which the transaction began.
const LONGEST_WAIT: Duration = Duration::from_millis(5);

/// With the time at which each was kept, the oldest first.
type Waiting<DB> = Mutex<Vec<(Instant, Transaction<DB>)>>;

/// The task that ends them owns them, so none outlives its runtime.
pub struct Kept<DB: Backend>(Mutex<Weak<Waiting<DB>>>);

impl<DB: Backend> Default for Kept<DB> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<DB: Backend> Kept<DB> {
    pub fn take(&self) -> Option<Transaction<DB>> {
        let waiting = self.0.lock().upgrade()?;
        let fresh = waiting.lock().pop_if(|(since, _)| since.elapsed() < LONGEST_WAIT);
        fresh.map(|(_, transaction)| transaction)
    }

    pub fn keep(&self, transaction: Transaction<DB>) {
        let mut own = self.0.lock();
        if let Some(waiting) = own.upgrade() {
            return waiting.lock().push((Instant::now(), transaction));
        }
        let waiting = Arc::new(Mutex::new(vec![(Instant::now(), transaction)]));
        *own = Arc::downgrade(&waiting);
        tokio::spawn(end_unused(waiting));
    }
}

/// One that is kept just as this returns is dropped, which ends it too.
async fn end_unused<DB: Backend>(waiting: Arc<Waiting<DB>>) {
    while !waiting.lock().is_empty() {
        sleep(LONGEST_WAIT).await;
        let mut waiting = waiting.lock();
        for (_, unused) in waiting.extract_if(.., |(since, _)| since.elapsed() >= LONGEST_WAIT) {
            // A rollback would count as a failure in the server's statistics.
            tokio::spawn(unused.commit_unchecked());
        }
    }
}
