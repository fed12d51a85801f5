//! Holds every call, commit and status against the promises. What was sent and stored
//! comes from the brokers; buffers and reasons come from each member's status.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash};
use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;

use super::handlers::Conduct;
use super::script::{ATTEMPTS, GROUP, Script, TOPIC};
use crate::embedded::Backstage;
use crate::protocol::{dead_letter_topic, retry_topic};
use crate::{Message, MessageQueue, Outcome, Status};

/// What one reply of the embedded broker may add to the budget.
const ONE_REPLY: usize = 280 << 10;
/// A member that froze for long reports a hang until the requests that it then sends have ended.
const WAKING: Duration = Duration::from_secs(30);
const UNEXPLAINED_STILLNESS: Duration = Duration::from_secs(5);

/// Who must see a message: the group as `""`, or one broadcasting member.
type Reader = String;
type Place = (MessageQueue, u64);

pub struct Judge {
    script: Script,
    backstage: Backstage,
    pub random: Rng,
    began: Instant,
    pub faults_are_over: bool,
    pub breaches: Vec<String>,
    pub trace: DefaultHasher,
    prints: bool,

    /// Each message of the topic, with its id and its lane.
    published: BTreeMap<Place, (String, u32)>,
    /// How often each copy was handled with success.
    done: BTreeMap<(Reader, Place), u32>,
    successes: BTreeMap<(Reader, String), u32>,
    /// A broadcasting member may have given these up, which leaves no trace on a broker.
    given_up: BTreeSet<(Reader, Place)>,
    /// The copies of which the broker has stored a later one, for a retry or as a dead letter.
    handed_back: BTreeSet<Place>,
    /// Everything below is known to be finished.
    finished_until: BTreeMap<(Reader, MessageQueue), u64>,
    /// An operator has moved the queue to here.
    skipped_until: BTreeMap<MessageQueue, u64>,
    /// The running calls, each with its member and its lanes.
    calls: BTreeMap<usize, (String, BTreeSet<(MessageQueue, u32)>)>,
    last_call: usize,
    /// The offset that each member began last in each lane.
    last_begun: BTreeMap<(String, MessageQueue, u32), u64>,
    /// Until when each member cannot learn that it has lost a lock.
    pub deaf_until: BTreeMap<String, Instant>,
    still_since: BTreeMap<(String, MessageQueue), (Option<u64>, Instant)>,
}

impl Judge {
    pub fn new(script: Script, backstage: Backstage, random: Rng) -> Self {
        Self {
            script,
            backstage,
            random,
            began: Instant::now(),
            faults_are_over: false,
            breaches: Vec::new(),
            trace: DefaultHasher::new(),
            prints: std::env::var_os("TRACE").is_some(),
            published: BTreeMap::new(),
            done: BTreeMap::new(),
            successes: BTreeMap::new(),
            given_up: BTreeSet::new(),
            handed_back: BTreeSet::new(),
            finished_until: BTreeMap::new(),
            skipped_until: BTreeMap::new(),
            calls: BTreeMap::new(),
            last_call: 0,
            last_begun: BTreeMap::new(),
            deaf_until: BTreeMap::new(),
            still_since: BTreeMap::new(),
        }
    }

    pub fn note(&mut self, event: std::fmt::Arguments<'_>) {
        let line = format!("{:9.3} {event}", self.began.elapsed().as_secs_f64());
        line.hash(&mut self.trace);
        if self.prints {
            println!("{line}");
        }
    }

    pub fn breach(&mut self, promise: &str, detail: impl std::fmt::Display) {
        self.note(format_args!("BREACH of {promise}: {detail}"));
        self.breaches.push(format!("{promise}, at {:.3?}: {detail}", self.began.elapsed()));
    }

    fn reader(&self, member: &str) -> Reader {
        if self.script.is_broadcasting { member.to_owned() } else { String::new() }
    }

    fn lane(&self, message: &Message) -> u32 {
        let key = message.property("__SHARDINGKEY").filter(|_| self.script.order == "key");
        key.map_or(0, |key| key.parse().unwrap())
    }

    /// Learns what the brokers hold, which a handler may see before its sender has the receipt.
    fn catch_up(&mut self) {
        let stored: u64 = self.backstage.ends(TOPIC).iter().map(|(_, end)| end).sum();
        if stored > self.published.len() as u64 {
            for message in self.backstage.messages(|topic| topic == TOPIC, None) {
                self.published
                    .insert(place(&message), (message.id().to_owned(), self.lane(&message)));
            }
        }
    }

    pub fn skip_to_the_end(&mut self) {
        self.skipped_until.extend(self.backstage.ends(TOPIC));
    }

