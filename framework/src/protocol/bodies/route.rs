//! What a name server knows: where a topic's queues are, and which brokers exist.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::MessageQueue;
use crate::queue::LOGICAL_PREFIX;

/// The id of a master among its replicas.
pub(crate) const MASTER_ID: i64 = 0;

/// Bits of [`QueueData::perm`].
pub(crate) const PERM_READ: i32 = 4;
pub(crate) const PERM_WRITE: i32 = 2;

/// A route that claims more queues than this is cut off here, so that it cannot exhaust memory.
pub(crate) const MAX_QUEUES: usize = 1 << 16;

/// Where one topic's queues are. Two routes are equal whatever the order of their lists.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TopicRoute {
    pub(crate) broker_datas: Vec<BrokerData>,
    pub(crate) queue_datas: Vec<QueueData>,
    /// `broker:count;broker:count`, which replaces the writable queues.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) order_topic_conf: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) topic_queue_mapping_by_broker: Option<BTreeMap<String, QueueMapping>>,
}

/// The queues of a static topic that one broker hosts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct QueueMapping {
    scope: Option<String>,
    total_queues: i32,
    /// It rises with each change. A broker that was away during one still claims its old queues.
    epoch: i64,
    /// The id of each logical queue, with that of its physical one.
    curr_id_map: BTreeMap<i32, i32>,
}

impl QueueMapping {
    /// What follows [`LOGICAL_PREFIX`] in the broker name of its queues.
    fn name_suffix(&self) -> &str {
        self.scope.as_deref().filter(|scope| *scope != "__global__").unwrap_or("global__")
    }
}

/// A master and its replicas.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BrokerData {
    #[serde(default)]
    pub(crate) cluster: String,
    pub(crate) broker_name: String,
    /// `host:port` by broker id.
    #[serde(default)]
    pub(crate) broker_addrs: BTreeMap<i64, String>,
    /// While it has no master, a route may list a replica in the master's place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) enable_acting_master: bool,
}

/// A topic's queues on one broker.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct QueueData {
    pub(crate) broker_name: String,
    pub(crate) read_queue_nums: i32,
    pub(crate) write_queue_nums: i32,
    pub(crate) perm: i32,
    #[serde(default)]
    pub(crate) topic_sys_flag: i32,
}

/// Every broker that a name server knows.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct ClusterInfo {
    /// By broker name.
    pub(crate) broker_addr_table: BTreeMap<String, BrokerData>,
    /// Broker names by cluster name.
    pub(crate) cluster_addr_table: BTreeMap<String, BTreeSet<String>>,
}

impl BrokerData {
    pub(crate) fn master(&self) -> Option<&str> {
        self.broker_addrs.get(&MASTER_ID).map(String::as_str)
    }

    /// Whether this entry is kept when another name server gives `other` for the same broker.
    ///
    /// Entries are never mixed: after a failover that could list one server under two ids.
    fn outranks(&self, other: &Self) -> bool {
        let rank = |data: &Self| (data.master().is_some(), data.broker_addrs.len());
        let masters_differ = self.master().zip(other.master()).is_some_and(|(a, b)| a != b);
        masters_differ || rank(self) >= rank(other)
    }
}

impl ClusterInfo {
    /// Adds what a later name server of the list knows.
    pub(crate) fn merge(mut self, other: Self) -> Self {
        for (name, theirs) in other.broker_addr_table {
            if !self.broker_addr_table.get(&name).is_some_and(|ours| ours.outranks(&theirs)) {
                self.broker_addr_table.insert(name, theirs);
            }
        }
        for (cluster, names) in other.cluster_addr_table {
            self.cluster_addr_table.entry(cluster).or_default().extend(names);
        }
        self
    }
}

impl TopicRoute {
    /// Adds what a later name server of the list knows.
    pub(crate) fn merge(mut self, other: Self) -> Self {
        self.add_mappings(&other);
        let mut brokers = BTreeMap::<_, BrokerData>::new();
        for data in self.broker_datas.into_iter().chain(other.broker_datas) {
            if !brokers.get(&data.broker_name).is_some_and(|ours| ours.outranks(&data)) {
                brokers.insert(data.broker_name.clone(), data);
            }
        }
        self.broker_datas = brokers.into_values().collect();
        let known = BTreeSet::from_iter(self.queue_datas.iter().map(|it| it.broker_name.clone()));
        let more = other.queue_datas.into_iter().filter(|it| !known.contains(&it.broker_name));
        self.queue_datas.extend(more);
        self.order_topic_conf = self.order_topic_conf.or(other.order_topic_conf);
        self
    }

    /// Takes those mappings of a static topic that this route lacks, or has in an older form.
    pub(crate) fn add_mappings(&mut self, other: &Self) {
        for (broker, theirs) in other.mappings() {
            let ours = self.topic_queue_mapping_by_broker.get_or_insert_default();
            if ours.get(broker).is_none_or(|ours| ours.epoch < theirs.epoch) {
                ours.insert(broker.clone(), theirs.clone());
            }
        }
    }

    fn mappings(&self) -> impl Iterator<Item = (&String, &QueueMapping)> {
        self.topic_queue_mapping_by_broker.iter().flatten()
    }

