//! From a backlog to its [`Gaps`], and back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::{Backlog, Cursor, Owed};
use crate::config::Order;
use crate::flow::gaps::Gaps;

/// A gap that lasts this long is worth a record.
const LASTING: Duration = Duration::from_secs(1);

impl Backlog {
    /// Goes on where the last owner has stopped, unless the gaps do not fit this queue.
    pub fn inherit(&mut self, gaps @ Gaps { marks, offsets, lanes }: &Gaps) {
        let names_lanes = self.order != Order::None && self.owed.is_none();
        let gaps_with_lanes = if names_lanes { offsets.len() } else { 0 };
        if (marks.len(), lanes.len()) != (self.classes.len(), gaps_with_lanes) {
            return;
        }
        for (class, mark) in self.classes.iter().zip(marks) {
            self.dispatch.classes[*class].finished_until = *mark;
        }
        let cursor = |from, class| Cursor { offsets: from..gaps.top(), class, size: 0 };
        if let Some(owed) = &mut self.owed {
            // The first read passes over all the gaps, since only it can tell their lanes.
            owed.inherit(offsets);
        } else if self.order == Order::None {
            let behind = self.classes.iter().zip(marks).filter(|(_, mark)| **mark < gaps.top());
            self.cursors =
                behind.map(|(class, it)| (*class as u64, cursor(*it, Some(*class)))).collect();
            (self.frontier, self.singles) = (gaps.top(), offsets.iter().copied().collect());
        } else {
            // Only the messages beyond a low mark can show which lanes wait for that handler.
            self.frontier = marks.iter().copied().fold(gaps.top(), u64::min);
            self.cursors =
                lanes.iter().zip(offsets).map(|(id, it)| (*id, cursor(*it, None))).collect();
        }
        self.note_cursors();
    }

    /// The gaps, now and then, while one has lasted since the last time.
    pub fn lasting_gaps(&mut self, now: Instant) -> Option<Gaps> {
        if now < self.reviewed.1 + LASTING {
            return None;
        }
        let new = (self.top(), now);
        let (earlier_top, _) = std::mem::replace(&mut self.reviewed, new);
        (self.lowest() < earlier_top).then(|| self.gaps())
    }

    /// What is finished above the lowest unfinished offset.
    pub fn gaps(&self) -> Gaps {
        let (window, classes) = (self.dispatch.window(), &self.dispatch.classes);
        let unreadable = window.iter().find(|(_, entry)| !entry.message.is_readable());
        let top = unreadable.map_or(self.top(), |(offset, _)| offset.min(self.top()));
        if let Some(owed) = &self.owed {
            return self.gaps_by_offset(owed, top.min(owed.known_until()));
        }
        // Each is an offset with its lane and its class. Without order, a message is its own lane.
        let loaded =
            window.iter().take_while(|(offset, _)| *offset < top).map(|(offset, entry)| {
                let lane = if self.order == Order::None { offset } else { entry.destination.lane };
                (offset, lane, Some(self.dispatch.class_of(&entry.destination)))
            });
        let mut unfinished = Vec::from_iter(loaded);
        // A mark rises to its handler's next message, so that the next owner reads less.
        let mut marks =
            Vec::from_iter(classes.iter().map(|it| it.finished_until.max(self.frontier)));
        if self.order == Order::None {
            unfinished.extend(self.singles.iter().map(|offset| (*offset, *offset, None)));
            self.cursors.iter().for_each(|(class, it)| marks[*class as usize] = it.offsets.start);
        } else {
            unfinished
                .extend(self.cursors.iter().map(|(id, it)| (it.offsets.start, *id, it.class)));
        }
        unfinished.retain(|(offset, ..)| *offset < top);
        unfinished.sort_unstable();

        let is_passed = |offset, class: Option<usize>| {
            // No mark may lie below a single message, or the next owner would read that twice.
            (self.order == Order::None && Some(&offset) < self.singles.last())
                || class.is_none_or(|class| offset < classes[class].finished_until)
        };
        let passed = unfinished.iter().filter(|(offset, _, class)| is_passed(*offset, *class));
        let mut lagging = BTreeMap::from_iter(passed.map(|(_, lane, _)| (*lane, false)));
        let mut gaps = Gaps { marks: Vec::new(), offsets: Vec::new(), lanes: Vec::new() };
        for (offset, lane, class) in unfinished {
            match (lagging.get_mut(&lane), class) {
                (Some(is_listed @ false), _) => {
                    *is_listed = true;
                    gaps.offsets.push(offset);
                    gaps.lanes.extend((self.order != Order::None).then_some(lane));
                }
                (None, Some(class)) => marks[class] = marks[class].min(offset),
                _ => {}
            }
        }
        gaps.marks = self.classes.iter().map(|class| marks[*class].min(top)).collect();
        gaps
    }

    /// False if more was dropped below the top than [`gaps`](Self::gaps) can name.
    pub fn knows_its_gaps(&self) -> bool {
        self.owed.as_ref().is_none_or(|owed| owed.known_until() >= self.top())
    }

    fn gaps_by_offset(&self, owed: &Owed, top: u64) -> Gaps {
        let mark = |class: usize| self.dispatch.classes[class].finished_until.min(top);
        let loaded = (self.dispatch.window().iter())
            .filter(|(offset, entry)| *offset < mark(self.dispatch.class_of(&entry.destination)));
        let marks = Vec::from_iter(self.classes.iter().map(|class| mark(*class)));
        let top = marks.iter().copied().max().unwrap_or_default();
        let all = loaded.map(|(offset, _)| offset).chain(owed.offsets().filter(|it| *it < top));
        Gaps { marks, offsets: BTreeSet::from_iter(all).into_iter().collect(), lanes: Vec::new() }
    }
}
