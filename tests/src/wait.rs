//! Waiting for events. Every wait has a deadline, and says what it saw when that passes.

use std::fmt::{Debug, Write};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, interval, timeout};

/// How long any one wait may take. Only a failing test pays it, so it suits the slowest machine.
pub const DEADLINE: Duration = Duration::from_secs(45);

/// Awaits `future`, and fails the test at the deadline.
pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(DEADLINE, future).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

/// Repeats `probe` until its answer is `wanted`, for state that announces no change.
pub async fn eventually<T: Debug>(
    what: &str,
    probe: impl AsyncFnMut() -> T,
    wanted: impl Fn(&T) -> bool,
) -> T {
    eventually_within(DEADLINE, what, probe, wanted).await
}

/// [`eventually`], for what is known to take long.
pub async fn eventually_within<T: Debug>(
    deadline: Duration,
    what: &str,
    mut probe: impl AsyncFnMut() -> T,
    wanted: impl Fn(&T) -> bool,
) -> T {
    let (began, mut ticks) = (Instant::now(), interval(Duration::from_millis(50)));
    loop {
        ticks.tick().await;
        let seen = probe().await;
        if wanted(&seen) {
            return seen;
        }
        assert!(began.elapsed() < deadline, "timed out waiting for {what}; last saw {seen:?}");
        // A slow probe would otherwise leave the test's other tasks no time.
        ticks.reset();
    }
}

/// A growing list that tests can wait on. Clones share it.
#[derive(Debug, Clone)]
pub struct Journal<T>(watch::Sender<Vec<T>>);

impl<T> Default for Journal<T> {
    fn default() -> Self {
        Self(watch::Sender::default())
    }
}

impl<T: Clone + Debug> Journal<T> {
    /// Adds an entry.
    pub fn push(&self, entry: T) {
        self.0.send_modify(|entries| entries.push(entry));
    }

    /// The entries so far.
    pub fn all(&self) -> Vec<T> {
        self.0.borrow().clone()
    }

    /// How many entries there are so far.
    pub fn size(&self) -> usize {
        self.0.borrow().len()
    }

    /// The entries so far that are `wanted`.
    pub fn matching(&self, wanted: impl Fn(&T) -> bool) -> Vec<T> {
        self.0.borrow().iter().filter(|entry| wanted(entry)).cloned().collect()
    }

    /// Waits until `condition` holds of the entries, and returns them.
    pub async fn until(&self, what: &str, condition: impl Fn(&[T]) -> bool) -> Vec<T> {
        let mut changes = self.0.subscribe();
        if let Ok(Ok(entries)) = timeout(DEADLINE, changes.wait_for(|all| condition(all))).await {
            return entries.clone();
        }
        panic!("timed out waiting for {what}; {}", self.summary());
    }

    /// Waits until there are at least `count` entries, and returns them all.
    pub async fn count(&self, count: usize) -> Vec<T> {
        self.until(&format!("{count} entries"), |all| all.len() >= count).await
    }

    /// Waits for the first entry that is `wanted`.
    pub async fn find(&self, what: &str, wanted: impl Fn(&T) -> bool) -> T {
        self.until(what, |all| all.iter().any(&wanted)).await;
        self.matching(wanted).swap_remove(0)
    }

    fn summary(&self) -> String {
        let entries = self.0.borrow();
        let mut text = format!("saw {}, ending with:", entries.len());
        for entry in &entries[entries.len().saturating_sub(30)..] {
            write!(text, "\n  {entry:?}").unwrap();
        }
        text
    }
}

/// Holds handlers or requests back until the test lets them go. Clones share it.
#[derive(Debug, Clone, Default)]
pub struct Gate(watch::Sender<bool>);

impl Gate {
    /// Lets everyone through, now and later.
    pub fn open(&self) {
        self.0.send_replace(true);
    }

    /// Whether it has been opened.
    pub fn is_open(&self) -> bool {
        *self.0.borrow()
    }

    /// Waits until it is open.
    pub async fn pass(&self) {
        self.0.subscribe().wait_for(|open| *open).await.expect("this gate is a sender");
    }
}
