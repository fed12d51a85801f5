//! Where a queue stands, and what may be committed for it.
//!
//! An offset means something only in the log that it was read from. A broker can lose its log's
//! tail, and an operator can make a topic anew, and then other messages take the same offsets.
//! So a [`Check`] of the log comes before every commit. After a take-over, a reset, a new
//! connection or a reply that does not fit, one also comes before the next pull. When a check
//! finds another log, the position goes back. It never goes forward on its own.

mod commits;
mod copies;
mod fingerprint;
mod records;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use self::commits::{Commits, Progress};
pub use self::commits::{Held, StoreRequest};
use self::copies::RecentCopies;
pub use self::fingerprint::Fingerprint;
use self::records::Stamp;
use super::gaps::{Binding, Gaps};
use super::grid::Grid;
use crate::backoff::Backoff;

const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(3));
/// For this long after a check, an ordered queue handles what it receives without another one.
const FRESH: Duration = Duration::from_millis(500);
/// The least time between two commits that each need a record. A large one doubles it.
const RECORD_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub commit_interval: Duration,
    pub grid: Grid,
    /// How often a queue that does not move looks for a reset or another log.
    pub idle_interval: Duration,
    /// Operators reset offsets on the broker, so only there is another's write taken as a reset.
    pub is_on_broker: bool,
}

/// Asks whether the broker still has the log that the offsets below `until` were read from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Check {
    pub until: u64,
    /// The messages that must be in their places, the older one first.
    pub expected: Vec<Fingerprint>,
    /// If one is not, the queue goes back at least to this message, whose copy may be lost.
    pub copied: Option<Fingerprint>,
    /// If the queue's earliest store time is still this, the messages need not be read.
    pub earliest: Option<i64>,
    /// Also make sure that the subscription of every member of the group is known.
    pub asks_members: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    /// `newest` is the message before `until`, if the check had to read it.
    SameLog { newest: Option<Fingerprint>, earliest: Option<i64> },
    /// From `offset` on, the log may hold messages that were never received. `before` was.
    OtherLog { offset: u64, before: Option<Fingerprint> },
}

/// What a reply must wait for before its messages are handled.
#[derive(Debug, Clone, Copy)]
pub struct Caution {
    /// The number of checks that had begun when the reply arrived.
    pub arrived: u64,
    pub log: bool,
    pub members: bool,
}

/// The checks by their numbers, which count from 1.
#[derive(Default)]
struct Demand {
    wanted: u64,
    passed: u64,
}

impl Demand {
    fn is_open(&self) -> bool {
        self.passed < self.wanted
    }

    /// Whether a check later than number `after` has passed. If not, one is wanted.
    fn is_met_after(&mut self, after: u64) -> bool {
        self.wanted = self.wanted.max(after + 1);
        self.passed > after
    }
}

pub struct QueuePosition {
    settings: Settings,
    /// Everything below has been received, or left out by a filter.
    received: u64,
    /// Everything below is finished.
    finished: u64,
    /// The last check vouched for everything below.
    verified: u64,
    /// What a filter has thinned, while a member that is not known yet may want it.
    thinned: Option<Range<u64>>,
    /// The lowest offset that is being read again for a new member.
    unread: Option<u64>,
    /// The message by which the next check recognises the log.
    anchor: Option<Fingerprint>,
    /// The last message received since then. Only it can show that the tail is lost.
    latest: Option<Fingerprint>,
    copies: RecentCopies,
    earliest: Option<i64>,
    connection: u64,
    /// The last connection on which the store was found to have gone back.
    crash_seen_on: Option<u64>,
    is_doubted: bool,
    /// Messages of a lost log are still being finished.
    is_rewinding: bool,

    checks_begun: u64,
    checking: Option<(Check, Instant)>,
    log: Demand,
    members: Demand,
    fresh_until: Instant,
    check_at: Instant,
    check_backoff: Backoff,

    commits: Commits,
    /// A commit waits for a check later than this number.
    commit_after: Option<u64>,
    commit_at: Instant,
    /// The next commit does not wait for the grid.
    is_hurried: bool,
    idle_at: Instant,
    commit_backoff: Backoff,
    is_closing: bool,
    /// The stored offset is now someone else's.
    has_stood_down: bool,
}

