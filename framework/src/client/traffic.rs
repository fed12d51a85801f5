//! When each request of a connection is sent, and when its reply is late. It does no IO.
//!
//! All requests share one stream, so a heartbeat waits for every body that is ahead of it. Pulls
//! and sends therefore wait here until their direction's [`budget`] has room, and the rest go at
//! once. A reply that may still be behind other bytes is not late while those keep arriving.

mod budget;
mod pulls;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use self::budget::Budget;
use self::pulls::Pulls;
pub(super) use self::pulls::{Sighting, Source};
use super::wire::Progress;

/// About how long a request should wait behind bodies on a full link.
const QUEUEING: Duration = Duration::from_millis(250);
/// How often an overdue request is looked at while bytes keep arriving.
const TICK: Duration = Duration::from_millis(50);
/// Even a server that keeps sending cannot make a request overdue by more than this.
const LONGEST_OVERDUE: Duration = Duration::from_secs(600);

/// What a request puts on the link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Load {
    /// It is small, and so is its reply.
    Light,
    /// It carries this many bytes of messages.
    Send(usize),
    /// Its reply carries messages.
    Pull(Source),
    /// A pull that goes before the others, since a commit or a start waits for it.
    UrgentPull(Source),
    /// A pull that the broker is expected to hold. It takes no room, or idle queues would use it up.
    LongPoll(Source),
}

impl Load {
    fn source(self) -> Option<Source> {
        match self {
            Self::Pull(source) | Self::UrgentPull(source) | Self::LongPoll(source) => Some(source),
            Self::Light | Self::Send(_) => None,
        }
    }
}

/// Names a request. Its low 32 bits are the `opaque` on the wire.
pub(super) type Id = u64;

struct Request<T> {
    caller: T,
    load: Load,
    patience: Duration,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Waiting { round: u64 },
    Sent(Sent),
}

#[derive(Clone, Copy)]
struct Sent {
    /// Counts the requests in the order in which they were written.
    number: u64,
    at: Instant,
    /// By then the server should have it, although messages were ahead of it on the way up.
    delivered_by: Instant,
    /// The part of the budget for replies that it holds.
    charge: usize,
}

/// The requests of one connection that have not ended. `T` is whoever waits for one.
pub(super) struct Traffic<T> {
    /// A pull is sent only when every earlier one has ended.
    pub is_serial: bool,
    requests: BTreeMap<Id, Request<T>>,
    last_id: Id,
    last_number: u64,

    ready: VecDeque<Id>,
    waiting_sends: BTreeSet<Id>,
    /// By round.
    waiting_pulls: BTreeSet<(u64, Id)>,
    round: u64,
    pulls: Pulls,

    up: Budget,
    /// The number and size of each send that the server is not known to have received.
    uploads: VecDeque<(u64, usize)>,
    down: Budget,
    /// The frame that is arriving. Between frames it is empty.
    partial: Progress,

    shortest_round_trip: Option<Duration>,
    last_round_trip: Duration,
    /// When the newest of the answered requests was sent. What the server had written before that
    /// has arrived too.
    answered_until: Option<Instant>,
    /// When bytes last arrived that may have others waiting behind them.
    busy_at: Option<Instant>,
    /// After so long without a byte, the connection has stopped making progress.
    longest_silence: Duration,
    due: Option<Instant>,
}

impl<T> Traffic<T> {
    pub fn new(longest_silence: Duration) -> Self {
        Self {
            is_serial: false,
            requests: BTreeMap::new(),
            last_id: 0,
            last_number: 0,
            ready: VecDeque::new(),
            waiting_sends: BTreeSet::new(),
            waiting_pulls: BTreeSet::new(),
            round: 0,
            pulls: Pulls::default(),
            up: Budget::default(),
            uploads: VecDeque::new(),
            down: Budget::default(),
            partial: Progress::default(),
            shortest_round_trip: None,
            last_round_trip: Duration::ZERO,
            answered_until: None,
            busy_at: None,
            longest_silence,
            due: None,
        }
    }

    /// Takes a request. Its `patience` begins when [`Self::next_to_send`] gives it out.
    pub fn add(&mut self, caller: T, load: Load, patience: Duration) -> Id {
        self.last_id += 1;
        let (id, mut round) = (self.last_id, 0);
        match load {
            Load::Light if self.is_serial => _ = self.waiting_pulls.insert((round, id)),
            Load::Light | Load::LongPoll(_) => self.ready.push_back(id),
            Load::Send(_) => _ = self.waiting_sends.insert(id),
            Load::UrgentPull(_) => _ = self.waiting_pulls.insert((round, id)),
            Load::Pull(source) => {
                round = self.pulls.book_round(source, self.round);
                self.waiting_pulls.insert((round, id));
            }
        }
        let stage = Stage::Waiting { round };
        self.requests.insert(id, Request { caller, load, patience, stage });
        id
    }

