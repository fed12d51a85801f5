//! Applies `start_from`, once for each topic and broker.
//!
//! The first member of a new group notes the moment of its start on each broker, by that broker's
//! clock, and then stores an offset for each queue. A broker that was away gets the same moment
//! from the others. From then on a queue without an offset is new, and begins at its first message.

mod moment;
pub(super) mod record;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, UNIX_EPOCH};

use futures::future::{OptionFuture, join, join_all, try_join_all};
use tokio::sync::Mutex;
use tokio::time::Instant;

use self::record::StartRecord;
use super::Offsets;
use crate::client::{Client, Lookup, RequestError, bisect, epoch_millis};
use crate::config::{GroupPlan, Model, StartFrom};
use crate::flow::position::Fingerprint;
use crate::protocol::response;
use crate::{BoxError, MessageQueue};

pub(crate) struct StartPositions {
    client: Client,
    offsets: Offsets,
    group: String,
    start_from: StartFrom,
    shared: bool,
    began: Instant,
    late: Cell<bool>,
    /// The topics that `start_from` applies to. The lock is held while one is settled.
    topics: BTreeMap<String, Mutex<()>>,
    /// The topics that had no route at the start, so this process cannot be their first reader.
    missing: Vec<String>,
    is_missing_noted: Cell<bool>,
    /// The topics for which the group's start is that of this process.
    founded: RefCell<BTreeSet<String>>,
    /// By topic and broker, as last seen. A group whose offsets are elsewhere has them only here.
    records: RefCell<BTreeMap<(String, String), StartRecord>>,
}

/// A topic's queues on one broker.
#[derive(Clone, Copy)]
struct Part<'a> {
    topic: &'a str,
    broker: &'a str,
    queues: &'a [MessageQueue],
}

impl Part<'_> {
    fn key(&self) -> (String, String) {
        (self.topic.to_owned(), self.broker.to_owned())
    }
}

/// A topic's queues by the broker that hosts them.
type Hosted = BTreeMap<String, Vec<MessageQueue>>;

fn parts<'a>(topic: &'a str, hosted: &'a Hosted) -> Vec<Part<'a>> {
    hosted.iter().map(|(broker, queues)| Part { topic, broker, queues }).collect()
}

/// The brokers that could not be settled, each with the cause.
type Failures<'a> = Vec<(&'a str, BoxError)>;

impl StartPositions {
    /// `topics` exist at the start. One that appears later begins at its first message.
    pub fn new(client: Client, offsets: Offsets, plan: &GroupPlan, topics: Vec<String>) -> Self {
        let wanted = plan.topics().cloned();
        let is_missing = |topic: &String| {
            offsets.on_broker && plan.start_from != StartFrom::First && !topics.contains(topic)
        };
        let missing = Vec::from_iter(wanted.filter(is_missing));
        let undecided = topics.into_iter().filter(|_| plan.start_from != StartFrom::First);
        // A topic also has no route while its brokers are down, and then they know the start.
        let undecided = undecided.chain(missing.clone());
        Self {
            client,
            offsets,
            group: plan.name.clone(),
            start_from: plan.start_from,
            shared: plan.model == Model::Clustering,
            began: Instant::now(),
            late: Cell::new(false),
            topics: undecided.map(|topic| (topic, Mutex::default())).collect(),
            missing,
            is_missing_noted: Cell::new(false),
            founded: RefCell::default(),
            records: RefCell::default(),
        }
    }

    /// The app is about to report that it has started, so a queue's end is too late for "last".
    pub fn fall_behind(&self) {
        self.late.set(true);
    }

    /// The offset at which `queue` goes on, or `None` for its first message.
    pub async fn locate(&self, queue: &MessageQueue) -> Result<Option<u64>, BoxError> {
        let stored = self.offsets.store.load(&self.group, queue).await?;
        if stored.is_some_and(|offset| offset > 0) || !self.topics.contains_key(queue.topic()) {
            return Ok(stored);
        }
        let (topic, broker) = (queue.topic(), &*self.client.find_host(queue).await?);
        self.notice_lost_record(Part { topic, broker, queues: &[] }).await?;
        self.settle_topic(topic, Some(broker)).await?;
        self.offsets.store.load(&self.group, queue).await
    }

