//! The unfinished tickets in order, each with its entry.
//!
//! One entry can stand for a [run](crate::flow::run). Readers see each ticket by itself, and a run
//! is split up before one of its tickets is changed, so only code that asks for runs meets them.

use std::borrow::Cow;
use std::collections::VecDeque;

use super::Ticket;
use crate::flow::run::FirstOfRun;

/// This many finished slots are not worth a sweep, which makes the others slower to find.
const SPARE: usize = 256;

pub struct Window<T> {
    /// The first is unfinished. A tree would allocate as messages pass.
    slots: VecDeque<Slot<T>>,
    unfinished: usize,
}

struct Slot<T> {
    first: Ticket,
    /// How many tickets it stands for. It is 1 once they are finished.
    count: u32,
    entry: Option<T>,
}

impl<T> Slot<T> {
    fn single(ticket: Ticket, entry: T) -> Self {
        Self { first: ticket, count: 1, entry: Some(entry) }
    }

    #[inline(always)]
    fn has(&self, ticket: Ticket) -> bool {
        ticket.wrapping_sub(self.first) < self.count.into()
    }
}

impl<T: FirstOfRun + Clone> Window<T> {
    pub fn new() -> Self {
        Self { slots: VecDeque::new(), unfinished: 0 }
    }

    /// The ticket must not be unfinished already.
    #[inline(always)]
    pub fn insert(&mut self, ticket: Ticket, entry: T) {
        self.unfinished += 1;
        if self.is_past_the_last(ticket) {
            return self.slots.push_back(Slot::single(ticket, entry));
        }
        match self.index(ticket) {
            Ok(index) => self.slots[index].entry = Some(entry),
            Err(index) => self.slots.insert(index, Slot::single(ticket, entry)),
        }
    }

    /// Adds the ticket to the last run, if it is the next one and `fits` a run of that first entry
    /// and length.
    #[inline(always)]
    pub fn extend_run(&mut self, ticket: Ticket, fits: impl FnOnce(&T, u32) -> bool) -> bool {
        let Some(Slot { first, count, entry: Some(entry) }) = self.slots.back_mut() else {
            return false;
        };
        let is_added = ticket.checked_sub(*first) == Some((*count).into()) && fits(entry, *count);
        *count += u32::from(is_added);
        self.unfinished += usize::from(is_added);
        is_added
    }

    #[inline(always)]
    fn is_past_the_last(&self, ticket: Ticket) -> bool {
        self.slots.back().is_none_or(|last| last.first < ticket && !last.has(ticket))
    }

    /// The slot that has the ticket, or else the place for one.
    #[inline(always)]
    fn index(&self, ticket: Ticket) -> Result<usize, usize> {
        let among_singles = ticket.saturating_sub(self.lowest().unwrap_or(ticket)) as usize;
        match self.slots.get(among_singles) {
            Some(slot) if slot.first == ticket => Ok(among_singles),
            _ if self.is_past_the_last(ticket) => Err(self.slots.len()),
            _ => self.search(ticket),
        }
    }

    #[inline(never)]
    fn search(&self, ticket: Ticket) -> Result<usize, usize> {
        let after = self.slots.partition_point(|slot| slot.first <= ticket);
        after.checked_sub(1).filter(|index| self.slots[*index].has(ticket)).ok_or(after)
    }

    /// The ticket's own slot, for which its run is split up.
    #[inline(always)]
    fn single(&mut self, ticket: Ticket) -> Option<usize> {
        let index = self.index(ticket).ok()?;
        let Slot { first, count, .. } = self.slots[index];
        if count > 1 {
            self.split_up(index);
        }
        Some(index + (ticket - first) as usize)
    }

    /// A run is split up whole, since each cut moves the slots on its shorter side.
    #[inline(never)]
    fn split_up(&mut self, index: usize) {
        let behind = self.slots.len() - index - 1;
        self.slots.rotate_right(behind);
        let last = self.slots.len() - 1;
        let count = std::mem::replace(&mut self.slots[last].count, 1);
        for distance in 1..count {
            let Slot { first, entry, .. } = &self.slots[last];
            let entry = entry.as_ref().map(|entry| entry.after(distance));
            self.slots.push_back(Slot { first: first + u64::from(distance), count: 1, entry });
        }
        self.slots.rotate_left(behind);
    }

    /// Splits up the runs whose first entries are `chosen`, in one pass however many they are.
    pub fn split_up_all(&mut self, chosen: impl Fn(&T) -> bool) {
        let is_split = |slot: &Slot<T>| slot.count > 1 && slot.entry.as_ref().is_some_and(&chosen);
        if self.slots.iter().any(is_split) {
            for slot in std::mem::take(&mut self.slots) {
                let is_split = is_split(&slot);
                self.slots.push_back(slot);
                if is_split {
                    self.split_up(self.slots.len() - 1);
                }
            }
        }
    }