    /// A request to write now. Call it after every other change, until it gives `None`.
    pub fn next_to_send(&mut self, now: Instant) -> Option<(Id, &mut T)> {
        let horizon = self.horizon();
        let up_limit = self.up.limit(horizon, now);
        let id = self.ready.pop_front().or_else(|| self.next_pull(now)).or_else(|| {
            (self.up.in_flight < up_limit).then(|| self.waiting_sends.pop_first()).flatten()
        })?;
        let request = self.requests.get_mut(&id)?;
        self.last_number += 1;
        let mut charge = 0;
        match request.load {
            Load::Light | Load::LongPoll(_) => {}
            Load::Pull(source) | Load::UrgentPull(source) => {
                // A large reply shows its size long before it can correct the guess.
                charge = self.pulls.expected_size(source).max(self.partial.length);
                self.down.in_flight += charge;
            }
            Load::Send(bytes) => {
                self.uploads.push_back((self.last_number, bytes));
                self.up.in_flight += bytes;
            }
        }
        // Nothing shows how an upload is getting on, so it is allowed a second for each budgetful.
        let delivered_by = now + Duration::from_secs((self.up.in_flight / up_limit) as u64);
        let sent = Sent { number: self.last_number, at: now, delivered_by, charge };
        request.stage = Stage::Sent(sent);
        let due = sent.first_due(request.patience, horizon);
        self.due = Some(self.due.map_or(due, |other| other.min(due)));
        Some((id, &mut request.caller))
    }

    fn next_pull(&mut self, now: Instant) -> Option<Id> {
        let to_come = self.down.in_flight.saturating_sub(self.partial.arrived);
        let is_taken = self.is_serial && self.requests.len() > self.waiting_pulls.len();
        if self.waiting_pulls.is_empty()
            || is_taken
            || to_come >= self.down.limit(self.horizon(), now)
        {
            return None;
        }
        let (round, id) = self.waiting_pulls.pop_first()?;
        self.round = self.round.max(round);
        Some(id)
    }

    /// Drops a request that has not been sent. One that has stays, since its reply will still come.
    pub fn abandon(&mut self, id: Id) {
        if let Some(Request { stage: Stage::Waiting { round }, .. }) = self.requests.get(&id) {
            self.waiting_pulls.remove(&(*round, id));
            self.waiting_sends.remove(&id);
            self.ready.retain(|other| *other != id);
            self.requests.remove(&id);
        }
    }

    /// Takes back the request that [`Self::next_to_send`] gave last, which cannot be written.
    pub fn withdraw(&mut self, id: Id, now: Instant) -> Option<T> {
        if let Some((_, bytes)) = self.uploads.pop_back_if(|last| last.0 == self.last_number) {
            self.up.in_flight -= bytes;
        }
        self.remove(id, now).map(|request| request.caller)
    }

    /// More of a frame has arrived.
    pub fn frame_progressed(&mut self, progress: Progress, now: Instant) {
        self.down.record(
            progress.arrived.saturating_sub(self.partial.arrived),
            self.horizon(),
            now,
        );
        (self.partial, self.busy_at) = (progress, Some(now));
    }

