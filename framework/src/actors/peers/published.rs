//! How members show each other their subscriptions behind the proxy, which passes no question on.
//!
//! A member stores them as offsets of the group's retry topic, before its first heartbeat. Those
//! cannot be deleted, so all members share a bounded set of places, and each uses several in case
//! another overwrites one. `docs/offsets.md` describes the format.

use futures::future::{join_all, try_join, try_join_all};
use twox_hash::XxHash64;

use crate::actors::context::GroupContext;
use crate::client::is_own_kind;
use crate::filter::Interest;
use crate::offsets::{BrokerStore, OffsetStore};
use crate::protocol::retry_topic;
use crate::{BoxError, MessageQueue};

const VERSION: u64 = 1;
const FIRST_MEMBER_QUEUE: u32 = 1_500_000;
const MEMBER_QUEUES: u64 = 1024;
const PLACES_OF_A_MEMBER: u64 = 3;
/// The text is stored like the gaps of a queue with an id from here on.
const FIRST_TEXT_QUEUE: u32 = 65_000;

/// One broker's copy.
struct Published<'a> {
    group: &'a GroupContext,
    broker: &'a str,
    store: BrokerStore,
}

/// Stores this member's subscriptions on each broker of the group. True if all have taken them.
///
/// If none has, the others go by the newest subscription that the proxy shows.
pub async fn publish(group: &GroupContext) -> bool {
    let publish_on = async |broker: &String| {
        Published::new(group, broker).write().await.inspect_err(|error| {
            tracing::debug!(group = group.name(), broker, %error, "cannot store the subscriptions");
        })
    };
    join_all(group.brokers().iter().map(publish_on)).await.iter().all(Result::is_ok)
}

/// What `member` has stored, on the `first` broker or else on another of the group.
///
/// A fixed id may have stood for other subscriptions, which a broker that was away still has. So
/// then every copy counts.
pub async fn read(group: &GroupContext, member: &str, first: &str) -> Option<Vec<Interest>> {
    let others = group.brokers().into_iter().filter(|broker| broker != first);
    let mut found = None::<Vec<_>>;
    for broker in [first.to_owned()].into_iter().chain(others) {
        if group.outage(&broker).is_none()
            && let Ok(Some(interests)) = Published::new(group, &broker).read(member).await
        {
            found.get_or_insert_default().extend(interests);
            if is_own_kind(member) {
                break;
            }
        }
    }
    found
}

impl<'a> Published<'a> {
    fn new(group: &'a GroupContext, broker: &'a str) -> Self {
        Self { group, broker, store: BrokerStore::new(group.client.clone()) }
    }

    async fn write(&self) -> Result<(), BoxError> {
        let (client, name) = (&self.group.client, self.group.name());
        let text = serde_json::to_vec(&self.group.interests())?;
        let checksum = crc32fast::hash(&text);
        client.create_retry_topic(name, self.broker).await?;
        let [first, second] = [0, 1].map(|slot| self.text_queue(checksum, slot));
        let save = |queue, slot| self.store.save_gaps(name, queue, slot, &text);
        try_join(save(&first, 0), save(&second, 1)).await?;
        let number = mark_of(client.id()) << 32 | u64::from(checksum);
        let places = self.member_queues(client.id());
        try_join_all(places.iter().map(|it| self.store.save(name, it, number))).await.map(drop)
    }

    async fn read(&self, member: &str) -> Result<Option<Vec<Interest>>, BoxError> {
        let (name, places) = (self.group.name(), self.member_queues(member));
        let numbers = try_join_all(places.iter().map(|it| self.store.load(name, it))).await?;
        let own = numbers.into_iter().flatten().find(|number| number >> 32 == mark_of(member));
        let Some(checksum) = own.map(|number| number as u32) else { return Ok(None) };
        let ours = self.group.interests();
        if crc32fast::hash(&serde_json::to_vec(&ours)?) == checksum {
            return Ok(Some(ours));
        }
        for slot in [0, 1] {
            let text = self.store.load_gaps(name, &self.text_queue(checksum, slot), slot).await?;
            if crc32fast::hash(&text) == checksum {
                return Ok(serde_json::from_slice(&text).ok());
            }
        }
        Ok(None)
    }

    fn member_queues(&self, member: &str) -> Vec<MessageQueue> {
        let hashes =
            (1..=PLACES_OF_A_MEMBER).map(|seed| XxHash64::oneshot(seed, member.as_bytes()));
        hashes.map(|hash| self.queue(FIRST_MEMBER_QUEUE + (hash % MEMBER_QUEUES) as u32)).collect()
    }

    fn text_queue(&self, checksum: u32, slot: u8) -> MessageQueue {
        self.queue(FIRST_TEXT_QUEUE + u32::from(checksum.to_le_bytes()[usize::from(slot)]))
    }

    fn queue(&self, id: u32) -> MessageQueue {
        MessageQueue::new(retry_topic(self.group.name()), self.broker, id)
    }
}

/// The upper half of a member's numbers: the version, and 28 bits that tell it from other members.
fn mark_of(member: &str) -> u64 {
    VERSION << 28 | XxHash64::oneshot(0, member.as_bytes()) >> 36
}
