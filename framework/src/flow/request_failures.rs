//! Decides when a failure is logged that many of a group's queues have at once.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use tokio::time::Instant;

use crate::MessageQueue;

const REPEAT_AFTER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct RequestFailures(Vec<Failure>);

/// One kind of request that keeps failing on one broker.
struct Failure {
    what: String,
    /// Never empty.
    failing: BTreeSet<MessageQueue>,
    since: Instant,
    logged: Instant,
    unlogged: u64,
}

impl Failure {
    fn is_of(&self, what: &str, queue: &MessageQueue) -> bool {
        self.what == what && self.failing.first().is_some_and(|it| it.broker() == queue.broker())
    }
}

impl RequestFailures {
    /// Notes a failure. If it is time to log it, this gives the number of them since the last time.
    pub fn fail(&mut self, what: &str, queue: &MessageQueue, now: Instant) -> Option<u64> {
        let Some(failure) = self.0.iter_mut().find(|failure| failure.is_of(what, queue)) else {
            let (what, failing) = (what.to_owned(), BTreeSet::from([queue.clone()]));
            self.0.push(Failure { what, failing, since: now, logged: now, unlogged: 0 });
            return Some(1);
        };
        failure.failing.insert(queue.clone());
        failure.unlogged += 1;
        (now - failure.logged >= REPEAT_AFTER).then(|| {
            failure.logged = now;
            mem::take(&mut failure.unlogged)
        })
    }

    /// Notes a success. If this was the last queue to fail, it gives how long the failures lasted.
    pub fn clear(&mut self, what: &str, queue: &MessageQueue, now: Instant) -> Option<Duration> {
        let index = self.0.iter().position(|failure| failure.is_of(what, queue))?;
        self.0[index].failing.remove(queue);
        self.0[index].failing.is_empty().then(|| now - self.0.swap_remove(index).since)
    }

    /// The queue no longer runs here.
    pub fn forget(&mut self, queue: &MessageQueue) {
        self.0.retain_mut(|failure| {
            failure.failing.remove(queue);
            !failure.failing.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_that_fail_together_share_their_lines() {
        let (mut log, start) = (RequestFailures::default(), Instant::now());
        let [first, second, elsewhere] =
            [("a", 0), ("a", 1), ("b", 0)].map(|(broker, id)| MessageQueue::new("t", broker, id));
        let lines = [&first, &second, &elsewhere].map(|queue| log.fail("pull", queue, start));
        assert_eq!(lines, [Some(1), None, Some(1)]);
        assert_eq!(log.fail("commit", &first, start), Some(1));

        let later = start + REPEAT_AFTER;
        assert_eq!([&first, &second].map(|queue| log.fail("pull", queue, later)), [Some(2), None]);
        let ends = [&first, &second].map(|queue| log.clear("pull", queue, later));
        assert_eq!(ends, [None, Some(REPEAT_AFTER)]);
        log.forget(&elsewhere);
        assert_eq!(log.clear("pull", &elsewhere, later), None);
    }
}