    /// A frame with a body of so many bytes is complete. Gives the caller, if it answers one.
    pub fn frame_arrived(
        &mut self,
        reply_to: Option<i32>,
        bytes: usize,
        now: Instant,
    ) -> Option<T> {
        self.frame_progressed(Progress { arrived: bytes, length: bytes }, now);
        self.partial = Progress::default();
        // It names the latest request that has these low bits.
        let age = (self.last_id as u32).wrapping_sub(reply_to?.cast_unsigned());
        let id = self.last_id.checked_sub(age.into())?;
        let Stage::Sent(sent) = self.requests.get(&id)?.stage else { return None };
        let Request { caller, load, .. } = self.remove(id, now)?;

        self.answered_until = self.answered_until.max(Some(sent.at));
        let uploaded = self.release_uploads(sent.number);
        self.up.record(uploaded, self.horizon(), now);
        if !matches!(load, Load::LongPoll(_)) {
            let took = now - sent.at;
            self.last_round_trip = took;
            self.shortest_round_trip =
                Some(self.shortest_round_trip.map_or(took, |it| it.min(took)));
            // A prompt reply shows that little is waiting.
            self.busy_at = self.busy_at.filter(|_| took > self.horizon());
        }
        if let Load::Pull(source) | Load::UrgentPull(source) = load {
            self.pulls.note_size(source, bytes);
        }
        Some(caller)
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    /// The bytes that came in the fraction of a second up to the last frame.
    pub fn arrived_lately(&self) -> usize {
        self.down.arrived
    }

    /// When to call [`Self::expire`].
    pub fn next_due(&self) -> Option<Instant> {
        self.due
    }

    /// Ends the requests that are late, and gives their callers with the patience that each had.
    pub fn expire(&mut self, now: Instant) -> Vec<(T, Duration)> {
        let horizon = self.horizon();
        // A pull that the server is slow to answer is not on the link, and must not keep its room.
        let lull = if self.partial.arrived > 0 { self.longest_silence } else { horizon };
        let (answered_until, busy_at) = (self.answered_until, self.busy_at);
        // Whether all that the server wrote before `moment` has arrived, or nothing more will.
        let has_passed = |moment: Instant, silence: Duration| {
            let is_still = busy_at.is_none_or(|at| now - at >= silence);
            now >= moment
                && (is_still || answered_until >= Some(moment) || now >= moment + LONGEST_OVERDUE)
        };
        let (mut late, mut last_late) = (Vec::new(), 0);
        self.due = None;
        for (id, request) in &mut self.requests {
            let Stage::Sent(sent) = &mut request.stage else { continue };
            if has_passed(sent.delivered_by + request.patience, self.longest_silence) {
                late.push(*id);
                last_late = last_late.max(sent.number);
                continue;
            }
            if has_passed(sent.delivered_by + horizon, lull) {
                self.down.in_flight -= std::mem::take(&mut sent.charge);
            }
            let due = Some(sent.first_due(request.patience, horizon)).filter(|due| *due > now);
            let due = due.unwrap_or(now + TICK);
            self.due = Some(self.due.map_or(due, |other| other.min(due)));
        }
        // The server takes nothing in, so the sends that wait should try another one now.
        if self.release_uploads(last_late) > 0 {
            late.extend(std::mem::take(&mut self.waiting_sends));
        }
        let ended = late.into_iter().filter_map(|id| self.remove(id, now));
        ended.map(|request| (request.caller, request.patience)).collect()
    }

    /// Ends every request.
    pub fn clear(&mut self) -> impl Iterator<Item = T> + use<T> {
        let ended = std::mem::replace(self, Self::new(self.longest_silence));
        ended.requests.into_values().map(|request| request.caller)
    }

    /// Takes in what the reply that has just arrived tells of its queue.
    pub fn note_reply(&mut self, source: Source, sighting: Sighting, now: Instant) {
        let at = now.checked_sub(self.last_round_trip).unwrap_or(now);
        self.pulls.note_reply(source, sighting, at);
    }

    /// How many messages a [`Load::LongPoll`] at `offset` may ask for, if the pull may be one.
    pub fn long_poll_count(&mut self, source: Source, offset: u64, now: Instant) -> Option<u32> {
        self.pulls.long_poll_count(source, offset, self.down.limit(self.horizon(), now), now)
    }

    /// The last time at which a pull of this queue was waiting for its turn or its reply.
    pub fn last_pulling(&self, source: Source, now: Instant) -> Option<Instant> {
        let mut sources = self.requests.values().filter_map(|request| request.load.source());
        let is_pulling = sources.any(|other| other.has_queue_of(source));
        if is_pulling { Some(now) } else { self.pulls.last_pull_ended(source) }
    }

    /// The time whose arrivals make up a budget. It has to cover the way there and back.
    fn horizon(&self) -> Duration {
        QUEUEING + self.shortest_round_trip.unwrap_or_default() * 3 / 2
    }

    fn remove(&mut self, id: Id, now: Instant) -> Option<Request<T>> {
        let request = self.requests.remove(&id)?;
        if let Stage::Sent(sent) = request.stage {
            self.down.in_flight -= sent.charge;
        }
        if let Some(source) = request.load.source() {
            self.pulls.note_pull_ended(source, now);
        }
        Some(request)
    }

    /// Frees the room of the sends up to the request with this number, and gives their size.
    fn release_uploads(&mut self, number: u64) -> usize {
        let count = self.uploads.partition_point(|(other, _)| *other <= number);
        let bytes = self.uploads.drain(..count).map(|(_, bytes)| bytes).sum();
        self.up.in_flight -= bytes;
        bytes
    }
}

impl Sent {
    /// The earliest time at which it can lose its charge or be late.
    fn first_due(&self, patience: Duration, horizon: Duration) -> Instant {
        self.delivered_by + if self.charge > 0 { horizon.min(patience) } else { patience }
    }
}
