//! Which of a queue's messages give their memory back, and when.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::{Backlog, Cursor};
use crate::config::Order;
use crate::flow::dispatch::Class;

/// More would make each step slow. The messages of further lanes keep their bodies.
const MOST_CURSORS: usize = 4096;
/// Each may come to lag, and a record has to hold them all.
const MOST_SLOW_LANES: usize = 1024;
/// A message that has waited this long in a lane that moves is not about to run.
const LONG_WAIT: Duration = Duration::from_secs(1);
/// Freeing memory looks at every message, so it is done this seldom, with and without pressure.
const FREEING_INTERVALS: (Duration, Duration) =
    (Duration::from_millis(100), Duration::from_secs(2));
/// While slots stand idle, the interval is this for each message, since a short buffer soon fills.
const FREEING_PAUSE_EACH: Duration = Duration::from_micros(100);

/// The reasons to give memory back.
#[derive(Debug, Clone, Copy, Default)]
pub struct Pressure {
    /// Another queue waits for memory. Lanes that are held give theirs up.
    pub others_wait: bool,
    /// The queue is full while a handler has nothing of it to do. Slow lanes give theirs up too.
    pub lacks_work: bool,
    /// It holds more than its share while others wait and slots stand idle. The same lanes do.
    pub keeps_slots_idle: bool,
    /// All lanes do.
    pub paused: bool,
    /// Its calls are not known to be quick, and each would keep a reply meanwhile.
    pub calls_may_last: bool,
}

impl Backlog {
    /// Gives back what memory it should. True if it was under pressure, and has done all it can.
    ///
    /// `limit` gives what the queue may hold apart from the budget.
    pub fn free_memory(
        &mut self,
        mut pressure: Pressure,
        limit: impl FnOnce() -> usize,
        now: Instant,
    ) -> bool {
        // In one lane, nothing further on could run.
        pressure.lacks_work &= self.order != Order::Queue;
        pressure.lacks_work |= pressure.keeps_slots_idle;
        let is_held_up = pressure.lacks_work || pressure.paused || self.holds_too_much_for_probes();
        let is_pressed = is_held_up || pressure.others_wait;
        let (pressed, relaxed) = FREEING_INTERVALS;
        let held = self.dispatch.window().len();
        let hurried = FREEING_PAUSE_EACH * held.max(10) as u32;
        let pressed = if pressure.lacks_work && held > 0 { pressed.min(hurried) } else { pressed };
        if now < self.freed_at + if is_pressed { pressed } else { relaxed } {
            return false;
        }
        (self.freed_at, self.limit, self.oldest) = (now, limit(), self.oldest());
        self.unreadable = self.unreadable.split_off(&self.lowest());
        self.pinned = match pressure.lacks_work {
            true => self.dispatch.pinned_bytes(|entry| entry.age(now) >= LONG_WAIT),
            false => 0,
        };
        self.dispatch.copies_for_calls = pressure.lacks_work && pressure.calls_may_last;
        if !is_pressed {
            self.dispatch.compact(0.5, relaxed, now);
            return false;
        }
        // Where there is no order, only a queue that is held up has messages that cannot run soon.
        if is_held_up || self.order != Order::None {
            self.drop_waiting(pressure, now);
        }
        self.dispatch.compact(0.1, Duration::ZERO, now);
        if self.account.used() > self.half_share() {
            self.dispatch.unload_delayed();
        }
        true
    }

    fn holds_too_much_for_probes(&self) -> bool {
        self.dispatch.classes.iter().any(Class::is_open) && self.account.used() >= self.half_share()
    }

    /// Whether the queue fills its share only because long calls keep their whole replies.
    pub fn is_pinned(&self) -> bool {
        self.pinned > 0 && {
            let share = self.account.share();
            (share..share + self.pinned).contains(&self.account.used())
        }
    }

    /// Drops the messages that cannot run soon, each with all that follows it in its lane.
    fn drop_waiting(&mut self, Pressure { lacks_work, paused, .. }: Pressure, now: Instant) {
        let (mut dropped, mut ids) = (Vec::new(), BTreeSet::new());
        let (mut kept, allowance) = (vec![0; self.dispatch.classes.len()], self.allowance());
        let frontier = if paused { self.go_back_over_untouched() } else { u64::MAX };
        let (window, begun_until) = (self.dispatch.window(), self.begun_until());
        let for_probes =
            self.holds_too_much_for_probes().then(|| self.half_share() / self.handlers().len());
        for (offset, entry) in window.iter().filter(|(_, entry)| entry.is_untouched()) {
            let (id, size) = (self.cursor_id(&entry.destination), entry.size());
            let class = self.dispatch.class_of(&entry.destination);
            let of = &self.dispatch.classes[class];
            let is_slow = kept[class] > allowance && entry.age(now) >= LONG_WAIT;
            // A probe can take only the first message of a lane.
            let is_unprobed = of.is_open()
                && for_probes.is_some_and(|most| {
                    kept[class] > most
                        || self.dispatch.lanes().is_some_and(|it| it.first_of(id) != Some(offset))
                });
            if offset >= frontier {
                // The first read brings it again.
            } else if self.order == Order::None && offset < begun_until[class] {
                // Later messages of its handler may be finished, so no cursor can stand for it.
                if !paused {
                    continue;
                }
                self.singles.insert(offset);
            } else if ids.contains(&id)
                || ((self.cursors.len() < MOST_CURSORS || self.cursors.contains_key(&id))
                    && (paused
                        || is_unprobed
                        || (lacks_work
                            && is_slow
                            && (self.cursors.len() < MOST_SLOW_LANES
                                || self.cursors.contains_key(&id)))
                        || self.dispatch.lanes().is_some_and(|lanes| lanes.is_held(id))))
            {
                let new = || Cursor { offsets: offset..offset, class: Some(class), size };
                let cursor = self.cursors.entry(id).or_insert_with(new);
                cursor.offsets.start = cursor.offsets.start.min(offset);
                cursor.extend(offset, class, size);
                ids.insert(id);
                self.owed.iter_mut().for_each(|owed| owed.note_dropped(offset, id));
            } else {
                kept[class] += size;
                continue;
            }
            dropped.push(offset);
        }
        self.dispatch.take_back(&dropped);
        self.note_cursors();
    }

    /// For each class, one past the highest offset that a cursor could not stand for.
    fn begun_until(&self) -> Vec<u64> {
        let single = self.singles.last().map_or(0, |offset| offset + 1);
        let classes = self.dispatch.classes.iter();
        let mut until = Vec::from_iter(classes.map(|class| class.finished_until.max(single)));
        for (offset, entry) in self.dispatch.window().iter().filter(|(_, it)| !it.is_untouched()) {
            let until = &mut until[self.dispatch.class_of(&entry.destination)];
            *until = (offset + 1).max(*until);
        }
        until
    }

    /// Takes the frontier back to where nothing beyond it has begun, and gives it.
    fn go_back_over_untouched(&mut self) -> u64 {
        let touched = self.dispatch.window().iter().rev().find(|(_, entry)| !entry.is_untouched());
        let kept =
            touched.map(|(offset, _)| offset).into_iter().chain(self.singles.last().copied());
        let frontier = kept.map(|offset| offset + 1).fold(self.top().max(self.lowest()), u64::max);
        if frontier < self.frontier {
            self.frontier = frontier;
            self.cursors.retain(|_, Cursor { offsets, .. }| {
                offsets.end = offsets.end.min(frontier);
                !Range::is_empty(offsets)
            });
        }
        frontier
    }
}