    /// A broker that crashes just after the start loses it, and is then given it again.
    async fn notice_lost_record(&self, part: Part<'_>) -> Result<(), BoxError> {
        let known = self.record(&part).filter(|it| it.is_applied && *it != StartRecord::OLDER);
        let Some(known) = known.filter(|_| self.offsets.on_broker) else { return Ok(()) };
        let place = StartRecord::queue(&self.group, part.topic, part.broker);
        let stored = self.offsets.store.load(&self.group, &place).await?;
        if stored.and_then(StartRecord::from_number).is_none() {
            let unapplied = StartRecord { is_applied: false, ..known };
            self.records.borrow_mut().insert(part.key(), unapplied);
        }
        Ok(())
    }

    /// Makes sure that `start_from` has been applied to every topic, by this member or another.
    pub async fn settle(&self) -> Result<(), BoxError> {
        let topics = self.topics.keys().map(async |topic| {
            self.settle_topic(topic, None).await?;
            if self.offsets.on_broker && self.founded.borrow().contains(topic) {
                self.complete_records(topic).await;
            }
            Ok(())
        });
        join(join_all(topics), self.note_missing()).await.0.into_iter().collect()
    }

    /// All that such a topic will hold is sent after the start, even if no member runs by then.
    async fn note_missing(&self) {
        if self.missing.is_empty() || self.is_missing_noted.replace(true) {
            return;
        }
        let masters = self.client.fetch_masters().await.unwrap_or_default();
        let parts = self.missing.iter().flat_map(|topic| {
            masters.iter().map(move |broker| Part { topic, broker, queues: &[] })
        });
        join_all(parts.map(async |part| self.mark_older(&part).await)).await;
    }

    /// Settles `only` that broker, or else at least one, from which the others can follow later.
    async fn settle_topic(&self, topic: &str, only: Option<&str>) -> Result<(), BoxError> {
        let queues = self.queues(topic);
        let parts = parts(topic, &queues);
        let counts = |broker: &str| only.is_none_or(|only| only == broker);
        let counted = || parts.iter().filter(|part| counts(part.broker));
        let is_settled = || counted().count() == 0 || counted().any(|part| self.is_applied(part));
        if is_settled() {
            return Ok(());
        }
        let _alone = self.topics[topic].lock().await;
        if is_settled() {
            return Ok(());
        }
        let failures = match self.shared {
            true => {
                self.client.in_turn(&self.group, topic, parts[0].broker, self.decide(&parts)).await
            }
            false => self.decide(&parts).await,
        };
        let failure = failures.into_iter().find(|(broker, _)| counts(broker) && !is_settled());
        failure.map_or(Ok(()), |(_, error)| Err(error))
    }

