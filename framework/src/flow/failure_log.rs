//! Which failures of a group's handlers are logged: the first of a kind, and then a count.

use std::time::Duration;

use tokio::time::Instant;

pub const INTERVAL: Duration = Duration::from_secs(30);
/// A handler's further kinds are counted together, so that no error text can flood the log.
const MOST_KINDS: usize = 4;

/// The failures of one kind since it was last logged.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Summary {
    pub handler: usize,
    pub count: u64,
    /// The id of the latest message, and the text of its failure.
    pub id: String,
    pub reason: String,
}

struct Kind {
    /// `None` stands for all kinds beyond [`MOST_KINDS`].
    words: Option<String>,
    summary: Summary,
    due: Instant,
}

#[derive(Default)]
pub struct FailureLog(Vec<Kind>);

impl FailureLog {
    /// True if it is the first of its kind, which the caller logs.
    pub fn note(&mut self, handler: usize, id: &str, reason: &str, now: Instant) -> bool {
        // Numbers and ids differ from one message to the next.
        let words = reason.split(' ').filter(|word| !word.contains(|c: char| c.is_ascii_digit()));
        let mut words = Some(String::from_iter(words));
        let kinds = || self.0.iter().filter(|kind| kind.summary.handler == handler);
        if kinds().all(|kind| kind.words != words) && kinds().count() >= MOST_KINDS {
            words = None;
        }
        let latest =
            |count| Summary { handler, count, id: id.to_owned(), reason: reason.to_owned() };
        match self.0.iter_mut().find(|it| it.summary.handler == handler && it.words == words) {
            Some(Kind { summary, .. }) => {
                *summary = latest(summary.count + 1);
                false
            }
            None => {
                self.0.push(Kind { words, summary: latest(0), due: now + INTERVAL });
                true
            }
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.iter().map(|kind| kind.due).min()
    }

    /// The counts to log now. A kind that has not come again is forgotten.
    pub fn take_due(&mut self, now: Instant) -> Vec<Summary> {
        self.0.retain(|kind| kind.due > now || kind.summary.count > 0);
        let due = self.0.iter_mut().filter(|kind| kind.due <= now).map(|kind| {
            kind.due = now + INTERVAL;
            Summary { count: std::mem::take(&mut kind.summary.count), ..kind.summary.clone() }
        });
        due.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_logged_at_first_then_counted_and_is_new_again_after_a_quiet_interval() {
        let (mut log, now) = (FailureLog::default(), Instant::now());
        let reasons = ["no account 1", "no account 22", "refused", "no account #3f"];
        assert_eq!(reasons.map(|it| log.note(0, "id", it, now)), [true, false, true, false]);
        assert!(log.note(1, "id", "refused", now) && log.take_due(now).is_empty());
        let summary = Summary { handler: 0, count: 2, id: "id".into(), reason: reasons[3].into() };
        assert_eq!(log.take_due(now + INTERVAL), [summary]);
        assert!(log.take_due(now + INTERVAL * 2).is_empty() && log.next_due().is_none());
    }

    #[test]
    fn texts_that_all_differ_take_a_few_lines() {
        let (mut log, now) = (FailureLog::default(), Instant::now());
        let logged = (1..100).filter(|length| log.note(0, "id", &"e".repeat(*length), now)).count();
        let counted: u64 = log.take_due(now + INTERVAL).iter().map(|it| it.count).sum();
        assert_eq!((logged, counted), (MOST_KINDS + 1, 94));
    }
}
