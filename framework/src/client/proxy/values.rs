//! Stands in for the name servers' table of keys and values, which the proxy does not show.
//!
//! A value about a topic is stored on each of its brokers, as offsets of a group that has the
//! name of the table's namespace. `docs/offsets.md` describes the format.

use futures::future::{join_all, try_join_all};

use crate::MessageQueue;
use crate::client::{Client, RequestError};

const VERSION: u64 = 1;
const FIRST_QUEUE: u32 = 1_000_000;
const BYTES_IN_A_NUMBER: usize = 7;
const LONGEST_VALUE: usize = u16::MAX as usize;

impl Client {
    /// The copy on each of the topic's brokers that answers. Fails if all of them do.
    pub(in crate::client) async fn get_from_brokers(
        &self,
        namespace: &str,
        topic: &str,
    ) -> Result<Vec<Option<String>>, RequestError> {
        let brokers = self.answering_brokers(topic);
        let copies = join_all(brokers.iter().map(|at| self.load(namespace, topic, at))).await;
        let denial = copies.iter().filter_map(|it| it.as_ref().err()).find(|it| it.is_denied());
        if let Some(error) = denial
            && self.state().proxy.hidden_values.insert(topic.to_owned())
            && brokers.len() > 1
        {
            tracing::warn!(
                topic,
                %error,
                "cannot use the record of the order keys' queues; a producer that starts while a \
                 broker is down may move keys"
            );
        }
        match copies.iter().all(|copy| copy.as_ref().is_err_and(|error| !error.is_denied())) {
            true => copies.into_iter().collect(),
            false => Ok(copies.into_iter().flatten().collect()),
        }
    }

    /// Fails unless one of the topic's brokers has stored it.
    pub(in crate::client) async fn put_on_brokers(
        &self,
        namespace: &str,
        topic: &str,
        value: &str,
    ) -> Result<bool, RequestError> {
        let brokers = self.answering_brokers(topic);
        let saves = brokers.iter().map(|at| self.save(namespace, topic, at, value.as_bytes()));
        let saved = join_all(saves).await.into_iter().reduce(Result::or);
        saved.transpose().map(|saved| saved.is_some())
    }

    fn answering_brokers(&self, topic: &str) -> Vec<String> {
        let state = self.state();
        let is_hidden = state.proxy.hidden_values.contains(topic);
        let brokers = state.brokers_of(topic).filter(|it| state.proxy.lost_since(it).is_none());
        brokers.filter(|_| !is_hidden).map(str::to_owned).collect()
    }

    /// A value whose writing was cut short reads as none.
    async fn load(
        &self,
        group: &str,
        topic: &str,
        broker: &str,
    ) -> Result<Option<String>, RequestError> {
        let load = async |index| {
            let number = self.query_offset(group, &place(topic, broker, index)).await?;
            Ok::<_, RequestError>(number.filter(|number| number >> 60 == VERSION))
        };
        let Some(head) = load(0).await? else { return Ok(None) };
        let length = (head >> 32) as usize & LONGEST_VALUE;
        let parts = try_join_all((1..=length.div_ceil(BYTES_IN_A_NUMBER)).map(load)).await?;
        let bytes_of = |part: u64| part.to_le_bytes().into_iter().take(BYTES_IN_A_NUMBER);
        let value = Vec::from_iter(parts.into_iter().flatten().flat_map(bytes_of).take(length));
        let is_whole = crc32fast::hash(&value) == head as u32;
        Ok(String::from_utf8(value).ok().filter(|_| is_whole))
    }

    async fn save(
        &self,
        group: &str,
        topic: &str,
        broker: &str,
        value: &[u8],
    ) -> Result<(), RequestError> {
        // A broker stores offsets only for a group that it has, and creates one for a pull.
        self.look_up(group, &MessageQueue::new(topic, broker, 0), 1 << 62).await.ok();
        let head = ((value.len() & LONGEST_VALUE) as u64) << 32 | u64::from(crc32fast::hash(value));
        let number = |bytes: &[u8]| bytes.iter().rfold(0, |all, byte| all << 8 | u64::from(*byte));
        let numbers = [head].into_iter().chain(value.chunks(BYTES_IN_A_NUMBER).map(number));
        let save = async |(index, number): (usize, u64)| {
            self.commit_offset(group, &place(topic, broker, index), VERSION << 60 | number).await
        };
        try_join_all(numbers.enumerate().map(save)).await.map(drop)
    }
}

fn place(topic: &str, broker: &str, index: usize) -> MessageQueue {
    MessageQueue::new(topic, broker, FIRST_QUEUE + index as u32)
}