    pub fn get(&self, ticket: Ticket) -> Option<Cow<'_, T>> {
        let Slot { first, entry, .. } = &self.slots[self.index(ticket).ok()?];
        Some(member(entry.as_ref()?, (ticket - first) as u32))
    }

    #[inline(always)]
    pub fn get_mut(&mut self, ticket: Ticket) -> Option<&mut T> {
        let index = self.single(ticket)?;
        self.slots[index].entry.as_mut()
    }

    /// The entry and the length of the run of several tickets that begins with this one.
    #[inline(always)]
    pub fn run_mut(&mut self, ticket: Ticket) -> Option<(&mut T, u32)> {
        let index = self.index(ticket).ok()?;
        let Slot { first, count, entry } = &mut self.slots[index];
        entry.as_mut().zip((*first == ticket && *count > 1).then_some(*count))
    }

    /// Removes so many tickets from the beginning of a run that [`Self::run_mut`] has given.
    pub fn shorten_run(&mut self, ticket: Ticket, removed: u32) {
        let Ok(index) = self.index(ticket) else { return };
        let Slot { first, count, entry } = &mut self.slots[index];
        self.unfinished -= removed as usize;
        if removed < *count {
            (*first, *count) = (*first + u64::from(removed), *count - removed);
            entry.iter_mut().for_each(|entry| entry.advance(removed));
        } else {
            (*count, *entry) = (1, None);
            self.sweep();
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, ticket: Ticket) -> Option<T> {
        let index = self.single(ticket)?;
        let entry = self.slots[index].entry.take()?;
        self.unfinished -= 1;
        self.sweep();
        Some(entry)
    }

    #[inline(always)]
    fn sweep(&mut self) {
        while let Some(Slot { entry: None, .. }) = self.slots.front() {
            // The slot owns nothing, and dropping it would copy it first.
            std::mem::forget(self.slots.pop_front());
        }
        // One stuck message must not keep a slot for each that has passed it.
        if self.slots.len() > 2 * self.unfinished + SPARE {
            self.slots.retain(|slot| slot.entry.is_some());
        }
    }

    /// Gives back the memory that a backlog took.
    pub fn shrink(&mut self) {
        self.slots.shrink_to(2 * self.slots.len());
    }

    pub fn lowest(&self) -> Option<Ticket> {
        self.slots.front().map(|slot| slot.first)
    }

    pub fn first(&self) -> Option<&T> {
        self.slots.front()?.entry.as_ref()
    }

    pub fn len(&self) -> usize {
        self.unfinished
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Ticket, Cow<'_, T>)> {
        self.runs().flat_map(|(first, entry, count)| {
            (0..count).map(move |place| (first + u64::from(place), member(entry, place)))
        })
    }

    /// The first ticket, its entry and the length of each run. A single ticket is a run of 1.
    pub fn runs(&self) -> impl DoubleEndedIterator<Item = (Ticket, &T, u32)> {
        self.slots.iter().filter_map(|slot| Some((slot.first, slot.entry.as_ref()?, slot.count)))
    }

    /// Splits up the runs whose first entries are `chosen`, and gives every entry that is.
    pub fn chosen_mut(&mut self, chosen: impl Fn(&T) -> bool) -> impl Iterator<Item = &mut T> {
        self.split_up_all(&chosen);
        let singles = self.slots.iter_mut().filter(|slot| slot.count == 1);
        singles.filter_map(|slot| slot.entry.as_mut()).filter(move |entry| chosen(entry))
    }
}

fn member<T: FirstOfRun + Clone>(first: &T, distance: u32) -> Cow<'_, T> {
    if distance == 0 { Cow::Borrowed(first) } else { Cow::Owned(first.after(distance)) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_stuck_message_keeps_no_slot_for_those_that_pass_it() {
        let mut window = Window::new();
        window.insert(0, 0);
        for ticket in 1..=10_000 {
            window.insert(ticket, ticket);
            window.remove(ticket);
        }
        assert!(window.slots.capacity() <= 2 * SPARE);
        assert_eq!((window.lowest(), window.len()), (Some(0), 1));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_holds_what_a_set_would(
            steps in prop::collection::vec((0..6_u8, any::<u16>(), 1..12_u32), 0..200),
        ) {
            let (mut window, mut set) = (Window::new(), BTreeSet::new());
            for (action, pick, count) in steps {
                let end = set.last().map_or(0, |last| last + 1);
                let ticket = u64::from(pick) % (end + 1);
                match action {
                    0 | 1 => (end..end + u64::from(count)).for_each(|ticket| {
                        set.insert(ticket);
                        if !window.extend_run(ticket, |_, length| length < 8) {
                            window.insert(ticket, ticket);
                        }
                    }),
                    2 if set.insert(ticket) => window.insert(ticket, ticket),
                    2 => prop_assert_eq!(window.remove(ticket), set.take(&ticket)),
                    3 => prop_assert_eq!(window.get_mut(ticket).copied(), set.get(&ticket).copied()),
                    4 => {
                        let mut chosen = window.chosen_mut(|entry| *entry <= ticket).map(|it| *it);
                        prop_assert!(chosen.by_ref().eq(set.range(..=ticket).copied()));
                    }
                    _ => {
                        let Some(first) = set.range(ticket..).copied().find(|it| window.run_mut(*it).is_some()) else { continue };
                        let removed = window.run_mut(first).unwrap().1.min(count);
                        window.shorten_run(first, removed);
                        set.retain(|it| !(first..first + u64::from(removed)).contains(it));
                    }
                }
                prop_assert!(window.iter().map(|(it, entry)| (it, *entry)).eq(set.iter().map(|it| (*it, *it))));
                prop_assert_eq!(window.get(ticket).map(Cow::into_owned), set.get(&ticket).copied());
                prop_assert_eq!((window.lowest(), window.len()), (set.first().copied(), set.len()));
                prop_assert_eq!(window.first(), set.first());
            }
        }
    }
}