    /// Those of `places` that `reader` has not finished: not handled, handed back or skipped.
    fn unfinished(&mut self, reader: &Reader, mut places: Vec<Place>) -> Vec<Place> {
        places.retain(|place @ (queue, offset)| {
            let key = (reader.clone(), place.clone());
            self.skipped_until.get(queue).is_none_or(|until| offset >= until)
                && !(self.done.contains_key(&key)
                    || self.given_up.contains(&key)
                    || self.handed_back.contains(place))
        });
        if !places.is_empty() {
            let mut latest = BTreeMap::new();
            for copy in self.backstage.messages(|_| true, None).iter().rev() {
                let attempt = latest.entry(copy.id().to_owned()).or_insert(0);
                if *attempt > copy.reconsume_times() {
                    self.handed_back.insert(place(copy));
                }
                *attempt = copy.reconsume_times().max(*attempt);
            }
            places.retain(|place| !self.handed_back.contains(place));
        }
        places
    }

    fn finished_until(&mut self, reader: &Reader, queue: &MessageQueue) -> &mut u64 {
        self.finished_until.entry((reader.clone(), queue.clone())).or_default()
    }

    /// Gives the call's number, how long it works, and what it does with each message.
    pub fn call_began(
        &mut self,
        member: &str,
        messages: &[Message],
    ) -> (usize, Duration, Vec<Conduct>) {
        let lanes =
            BTreeSet::from_iter(messages.iter().map(|it| (it.queue().clone(), self.lane(it))));
        if self.script.order != "none" {
            self.check_order(member, messages, &lanes);
        }
        let conducts = Vec::from_iter(messages.iter().map(|_| self.draw_conduct()));
        let breaks = conducts.iter().any(|it| matches!(it, Conduct::Panic | Conduct::Hang));
        for (message, conduct) in messages.iter().zip(&conducts) {
            let (queue, offset, attempt) = (message.queue(), message.offset(), message.attempt());
            self.note(format_args!(
                "{member} begins {queue} @{offset}, attempt {attempt}: {conduct:?}"
            ));
            let is_last = *conduct == Conduct::GiveUp
                || (attempt >= ATTEMPTS && (breaks || *conduct == Conduct::Fail));
            if self.script.is_broadcasting && is_last {
                self.given_up.insert((member.to_owned(), place(message)));
            }
        }
        self.last_call += 1;
        self.calls.insert(self.last_call, (member.to_owned(), lanes));
        (self.last_call, Duration::from_millis([0, 2, 20, 90][self.random.usize(..4)]), conducts)
    }

    fn draw_conduct(&mut self) -> Conduct {
        let may_break = self.script.has_faults && !self.faults_are_over;
        match self.random.u32(..200) {
            0..12 => Conduct::Fail,
            12..14 => Conduct::GiveUp,
            14..17 if may_break => Conduct::Panic,
            17 if may_break => Conduct::Hang,
            _ => Conduct::Succeed,
        }
    }

    fn check_order(
        &mut self,
        member: &str,
        messages: &[Message],
        lanes: &BTreeSet<(MessageQueue, u32)>,
    ) {
        self.catch_up();
        let (reader, now) = (self.reader(member), Instant::now());
        for (index, message) in messages.iter().enumerate() {
            let from = message.offset().min(*self.finished_until(&reader, message.queue()));
            let (first, lane) = ((message.queue().clone(), from), self.lane(message));
            let before =
                self.published.range(first..place(message)).filter(|(_, (_, of))| *of == lane);
            let before = before.map(|(place, _)| place.clone());
            let before =
                before.filter(|earlier| messages[..index].iter().all(|it| place(it) != *earlier));
            if let Some((queue, offset)) = self.unfinished(&reader, before.collect()).first() {
                self.breach(
                    "order",
                    format!("{member} begins {queue} @{} before @{offset}", message.offset()),
                );
            }
        }
        messages.iter().for_each(|message| self.check_repeat(member, message));
        let is_deaf = |member: &str| self.deaf_until.get(member).is_some_and(|until| now <= *until);
        let mut rivals = self.calls.values().filter(|(other, theirs)| {
            let is_excused = other != member
                && (self.script.is_broadcasting || is_deaf(other) || is_deaf(member));
            !is_excused && !theirs.is_disjoint(lanes)
        });
        if let Some((other, _)) = rivals.next() {
            self.breach("order", format!("{member} and {other} run one of {lanes:?} at once"));
        }
    }

    /// A lane that has gone back must not jump forward again, except over what is committed.
    fn check_repeat(&mut self, member: &str, message: &Message) {
        let (queue, offset, lane) = (message.queue(), message.offset(), self.lane(message));
        let key = (member.to_owned(), queue.clone(), lane);
        let Some(last) = self.last_begun.insert(key, offset) else { return };
        let skipped = self.skipped_until.get(queue).copied().unwrap_or(0);
        let from = (last + 1).max(skipped).max(*self.finished_until(&self.reader(member), queue));
        let mut between = self.published.range((queue.clone(), from.min(offset))..place(message));
        if let Some(((_, missed), _)) = between.find(|(_, (_, of))| *of == lane) {
            self.breach("order", format!("{member} goes from {queue} @{last} over @{missed}"));
        }
    }