    async fn decide<'a>(&self, parts: &[Part<'a>]) -> Failures<'a> {
        let (heard, mut failures) = each(parts, async |part| self.read_record(part).await).await;
        // A broker that has left the route since still shows that the group is not new.
        let known = self.records.borrow().clone().into_iter();
        let known = known.filter(|((topic, _), _)| topic == parts[0].topic);
        let records = Vec::from_iter(known.map(|((_, broker), record)| (broker, record)));
        let has_appeared = records.is_empty() && self.missing.iter().any(|it| it == parts[0].topic);
        if has_appeared || records.iter().any(|(_, record)| *record == StartRecord::OLDER) {
            for part in heard.iter().filter(|part| !self.is_applied(part)) {
                self.mark_older(part).await;
            }
            return failures;
        }
        let is_new = failures.is_empty() || records.iter().any(|(_, record)| record.is_applied);
        let doubt = failures.first().filter(|_| !is_new).map(|(_, error)| error.to_string());
        if records.is_empty() && !heard.is_empty() {
            self.founded.borrow_mut().insert(heard[0].topic.to_owned());
        }
        let (_, more) = each(&heard, async |part| {
            let is_own = self.founded.borrow().contains(part.topic);
            if self.is_applied(part) {
                return Ok(());
            }
            if is_own && self.record(part).is_none() {
                self.write_record(part, StartRecord::UNTIMED).await?;
            }
            let is_in_time = is_own && doubt.is_none() && !self.late.get();
            if is_in_time && self.apply(part, StartRecord::UNTIMED, true).await? {
                return Ok(());
            }
            // The moment is noted even in doubt, in case this process ends before that is over.
            let millis = self.moment(part, &records, &heard).await?;
            let record = StartRecord { millis, is_applied: false };
            self.write_record(part, record).await?;
            match &doubt {
                Some(cause) => Err(format!("cannot tell whether the group is new: {cause}").into()),
                None => self.apply(part, record, false).await.map(drop),
            }
        })
        .await;
        failures.extend(more);
        failures
    }

    fn record(&self, part: &Part<'_>) -> Option<StartRecord> {
        self.records.borrow().get(&part.key()).copied()
    }

    fn is_applied(&self, part: &Part<'_>) -> bool {
        self.record(part).is_some_and(|record| record.is_applied)
    }

    /// Learns the part's record. Offsets without one are those of an older group.
    async fn read_record(&self, part: &Part<'_>) -> Result<(), BoxError> {
        let Self { group, offsets: Offsets { store, on_broker, .. }, .. } = self;
        let is_noted = self.records.borrow().keys().any(|(topic, _)| topic == part.topic);
        if self.is_applied(part) || (is_noted && !on_broker) {
            return Ok(());
        }
        // The offsets are read first, because another member writes them after the record.
        let has_offsets = store.has_any(group, part.queues).await?;
        let place = StartRecord::queue(group, part.topic, part.broker);
        let stored = if *on_broker { store.load(group, &place).await? } else { None };
        match stored.and_then(StartRecord::from_number) {
            Some(record) => {
                // The first sight of an applied record shows that another process was earlier.
                let known = self.records.borrow_mut().insert(part.key(), record);
                if record.is_applied && known.is_none() {
                    self.founded.borrow_mut().remove(part.topic);
                }
            }
            // Where a stored 0 looks like none, it may be a reset's, so the start is not given again.
            None if has_offsets
                && self.record(part).is_some()
                && !self.client.invents_zeros(part.broker) => {}
            None if has_offsets => self.mark_older(part).await,
            // A replica learns of offsets up to a minute late, so "last" could skip a backlog.
            None if *on_broker && !self.client.has_master(part.broker) => {
                let broker = part.broker;
                let fix = "only that can tell whether the group is new; start it";
                return Err(format!("broker {broker:?} has no master, and {fix}").into());
            }
            // The proxy hides an acting master. Nothing is sent meanwhile, so waiting misses nothing.
            None if *on_broker && self.may_lack_masters(part.topic) => {
                let fix = "only a master can tell whether the group is new; start it, or make the \
                           topic writable";
                return Err(
                    format!("the topic is read-only, as on an acting master, and {fix}").into()
                );
            }
            None => {}
        }
        Ok(())
    }

    fn may_lack_masters(&self, topic: &str) -> bool {
        self.client.is_behind_proxy()
            && self.start_from == StartFrom::Last
            && self.client.route(topic).is_some_and(|route| route.writable_queues(topic).is_empty())
    }

    /// The record lets a group outlive its offsets, which 5.x deletes with their topic. While the
    /// offsets exist they show the same, so nothing waits if it cannot be written.
    async fn mark_older(&self, part: &Part<'_>) {
        let _ = self.write_record(part, StartRecord::OLDER).await;
        self.records.borrow_mut().insert(part.key(), StartRecord::OLDER);
    }

    async fn write_record(&self, part: &Part<'_>, record: StartRecord) -> Result<(), BoxError> {
        let Self { client, group, .. } = self;
        if self.offsets.on_broker {
            let place = StartRecord::queue(group, part.topic, part.broker);
            let commit = || client.commit_offset(group, &place, record.to_number());
            let missing = [response::TOPIC_NOT_EXIST, response::SUBSCRIPTION_GROUP_NOT_EXIST];
            match commit().await {
                // A group that starts paused sends no heartbeat, which would create both.
                Err(error) if error.code().is_some_and(|code| missing.contains(&code)) => {
                    client.create_retry_topic(group, part.broker).await?;
                    commit().await?;
                }
                result => result?,
            }
            // The replicas get the queues' offsets only later, so there it is not applied yet.
            let early = StartRecord { is_applied: record == StartRecord::OLDER, ..record };
            client.copy_to_replicas(group, &place, early.to_number());
        }
        self.records.borrow_mut().insert(part.key(), record);
        Ok(())
    }

    /// Adds the time to the records that were written without, for a broker that is out of the
    /// route. That is left until now because a broker is slow to tell the time.
    async fn complete_records(&self, topic: &str) {
        let queues = self.queues(topic);
        let untimed = StartRecord { is_applied: true, ..StartRecord::UNTIMED };
        let mut parts = parts(topic, &queues);
        parts.retain(|part| self.record(part) == Some(untimed));
        // Without the time, such a broker's queues begin at their first message.
        each(&parts, async |part| {
            let millis = self.own_start(part).await?.max(1);
            self.write_record(part, StartRecord { millis, ..untimed }).await
        })
        .await;
    }

    fn queues(&self, topic: &str) -> Hosted {
        let mut hosted = Hosted::new();
        for queue in self.client.route(topic).unwrap_or_default().readable_queues(topic) {
            hosted.entry(self.client.host_of(&queue).into_owned()).or_default().push(queue);
        }
        hosted
    }

    /// Stores the start of each queue: where it stands `now`, or else by the record's time.
    ///
    /// False if `now` has become too late meanwhile.
    async fn apply(
        &self,
        part: &Part<'_>,
        record: StartRecord,
        now: bool,
    ) -> Result<bool, BoxError> {
        let Self { group, offsets: Offsets { store, on_broker, .. }, .. } = self;
        let asked = match self.start_from {
            StartFrom::Time(time) => Some(epoch_millis(time).unsigned_abs()),
            StartFrom::First | StartFrom::Last => None,
        };
        let find =
            async |queue| match asked.into_iter().chain((!now).then_some(record.millis)).min() {
                Some(millis) => self.search(queue, millis).await,
                None => Ok(self.bounds(queue).await?.end),
            };
        let offsets = try_join_all(part.queues.iter().map(find)).await?;
        if now && self.late.get() {
            return Ok(false);
        }
        let is_zero_none = *on_broker && self.client.invents_zeros(part.broker);
        let save =
            async |(queue, offset): (&MessageQueue, u64)| match store.load(group, queue).await? {
                // Another member may have tired of waiting, and begun: its progress stands.
                Some(stored) if stored > 0 || !is_zero_none => Ok(()),
                _ => self.save(queue, offset).await,
            };
        // A broker makes a topic's table at the first commit, and can lose one that races with it.
        let mut saves = part.queues.iter().zip(offsets).map(save);
        OptionFuture::from(saves.next()).await.transpose()?;
        join_all(saves).await.into_iter().collect::<Result<(), _>>()?;
        self.write_record(part, StartRecord { is_applied: true, ..record }).await.map(|()| true)
    }

    /// Stores an offset after its fingerprint, since the log may change before anyone reads it.
    async fn save(&self, queue: &MessageQueue, offset: u64) -> Result<(), BoxError> {
        let Self { client, group, offsets: Offsets { store, .. }, .. } = self;
        if let Some(last) = offset.checked_sub(1) {
            let Lookup { message, bounds, .. } = client.look_up(group, queue, last).await?;
            let expired = (last < bounds.start).then(|| Fingerprint::expired(last));
            if let Some(fingerprint) = message.as_ref().map(Fingerprint::of).or(expired) {
                store.save_fingerprint(group, queue, fingerprint.to_numbers()).await?;
            }
        }
        store.save(group, queue, offset).await
    }

    /// The first message that was stored at or after a time, or else the queue's end.
    async fn search(&self, queue: &MessageQueue, millis: u64) -> Result<u64, RequestError> {
        match self.client.search_offset(queue, UNIX_EPOCH + Duration::from_millis(millis)).await {
            Err(error) if error.is_denied() => {
                let is_early = async |offset| {
                    Ok(self.store_time(queue, offset).await?.is_some_and(|time| time < millis))
                };
                let bounds = self.bounds(queue).await?;
                // Of a static topic's queue, those cover only the newest segment.
                let start = if queue.is_logical() { 0 } else { bounds.start };
                bisect(start..bounds.end, is_early).await
            }
            found => found,
        }
    }

    async fn bounds(&self, queue: &MessageQueue) -> Result<std::ops::Range<u64>, RequestError> {
        Ok(self.client.look_up(&self.group, queue, 1 << 62).await?.bounds)
    }

    async fn store_time(
        &self,
        queue: &MessageQueue,
        offset: u64,
    ) -> Result<Option<u64>, RequestError> {
        let message = self.client.look_up(&self.group, queue, offset).await?.message;
        Ok(message.map(|message| epoch_millis(message.stored_at()).unsigned_abs()))
    }
}

/// Does `work` for all parts at once, and gives those for which it succeeded.
async fn each<'a>(
    parts: &[Part<'a>],
    work: impl AsyncFn(&Part<'a>) -> Result<(), BoxError>,
) -> (Vec<Part<'a>>, Failures<'a>) {
    let (mut done, mut failures) = (Vec::new(), Vec::new());
    for (part, result) in
        parts.iter().zip(join_all(parts.iter().map(async |part| work(part).await)).await)
    {
        match result {
            Ok(()) => done.push(*part),
            Err(error) => failures.push((part.broker, error)),
        }
    }
    (done, failures)
}
