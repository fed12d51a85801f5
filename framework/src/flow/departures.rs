//! Who has left a broker's list of members for good.
//!
//! A member that leaves in good order unlocks first, so one that has vanished from the list holds
//! locks only after a fault. Its absence counts when seen twice, so that a reconnect is no death.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

pub const CONFIRM_AFTER: Duration = Duration::from_millis(500);

/// What one broker's lists have shown.
#[derive(Default)]
pub struct Departures {
    /// Each id that the broker has listed, and since when it no longer does.
    seen: BTreeMap<String, Option<Instant>>,
    alone_since: Option<Instant>,
}

impl Departures {
    /// Takes a list that includes `me`, and gives the ids whose absence it confirms.
    pub fn observe(&mut self, me: &str, members: &[String], now: Instant) -> Vec<String> {
        let alone = members.iter().all(|member| member == me);
        self.alone_since = alone.then(|| self.alone_since.unwrap_or(now));
        for missing_since in self.seen.values_mut() {
            missing_since.get_or_insert(now);
        }
        self.seen.extend(members.iter().map(|member| (member.clone(), None)));
        let gone =
            self.seen.extract_if(.., |_, since| since.is_some_and(|at| now - at >= CONFIRM_AFTER));
        gone.map(|(id, _)| id).collect()
    }

    /// Whether an absence waits to be confirmed by another list.
    pub fn has_suspects(&self) -> bool {
        self.seen.values().any(Option::is_some)
    }

    /// Whether the lists up to the one observed at `now` confirm that there is no other member.
    pub fn is_alone(&self, now: Instant) -> bool {
        self.alone_since.is_some_and(|since| now - since >= CONFIRM_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_is_gone_only_when_two_lists_half_a_second_apart_omit_it() {
        let (both, me) = (["me".to_owned(), "you".to_owned()], ["me".to_owned()]);
        let start = Instant::now();
        let mut departures = Departures::default();
        let mut observe = |members: &[String], millis| {
            departures.observe("me", members, start + Duration::from_millis(millis))
        };
        for (members, millis) in [(&both[..], 0), (&me, 10), (&both, 400), (&me, 600), (&me, 900)] {
            assert!(observe(members, millis).is_empty(), "at {millis} ms");
        }
        assert_eq!(observe(&me, 1100), ["you"]);
        assert!(observe(&me, 5000).is_empty());
    }
}