    /// The broker that hosts a static topic's queue.
    pub(crate) fn host_of(&self, queue: &MessageQueue) -> Option<&str> {
        let suffix = queue.broker().strip_prefix(LOGICAL_PREFIX)?;
        let id = i32::try_from(queue.id()).ok()?;
        let hosts = (self.mappings())
            .filter(|(_, it)| it.name_suffix() == suffix && it.curr_id_map.contains_key(&id));
        hosts.max_by_key(|(_, it)| it.epoch).map(|(broker, _)| broker.as_str())
    }

    /// A static topic's queues, also those whose host is down.
    fn logical_queues(&self, topic: &str) -> Vec<MessageQueue> {
        let mut counts = BTreeMap::new();
        for (_, mapping) in self.mappings() {
            let count = counts.entry(format!("{LOGICAL_PREFIX}{}", mapping.name_suffix()));
            let count = count.or_insert(0);
            *count = mapping.total_queues.max(*count);
        }
        list_queues(topic, counts.iter().map(|(name, count)| (name.as_str(), *count)))
    }

    /// The brokers whose id 0 may be a replica. A name server closes such a broker to writes, so
    /// it looks just like a master with a read-only topic.
    pub(crate) fn doubtful_masters(&mut self) -> impl Iterator<Item = &mut BrokerData> {
        let queues = &self.queue_datas;
        self.broker_datas.iter_mut().filter(move |broker| {
            let is_closed =
                |it: &QueueData| it.broker_name == broker.broker_name && it.perm & PERM_WRITE == 0;
            broker.enable_acting_master && broker.master().is_some() && queues.iter().any(is_closed)
        })
    }

    #[cfg(test)]
    pub(crate) fn broker(&self, name: &str) -> Option<&BrokerData> {
        self.broker_datas.iter().find(|broker| broker.broker_name == name)
    }

    /// The queues that a group shares out, sorted. As in Java, those without a master count too.
    pub(crate) fn readable_queues(&self, topic: &str) -> Vec<MessageQueue> {
        if self.is_static() {
            return self.logical_queues(topic);
        }
        let readable = self.queue_datas.iter().filter(|data| data.perm & PERM_READ != 0);
        list_queues(topic, readable.map(|data| (data.broker_name.as_str(), data.read_queue_nums)))
    }

    pub(crate) fn readable_brokers(&self) -> impl Iterator<Item = &str> {
        let readable = |data: &&QueueData| data.perm & PERM_READ != 0 && data.read_queue_nums > 0;
        self.queue_datas.iter().filter(readable).map(|data| data.broker_name.as_str())
    }

    /// The queues that take sends, sorted. Of a static topic it gives all, so that no key moves.
    pub(crate) fn writable_queues(&self, topic: &str) -> Vec<MessageQueue> {
        if self.is_static() {
            return self.logical_queues(topic);
        }
        if let Some(fixed) = self.order_topic_conf.as_deref().filter(|text| !text.is_empty()) {
            let counts = fixed.split(';').filter_map(|entry| {
                let (broker, count) = entry.split_once(':')?;
                Some((broker, count.parse().ok()?))
            });
            return list_queues(topic, counts);
        }
        let with_master: BTreeSet<_> = (self.broker_datas.iter())
            .filter_map(|broker| broker.master().and(Some(&broker.broker_name)))
            .collect();
        let writable = (self.queue_datas.iter())
            .filter(|data| data.perm & PERM_WRITE != 0 && with_master.contains(&data.broker_name));
        list_queues(topic, writable.map(|data| (data.broker_name.as_str(), data.write_queue_nums)))
    }

    /// Whether this is a 5.x static topic, whose queues move between brokers under made-up names.
    pub(crate) fn is_static(&self) -> bool {
        self.topic_queue_mapping_by_broker.as_ref().is_some_and(|mapping| !mapping.is_empty())
    }
}

fn list_queues<'a>(topic: &str, counts: impl Iterator<Item = (&'a str, i32)>) -> Vec<MessageQueue> {
    let topic = Arc::<str>::from(topic);
    // Ordered first, so that a cut falls in the same place for every member.
    let counts: BTreeMap<_, _> = counts.collect();
    let mut queues = Vec::new();
    for (broker, count) in counts {
        let broker = Arc::<str>::from(broker);
        let ids = (0..u32::try_from(count).unwrap_or(0)).take(MAX_QUEUES - queues.len());
        queues.extend(ids.map(|id| MessageQueue::new(Arc::clone(&topic), Arc::clone(&broker), id)));
    }
    queues.sort();
    queues
}

impl PartialEq for TopicRoute {
    fn eq(&self, other: &Self) -> bool {
        fn same_set<T: Ord>(ours: &[T], theirs: &[T]) -> bool {
            BTreeSet::from_iter(ours) == BTreeSet::from_iter(theirs)
        }
        same_set(&self.broker_datas, &other.broker_datas)
            && same_set(&self.queue_datas, &other.queue_datas)
            && self.order_topic_conf == other.order_topic_conf
            && self.mappings().eq(other.mappings())
    }
}

impl Eq for TopicRoute {}