    pub fn call_returns(
        &mut self,
        member: &str,
        messages: &[Message],
        conducts: &[Conduct],
    ) -> Vec<Outcome> {
        let (reader, mut failed) = (self.reader(member), BTreeSet::new());
        let outcomes = messages.iter().zip(conducts).map(|(message, conduct)| {
            let lane = (message.queue().clone(), self.lane(message));
            // What follows a failure in its lane comes again, so a careful handler leaves it.
            if *conduct == Conduct::Fail || (self.script.order != "none" && failed.contains(&lane))
            {
                failed.insert(lane);
                if self.script.is_broadcasting && message.attempt() >= ATTEMPTS {
                    self.given_up.insert((reader.clone(), place(message)));
                }
                return Outcome::Retry;
            }
            if *conduct == Conduct::GiveUp {
                // So does what follows a dead letter, which may not be stored yet.
                if self.script.order != "none" {
                    failed.insert(lane);
                }
                return Outcome::dead_letter("the handler gives up");
            }
            *self.done.entry((reader.clone(), place(message))).or_default() += 1;
            *self.successes.entry((reader.clone(), message.id().to_owned())).or_default() += 1;
            Outcome::Done
        });
        outcomes.collect()
    }

    pub fn call_ended(&mut self, number: usize) {
        self.calls.remove(&number);
    }

    pub fn commit(&mut self, member: &str, queue: &MessageQueue, offset: u64) {
        let reader = self.reader(member);
        let known = self.finished_until(&reader, queue);
        let below = (std::mem::replace(known, offset.max(*known))..offset)
            .map(|offset| (queue.clone(), offset));
        if let Some((_, open)) = self.unfinished(&reader, below.collect()).first() {
            self.breach(
                "at least once",
                format!("{member} commits {queue} at {offset}, past @{open}"),
            );
        }
    }

    pub fn status(&mut self, member: &str, status: &Status) {
        let Script { memory, body_size, .. } = self.script;
        let bodies = status.queues().map(|it| it.buffered_messages * body_size).sum::<usize>();
        let held = status.queues().map(|it| it.buffered_bytes).sum::<usize>().max(bodies);
        if held > memory + ONE_REPLY {
            self.breach(
                "bounded",
                format!("{member} holds {held} bytes, with a budget of {memory}"),
            );
        }
        let is_waking = |until: &Instant| Instant::now() < *until + WAKING;
        if !status.live && !self.deaf_until.get(member).is_some_and(is_waking) {
            self.breach("no silent stop", format!("{member} hangs: {:?}", status.problems));
        }
        for queue in status.queues() {
            let (key, now) = ((member.to_owned(), queue.queue.clone()), Instant::now());
            if queue.lag == 0 || queue.reason.is_some() {
                self.still_since.remove(&key);
                continue;
            }
            let (position, since) = self.still_since.entry(key).or_insert((queue.position, now));
            if *position != queue.position {
                (*position, *since) = (queue.position, now);
            } else if now - *since > UNEXPLAINED_STILLNESS {
                self.breach("no silent stop", format!("{member} gives no reason for {queue:?}"));
            }
        }
        self.still_since
            .retain(|(of, queue), _| of != member || status.queues().any(|it| it.queue == *queue));
    }

    pub fn forget_stillness(&mut self, member: &str) {
        self.still_since.retain(|(of, _), _| of != member);
    }

    /// `members` are those that ran to the end.
    pub fn conclude(&mut self, members: &[String]) {
        self.catch_up();
        let letters = self.backstage.messages(|topic| topic == dead_letter_topic(GROUP), None);
        let retries = self.backstage.messages(|topic| topic == retry_topic(GROUP), None);
        for reader in BTreeSet::from_iter(members.iter().map(|member| self.reader(member))) {
            for ((queue, offset), (id, _)) in self.published.clone() {
                let count = self.successes.get(&(reader.clone(), id.clone())).copied().unwrap_or(0);
                let dead = letters.iter().filter(|letter| letter.id() == id).count() as u32;
                let is_skipped =
                    self.skipped_until.get(&queue).is_some_and(|until| offset < *until)
                        && retries.iter().all(|retry| retry.id() != id);
                let is_excused = is_skipped
                    || self.given_up.contains(&(reader.clone(), (queue.clone(), offset)));
                if count + dead == 0 && !is_excused {
                    self.breach("at least once", format!("{reader:?} lost {queue} @{offset}"));
                } else if count + dead > 1 && !self.script.has_faults {
                    self.breach(
                        "no duplicates",
                        format!("{reader:?} finished {queue} @{offset} {} times", count + dead),
                    );
                }
            }
        }
    }
}

fn place(message: &Message) -> Place {
    (message.queue().clone(), message.offset())
}