impl QueuePosition {
    /// Takes over a queue at what the store holds.
    pub fn new(
        stored: Option<u64>,
        fingerprint: Option<Fingerprint>,
        connection: u64,
        settings: Settings,
        now: Instant,
    ) -> Self {
        let mut position = Self {
            settings,
            received: 0,
            finished: 0,
            verified: 0,
            thinned: None,
            unread: None,
            anchor: fingerprint,
            latest: None,
            copies: RecentCopies::new(now),
            earliest: None,
            connection,
            crash_seen_on: None,
            is_doubted: true,
            is_rewinding: false,
            checks_begun: 0,
            checking: None,
            log: Demand::default(),
            members: Demand::default(),
            fresh_until: now,
            check_at: now,
            check_backoff: RETRY,
            commits: Commits::new(stored, fingerprint, connection),
            commit_after: None,
            commit_at: now,
            is_hurried: false,
            idle_at: now + settings.idle_interval,
            commit_backoff: RETRY,
            is_closing: false,
            has_stood_down: false,
        };
        position.finished = stored.unwrap_or_default();
        position.move_to(position.finished);
        position
    }

    /// Takes the records of a store that keeps them, or `None` if they cannot be read.
    ///
    /// One counts only under the same `settings`.
    pub fn inherit(&mut self, slots: Option<[Vec<u8>; 2]>, settings: u32) {
        let binding = Binding { settings, offset: self.stored().unwrap_or(u64::MAX) };
        let found = self.commits.records.inherit(slots, binding);
        if let Some((found, top)) = found.zip(self.gaps().map(Gaps::top)) {
            let mut both = [self.anchor.unwrap_or(found), found];
            both.sort_by_key(|fingerprint| fingerprint.offset);
            [self.anchor, self.latest] = both.map(Some);
            (self.received, self.verified) = (top, top);
        }
    }

    /// What is finished above the offset, as it was inherited or last set.
    pub fn gaps(&self) -> Option<&Gaps> {
        self.commits.records.gaps()
    }

    /// Has the next commits store what is finished above the offset.
    pub fn set_gaps(&mut self, gaps: Gaps) {
        self.commits.records.set_gaps((!self.is_rewinding).then_some(gaps));
    }

    /// Whether a commit needs a record too.
    pub fn has_record(&self) -> bool {
        self.goal().gaps.is_some()
    }

    /// Whether the next owner would find all of the gaps in a record.
    pub fn can_record(&self, gaps: &Gaps) -> bool {
        self.commits.records.are_kept() && gaps.fits_until() == gaps.top()
    }

    /// How many offsets above the stored one may be finished without a record saying so.
    pub fn unrecorded(&self) -> u64 {
        let stamp = self.goal().gaps.filter(|_| self.commits.records.are_kept());
        let recorded = stamp.map_or(self.offset(), |stamp| stamp.until);
        self.gaps().map_or(0, Gaps::top).saturating_sub(recorded)
    }

    /// The bytes that a [`StoreRequest::SaveGaps`] is to store.
    pub fn record(&self, stamp: Option<Stamp>) -> Vec<u8> {
        let both = stamp.zip(self.progress().fingerprint);
        both.and_then(|(stamp, it)| self.commits.records.encode(stamp, it)).unwrap_or_default()
    }

    pub fn tune(&mut self, settings: Settings) {
        self.settings = settings;
    }

    /// The lowest unfinished offset.
    pub fn offset(&self) -> u64 {
        self.finished().min(self.unread.unwrap_or(u64::MAX))
    }

    /// The same, apart from what is to be read again for a new member.
    pub fn finished(&self) -> u64 {
        self.finished.min(self.received)
    }

    /// The offset of the next pull.
    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn may_pull(&self) -> bool {
        !self.is_doubted && !self.is_rewinding
    }

    pub fn is_doubted(&self) -> bool {
        self.is_doubted
    }

