//! Which pulls a queue should have in flight, and the order of their replies.
//!
//! A broker answers a pull with a few dozen messages at most, so behind a backlog several pulls
//! run at predicted offsets. A reply may be shorter or longer than predicted: gaps are pulled
//! again, and replies are released in offset order.

use std::collections::BTreeMap;
use std::ops::Range;

/// The most pulls in flight for one queue.
pub const MAX_DEPTH: usize = 32;
/// Each reply allows so many more.
const GROWTH: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pull {
    pub offset: u64,
    pub count: u32,
    /// The queue is caught up, so the broker should hold the pull until a message comes.
    pub long_poll: bool,
    /// Where the reply is expected to end.
    until: u64,
}

/// `T` is the payload of a reply.
pub struct Planner<T> {
    /// Everything below has been released.
    next: u64,
    /// One past the queue's last message, as last heard.
    end: u64,
    batch_size: u32,
    /// How far the last full reply advanced.
    stride: u64,
    depth: usize,
    /// In the order of their offsets.
    in_flight: Vec<Pull>,
    /// Replies that came ahead of their turn, by first offset, each with the offset after it.
    early: BTreeMap<u64, (u64, T)>,
}

impl<T> Planner<T> {
    /// The queue is known to reach to `end`.
    pub fn new(Range { start: next, end }: Range<u64>, batch_size: u32) -> Self {
        let (stride, in_flight) = (batch_size.into(), Vec::new());
        Self { next, end, batch_size, stride, depth: 1, in_flight, early: BTreeMap::new() }
    }

    pub fn set_batch_size(&mut self, batch_size: u32) {
        // A stride that a filter or the broker's own limits have set does not follow the count.
        if self.stride == u64::from(std::mem::replace(&mut self.batch_size, batch_size)) {
            self.stride = batch_size.into();
        }
    }

    pub fn next(&self) -> u64 {
        self.next
    }

    /// The first offsets that no pull in flight and no early reply should cover.
    fn first_unclaimed(&self) -> Range<u64> {
        let mut flying = self.in_flight.iter().map(|pull| (pull.offset, pull.until)).peekable();
        let mut early = self.early.iter().map(|(from, (until, _))| (*from, *until)).peekable();
        let mut start = self.next;
        while let Some((_, until)) = (flying.next_if(|(from, _)| *from <= start))
            .or_else(|| early.next_if(|(from, _)| *from <= start))
        {
            start = start.max(until);
        }
        let next_claims = [flying.next(), early.next()].into_iter().flatten();
        start..next_claims.map(|(from, _)| from).fold(u64::MAX, u64::min)
    }

    /// The pull to send next, if any. Confirm it with [`Self::sent`].
    pub fn propose(&self) -> Option<Pull> {
        let Range { start: offset, end: gap_end } = self.first_unclaimed();
        let foremost = offset == self.next && self.in_flight.iter().all(|p| p.offset != offset);
        let long_poll = offset >= self.end;
        if !foremost && (long_poll || self.in_flight.len() >= self.depth) {
            return None;
        }
        let count = u32::try_from(gap_end - offset).unwrap_or(u32::MAX).min(self.batch_size);
        let until = if long_poll { u64::MAX } else { offset.saturating_add(self.stride) };
        Some(Pull { offset, count, long_poll, until: until.min(gap_end) })
    }

    pub fn sent(&mut self, pull: Pull) {
        self.in_flight.insert(self.in_flight.partition_point(|it| it.offset < pull.offset), pull);
    }

    /// Records that `pull` is over, however it ended, and the queue's end if the reply named it.
    pub fn landed(&mut self, pull: Pull, end: Option<u64>) {
        self.in_flight.retain(|flying| flying.offset != pull.offset);
        self.end = end.unwrap_or(self.end);
    }

    /// Takes the reply to `pull`, which covers the offsets below `until`.
    pub fn store(&mut self, pull: Pull, until: u64, payload: T) {
        if until <= pull.offset {
            return;
        }
        // The client may have made a long poll ask for fewer.
        if pull.count == self.batch_size && !pull.long_poll && until < self.end {
            self.stride = until - pull.offset;
        }
        self.depth = (self.depth + GROWTH).min(MAX_DEPTH);
        self.early.insert(pull.offset, (until, payload));
    }

