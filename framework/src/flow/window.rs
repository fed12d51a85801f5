//! The unfinished offsets of one queue, and from them the offset that is safe to commit.

use std::collections::BTreeMap;

pub struct Window<T> {
    /// Each with its place among all entries so far: filters leave gaps between offsets.
    unfinished: BTreeMap<u64, (u64, T)>,
    inserted: u64,
    /// Everything below has been inserted or filtered out.
    next: u64,
}

impl<T> Window<T> {
    pub fn new(start: u64) -> Self {
        Self { unfinished: BTreeMap::new(), inserted: 0, next: start }
    }

    /// Adds an entry. False, and nothing added, if the window has already passed `offset`.
    pub fn insert(&mut self, offset: u64, entry: T) -> bool {
        let fresh = offset >= self.next;
        if fresh {
            self.unfinished.insert(offset, (self.inserted, entry));
            self.inserted += 1;
            self.next = offset.saturating_add(1);
        }
        fresh
    }

    /// Notes that nothing more will come below `next`.
    pub fn pass(&mut self, next: u64) {
        self.next = self.next.max(next);
    }

    pub fn finish(&mut self, offset: u64) -> Option<T> {
        self.unfinished.remove(&offset).map(|(_, entry)| entry)
    }

    /// Forgets the entries from `offset` on, as if never received. None of them may be finished.
    pub fn truncate(&mut self, offset: u64) {
        if let Some((first, (place, _))) = self.unfinished.split_off(&offset).pop_first() {
            (self.next, self.inserted) = (first, place);
        }
    }

    /// The lowest unfinished offset, or the next to be received.
    pub fn committable(&self) -> u64 {
        self.unfinished.keys().next().copied().unwrap_or(self.next)
    }

    /// How many finished messages lie above the committable offset, and so would come again.
    pub fn repeats(&self) -> u64 {
        let first = self.unfinished.values().next();
        first.map_or(0, |(place, _)| self.inserted - place - self.unfinished.len() as u64)
    }

    pub fn first(&self) -> Option<&T> {
        self.unfinished.values().next().map(|(_, entry)| entry)
    }

    /// The next offset to be received.
    pub fn next(&self) -> u64 {
        self.next
    }

    pub fn len(&self) -> usize {
        self.unfinished.len()
    }

    pub fn get_mut(&mut self, offset: u64) -> Option<&mut T> {
        self.unfinished.get_mut(&offset).map(|(_, entry)| entry)
    }

    /// The entries from `offset` on, in order.
    pub fn iter_from(&mut self, offset: u64) -> impl Iterator<Item = (u64, &mut T)> {
        self.unfinished.range_mut(offset..).map(|(offset, (_, entry))| (*offset, entry))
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
        window.pass(32);
        window.truncate(2);
        window.finish(1);
        assert_eq!((window.committable(), window.repeats()), (4, 0));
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
            window.pass(500);
            for done in 1..=order.len() {
                window.finish(order[done - 1]);
                let lowest = order[done..].iter().copied().min().unwrap_or(500);
                let above = order[..done].iter().filter(|offset| **offset > lowest).count();
                prop_assert_eq!((window.committable(), window.repeats()), (lowest, above as u64));
            }
        }
    }
}