    pub fn is_rewinding(&self) -> bool {
        self.is_rewinding
    }

    /// The offset that the store was last seen to hold.
    pub fn stored(&self) -> Option<u64> {
        self.commits.stored()
    }

    /// The same, unless a reset or a failure has put that in doubt.
    pub fn surely_stored(&self) -> Option<u64> {
        self.commits.surely_stored()
    }

    /// A reset that would be lost if this member forgot it.
    pub fn unstored_reset(&self) -> Option<u64> {
        self.commits.unstored_reset().filter(|_| !self.has_stood_down)
    }

    pub fn is_committing(&self) -> bool {
        self.commits.is_busy()
    }

    /// Whether there is nothing left to commit.
    pub fn is_stored(&self) -> bool {
        let is_there = self.offset() == self.finished()
            && self.surely_stored() == Some(self.offset())
            && !self.commits.records.are_behind(self.goal().gaps);
        !self.commits.is_busy() && (self.has_stood_down || is_there)
    }

    /// Takes a reply that accounts for `offsets`, and whose last message is `last`.
    pub fn receive(&mut self, offsets: Range<u64>, last: Option<Fingerprint>, is_thinned: bool) {
        (self.finished, self.received) = (self.finished.min(offsets.start), offsets.end);
        self.latest = last.or(self.latest);
        self.anchor = self.anchor.or(last);
        if is_thinned {
            self.thinned =
                Some(self.thinned.take().map_or(offsets.start, |it| it.start)..offsets.end);
        }
    }

    /// Everything below `offset` is finished.
    pub fn set_finished(&mut self, offset: u64) {
        self.finished = offset;
    }

    /// A message is finished because a broker has taken a copy of it.
    pub fn note_copy(&mut self, original: Fingerprint) {
        self.copies.note(original);
    }

    /// Gives up what was thinned without regard to a new member. It has to be read again.
    pub fn take_thinned(&mut self) -> Option<Range<u64>> {
        let thinned = self.thinned.take()?;
        self.unread.get_or_insert(thinned.start);
        Some(thinned)
    }

    /// Takes the lowest offset of those that has not been read again yet.
    pub fn set_unread(&mut self, lowest: Option<u64>) {
        self.unread = lowest;
    }

    /// Takes the count of changes to the broker's connection.
    pub fn observe_connection(&mut self, connection: u64, now: Instant) {
        if std::mem::replace(&mut self.connection, connection) != connection {
            self.doubt();
            self.hurry(now);
        }
    }

    /// Another server answers for the queue, so the failures so far are no reason to wait.
    pub fn forget_failures(&mut self, now: Instant) {
        (self.check_backoff, self.commit_backoff) = (RETRY, RETRY);
        self.check_at = now;
        self.hurry(now);
    }

    /// Stops pulls and commits until a check has read the messages that identify the log.
    pub fn doubt(&mut self) {
        // No message vouches for what was passed after the last one, so that is pulled again.
        let after_latest = self.latest.map_or(0, |latest| latest.offset.saturating_add(1));
        self.received = self.received.min(self.verified.max(after_latest));
        self.keep_thinned(0..self.received);
        if self.received == 0 {
            (self.anchor, self.latest) = (None, None);
            self.commits.void_fingerprint();
        }
        (self.is_doubted, self.earliest, self.checking) = (true, None, None);
        self.commits.cancel();
    }

    /// An operator has moved the queue to `offset`.
    pub fn reset(&mut self, offset: u64, now: Instant) {
        (self.finished, self.thinned, self.unread) = (offset, None, None);
        (self.is_rewinding, self.has_stood_down) = (false, false);
        self.move_to(offset);
        self.commits.note_reset(offset);
        self.hurry(now);
    }

    /// The buffer is gone, and the queue goes on at its lowest unfinished offset.
    pub fn end_rewind(&mut self) {
        if std::mem::take(&mut self.is_rewinding) && self.finished < self.received {
            self.move_to(self.finished);
        }
    }

    fn move_to(&mut self, offset: u64) {
        (self.received, self.verified) = (offset, offset);
        self.commits.records.set_gaps(None);
        self.doubt();
    }