    /// The next reply in order, with the offsets of it that are new, if that `may_go`.
    pub fn release_if(
        &mut self,
        may_go: impl FnOnce(Range<u64>, &T) -> bool,
    ) -> Option<(Range<u64>, T)> {
        loop {
            let first = self.early.first_entry().filter(|first| *first.key() <= self.next)?;
            let (until, payload) = first.get();
            let fresh = self.next..*until;
            if !fresh.is_empty() {
                self.next = may_go(fresh.clone(), payload).then_some(fresh.end)?;
                return Some((fresh, first.remove().1));
            }
            first.remove();
        }
    }

    /// Drops the furthest early reply beyond `offset`, to make room. False if there is none.
    pub fn evict_beyond(&mut self, offset: u64) -> bool {
        self.early
            .last_entry()
            .filter(|last| *last.key() > offset)
            .map(|last| last.remove())
            .is_some()
    }

    /// Takes back the pulls that the last reply added, since more pulls would only wait.
    pub fn keep_depth(&mut self) {
        self.depth = self.depth.saturating_sub(GROWTH).max(1);
    }

    /// Goes back to one pull at a time: a broker that is busy or failing gets fewer, not more.
    pub fn slow_down(&mut self) {
        self.depth = 1;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn send_all(planner: &mut Planner<()>) -> Vec<Pull> {
        std::iter::from_fn(|| planner.propose().inspect(|pull| planner.sent(*pull))).collect()
    }

    fn answer(planner: &mut Planner<()>, pull: Pull, until: u64, end: u64) -> Vec<u64> {
        planner.landed(pull, Some(end));
        planner.store(pull, until, ());
        std::iter::from_fn(|| planner.release_if(|_, _| true))
            .flat_map(|(fresh, ())| fresh)
            .collect()
    }

    #[test]
    fn a_caught_up_queue_keeps_one_long_poll() {
        let mut planner = Planner::new(5..5, 32);
        let pulls = send_all(&mut planner);
        assert!(matches!(pulls[..], [Pull { offset: 5, long_poll: true, .. }]));
        answer(&mut planner, pulls[0], 7, 7);
        assert!(matches!(send_all(&mut planner)[..], [Pull { offset: 7, long_poll: true, .. }]));
    }

    #[test]
    fn pulls_deepen_behind_a_backlog_and_thin_out_for_a_busy_broker() {
        let mut planner = Planner::new(0..0, 32);
        let mut flying = std::collections::VecDeque::new();
        for _ in 0..2 * MAX_DEPTH {
            flying.extend(send_all(&mut planner));
            let pull = flying.pop_front().unwrap();
            answer(&mut planner, pull, pull.offset + 32, 1_000_000);
        }
        assert_eq!(flying.len(), MAX_DEPTH - 1);
        planner.slow_down();
        assert_eq!(send_all(&mut planner), []);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_offset_is_released_once_and_in_order(seed: u64, end in 1..2000_u64) {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut planner = Planner::new(0..0, 32);
            let (mut flying, mut released) = (Vec::new(), Vec::new());
            while planner.next() < end {
                flying.extend(send_all(&mut planner));
                prop_assert!(!flying.is_empty(), "stalled");
                let pull = flying.swap_remove(random.usize(..flying.len()));
                prop_assert!(pull.offset < end);
                match random.u8(..10) {
                    0 => planner.landed(pull, None),
                    evict => {
                        if evict == 1 {
                            planner.evict_beyond(pull.offset);
                        }
                        // Byte limits shorten a reply, and filters lengthen it.
                        let until = (pull.offset + random.u64(1..80)).min(end);
                        released.extend(answer(&mut planner, pull, until, end));
                    }
                }
            }
            prop_assert_eq!(released, (0..end).collect::<Vec<_>>());
        }
    }
}
