//! The unfinished offsets of one queue, each with its entry.

use std::collections::VecDeque;

/// This many finished slots are not worth a sweep, which makes the others slower to find.
const SPARE: usize = 1024;

pub struct Window<T> {
    /// In offset order, and the first is unfinished. A tree would allocate as messages pass.
    slots: VecDeque<Slot<T>>,
    unfinished: usize,
    inserted: u64,
    /// Everything below has been inserted, or never will be.
    next: u64,
}

struct Slot<T> {
    offset: u64,
    /// Among all entries so far: filters leave gaps between offsets.
    place: u64,
    /// `None` once it is finished.
    entry: Option<T>,
}

impl<T> Window<T> {
    pub fn new(start: u64) -> Self {
        Self { slots: VecDeque::new(), unfinished: 0, inserted: 0, next: start }
    }

    /// Adds an entry. False, and nothing added, if the window has already passed `offset`.
    pub fn insert(&mut self, offset: u64, entry: T) -> bool {
        let fresh = offset >= self.next;
        if fresh {
            self.slots.push_back(Slot { offset, place: self.inserted, entry: Some(entry) });
            self.unfinished += 1;
            self.inserted += 1;
            self.next = offset.saturating_add(1);
        }
        fresh
    }

    /// The index of the first slot from `offset` on.
    fn index(&self, offset: u64) -> usize {
        let first = self.slots.front().map_or(offset, |slot| slot.offset);
        let without_gaps = offset.saturating_sub(first) as usize;
        match self.slots.get(without_gaps) {
            Some(slot) if slot.offset == offset => without_gaps,
            _ => self.slots.partition_point(|slot| slot.offset < offset),
        }
    }

    fn slot(&mut self, offset: u64) -> Option<&mut Slot<T>> {
        let index = self.index(offset);
        self.slots.get_mut(index).filter(|slot| slot.offset == offset)
    }

    pub fn finish(&mut self, offset: u64) -> Option<T> {
        let entry = self.slot(offset)?.entry.take()?;
        self.unfinished -= 1;
        while self.slots.pop_front_if(|slot| slot.entry.is_none()).is_some() {}
        // One stuck message must not keep a slot for each that has passed it.
        if self.slots.len() > 2 * self.unfinished + SPARE {
            self.slots.retain(|slot| slot.entry.is_some());
        }
        Some(entry)
    }

    /// Gives back the memory that a backlog took.
    pub fn shrink(&mut self) {
        self.slots.shrink_to(2 * self.slots.len());
    }

    /// Forgets the entries from `offset` on, as if never received. None of them may be finished.
    pub fn truncate(&mut self, offset: u64) {
        let index = self.index(offset);
        for slot in self.slots.drain(index..).rev().filter(|slot| slot.entry.is_some()) {
            (self.next, self.inserted) = (slot.offset, slot.place);
            self.unfinished -= 1;
        }
    }

    /// The lowest unfinished offset, or the next to be received.
    #[cfg(any(test, feature = "micro-benchmarks"))]
    pub fn committable(&self) -> u64 {
        self.lowest().unwrap_or(self.next)
    }

    /// The lowest unfinished offset.
    pub fn lowest(&self) -> Option<u64> {
        self.slots.front().map(|slot| slot.offset)
    }

    /// How many finished messages lie above the committable offset, and so would come again.
    pub fn repeats(&self) -> u64 {
        self.slots.front().map_or(0, |first| self.inserted - first.place - self.unfinished as u64)
    }

    pub fn first(&self) -> Option<&T> {
        self.slots.front()?.entry.as_ref()
    }

    /// The next offset to be received.
    pub fn next(&self) -> u64 {
        self.next
    }

    pub fn len(&self) -> usize {
        self.unfinished
    }

    pub fn get_mut(&mut self, offset: u64) -> Option<&mut T> {
        self.slot(offset)?.entry.as_mut()
    }

    pub fn entries(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().filter_map(|slot| slot.entry.as_ref())
    }

    /// The entries from `offset` on, in order.
    pub fn iter_from(&mut self, offset: u64) -> impl Iterator<Item = (u64, &mut T)> {
        let index = self.index(offset);
        self.slots.range_mut(index..).filter_map(|slot| Some((slot.offset, slot.entry.as_mut()?)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn truncating_takes_the_offset_back_to_the_first_forgotten_message() {
        let mut window = Window::new(0);
        assert!([1, 4, 6].map(|offset| window.insert(offset, ())) == [true; 3]);
        window.truncate(2);
        window.finish(1);
        assert_eq!((window.committable(), window.repeats()), (4, 0));
    }

    #[test]
    fn a_stuck_message_keeps_no_slot_for_those_that_pass_it() {
        let mut window = Window::new(0);
        window.insert(0, ());
        for offset in 1..=10_000 {
            window.insert(offset, ());
            window.finish(offset);
        }
        assert!(window.slots.capacity() <= 2 * SPARE);
        assert_eq!((window.committable(), window.len(), window.repeats()), (0, 1, 10_000));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_committable_offset_never_passes_an_unfinished_message(
            order in prop::collection::btree_set(0..500_u64, 1..100)
                .prop_flat_map(|offsets| Just(Vec::from_iter(offsets)).prop_shuffle()),
        ) {
            let mut window = Window::new(0);
            for offset in std::collections::BTreeSet::from_iter(&order) {
                window.insert(*offset, ());
            }
            let end = window.next();
            for done in 1..=order.len() {
                window.finish(order[done - 1]);
                let lowest = order[done..].iter().copied().min().unwrap_or(end);
                let above = order[..done].iter().filter(|offset| **offset > lowest).count();
                prop_assert_eq!((window.committable(), window.repeats()), (lowest, above as u64));
            }
        }
    }
}