    fn keep_thinned(&mut self, kept: Range<u64>) {
        let cut = |it: Range<u64>| it.start.max(kept.start)..it.end.min(kept.end);
        self.thinned = self.thinned.take().map(cut).filter(|rest| !rest.is_empty());
    }

    pub fn checks_begun(&self) -> u64 {
        self.checks_begun
    }

    /// Whether a reply may be handled now. If not, the check that it waits for is wanted.
    pub fn admits(&mut self, Caution { arrived, log, members }: Caution, now: Instant) -> bool {
        let is_fresh = self.received == 0 || now < self.fresh_until;
        (!log || is_fresh || self.log.is_met_after(arrived))
            & (!members || self.members.is_met_after(arrived))
    }

    fn wants_check(&self) -> bool {
        self.checking.is_none() && (self.is_doubted || self.log.is_open() || self.members.is_open())
    }

    /// The check to make now, in place of any other. Answer with [`Self::checked`].
    pub fn next_check(&mut self, now: Instant) -> Option<Check> {
        if !self.wants_check() || now < self.check_at {
            return None;
        }
        let mut expected = Vec::from_iter(self.anchor.into_iter().chain(self.latest));
        expected.dedup();
        let asks_members = self.members.is_open() || (self.thinned.is_some() && !self.is_doubted);
        let check = Check {
            until: self.received,
            expected,
            copied: self.copies.lowest(),
            earliest: self.earliest,
            asks_members,
        };
        self.checks_begun += 1;
        self.checking = Some((check.clone(), now));
        Some(check)
    }

    /// Takes what the last check found, or `None` if it failed. Gives how far the queue goes back.
    pub fn checked(
        &mut self,
        finding: Option<Finding>,
        knows_members: bool,
        now: Instant,
    ) -> Option<u64> {
        let (check, began) = self.checking.take()?;
        match finding {
            Some(Finding::SameLog { newest, earliest }) => {
                let last = check.expected.last().copied();
                self.anchor = newest.or(last).or(self.anchor);
                self.latest = self.latest.filter(|latest| Some(*latest) != last);
                (self.verified, self.earliest) = (check.until, earliest);
                (self.log.passed, self.fresh_until) = (self.checks_begun, began + FRESH);
                if !std::mem::take(&mut self.is_doubted) {
                    self.copies.age(began);
                }
                if check.asks_members && !knows_members {
                    self.check_at = now + self.check_backoff.fail();
                    return None;
                }
                if check.asks_members {
                    self.members.passed = self.checks_begun;
                    self.keep_thinned(check.until..u64::MAX);
                }
                self.check_backoff.reset();
                None
            }
            Some(Finding::OtherLog { offset, before }) => {
                let (from, offset) = (self.received, offset.min(self.received));
                (self.anchor, self.latest, self.is_rewinding) = (before, None, true);
                self.move_to(offset);
                self.commits.void_fingerprint();
                self.check_at = now + self.check_backoff.fail();
                self.hurry(now);
                Some(from - offset)
            }
            None => {
                self.doubt();
                self.check_at = now + self.check_backoff.fail();
                None
            }
        }
    }

    /// Makes the next commit without a pause.
    pub fn hurry(&mut self, now: Instant) {
        (self.commit_at, self.is_hurried) = (now, true);
    }

    /// The queue is about to stop, so commits no longer wait for their interval.
    pub fn close(&mut self, now: Instant) {
        self.is_closing = true;
        if !self.commits.records.are_kept() {
            self.commits.records.doubt();
        }
        self.hurry(now);
    }

    /// Makes no more commits.
    pub fn stand_down(&mut self) {
        self.has_stood_down = true;
    }

    /// What may be stored now.
    fn progress(&self) -> Progress {
        let unthinned = self.thinned.as_ref().map_or(u64::MAX, |thinned| thinned.start);
        self.progress_below(self.verified.min(unthinned))
    }

    /// What may be stored once a check has passed.
    fn goal(&self) -> Progress {
        self.progress_below(self.received)
    }

    fn progress_below(&self, limit: u64) -> Progress {
        let limit = limit.min(self.unread.unwrap_or(u64::MAX));
        let offset = self.offset().min(limit);
        let fingerprint = self.anchor.map(|anchor| self.copies.backdate(anchor));
        let gaps = fingerprint.and_then(|_| self.commits.records.stamp(offset, limit));
        Progress { offset, fingerprint, gaps }
    }

    fn commit_due(&self) -> Option<Instant> {
        if self.commit_after.is_some() || self.commits.is_busy() || self.has_stood_down {
            return None;
        }
        // A restarted broker is told at once, before a newcomer reads its older offset.
        let has_reconnected =
            self.settings.is_on_broker && self.commits.has_reconnected(self.connection);
        let is_behind = self.commits.is_behind(self.goal());
        Some(if is_behind || has_reconnected { self.commit_at } else { self.idle_at })
    }

    /// The request to make of the store now, for a member that holds the queue's lock.
    ///
    /// Answer with [`Self::loaded`], [`Self::saved`] or [`Self::store_failed`].
    pub fn next_store_request(&mut self, now: Instant) -> Option<StoreRequest> {
        let Settings { commit_interval, idle_interval, grid, .. } = self.settings;
        match self.commit_due() {
            Some(due) if due <= now => {
                (self.commit_after, self.is_hurried) = (Some(self.checks_begun), self.is_closing);
                self.commit_at = match self.goal().gaps {
                    _ if self.is_closing => now + RETRY.after(0),
                    Some(_) => {
                        let count = self.gaps().map_or(0, |gaps| gaps.offsets.len().min(2000));
                        let interval = RECORD_INTERVAL + Duration::from_millis(count as u64);
                        now + commit_interval.max(interval)
                    }
                    None => grid.next(commit_interval, now),
                };
                self.idle_at = now + idle_interval;
            }
            // The moment has passed with nothing to commit, and a busy queue waits for the next.
            Some(_)
                if self.commit_at <= now && self.finished < self.received && !self.is_hurried =>
            {
                self.commit_at = grid.next(commit_interval, now);
            }
            _ => {}
        }
        if let Some(after) = self.commit_after
            && self.log.is_met_after(after)
            && !self.is_doubted
        {
            self.commit_after = None;
            if self.settings.is_on_broker {
                self.commits.begin_with_load();
            } else {
                self.commits.begin_saving(self.stored(), self.progress());
            }
        }
        self.commits.next_request(self.connection)
    }

    /// Gives the stored offset if it is another's: an operator's, or the next owner's.
    pub fn loaded(&mut self, held: Held, is_masters: bool) -> Option<u64> {
        let has_crashed = is_masters && self.commits.has_gone_back(held, self.connection);
        let is_news =
            has_crashed && self.crash_seen_on.replace(self.connection) != Some(self.connection);
        let copied = self.copies.lowest().filter(|_| is_news);
        let back_to = copied.map(|copied| copied.offset.max(held.offset.unwrap_or_default()));
        if let Some(offset) = back_to.filter(|offset| *offset < self.received) {
            // The offset that the broker has kept may be all that is left of a retry.
            self.is_rewinding = true;
            self.move_to(offset);
        }
        let foreign = self.commits.loaded(held, is_masters, self.progress())?;
        // A broker may bring back an offset of a lost log, and only its own fingerprint shows that.
        if held.fingerprint.is_some() {
            (self.anchor, self.latest) = (held.fingerprint, None);
        }
        Some(foreign)
    }

    pub fn saved(&mut self) {
        self.commits.saved();
        if !self.commits.is_busy() {
            self.commit_backoff.reset();
        }
    }

    pub fn store_failed(&mut self, now: Instant) {
        self.commits.failed();
        if self.commit_at > now {
            self.commit_at = now + self.commit_backoff.fail();
        }
    }

    /// When time alone next gives something to do.
    pub fn next_due(&self, may_commit: bool) -> Option<Instant> {
        let commit = self.commit_due().filter(|_| may_commit);
        commit.into_iter().chain(self.wants_check().then_some(self.check_at)).min()
    }
}
