//! The connections on which the proxy passes requests on to one broker.
//!
//! The proxy drops a reply while more than 64 KiB wait to be written to its socket. So replies
//! with messages do not share a socket with others: each pull has one to itself. Long polls are too
//! many for that, and are checked after a burst.
//!
//! The proxy also reports a broker's failure under an id of its own, which names no request of
//! ours. Only the connection shows which broker it means, so no two brokers share one.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::client::connection::Connection;
use crate::client::error::Cause;
use crate::client::requests::{PullReply, PullStatus};
use crate::client::{Client, RequestError, State};
use crate::protocol::{Frame, response};

/// A socket that was backed up takes replies again when it has this much left to write.
pub(in crate::client) const BACKED_UP: usize = 32 * 1024;
/// How many pulls can be under way to one broker.
const PULL_CONNECTIONS: u8 = 8;
/// The longest that a dropped reply to a long poll delays its queue.
const LONG_POLL_CHECK: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::client) struct Channel {
    pub broker: Arc<str>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::client) enum Purpose {
    /// Requests whose replies are small.
    Requests,
    LongPolls,
    /// One pull at a time.
    Pulls(u8),
}

/// What the proxy says if it has had no answer from the broker.
pub(in crate::client) fn failure_in(reply: &Frame) -> Option<Cause> {
    let remark = reply.remark.as_deref().filter(|_| reply.is_response())?;
    let is_lost = match reply.code {
        response::SYSTEM_ERROR if remark.starts_with("wait response on the channel") => {
            return Some(Cause::TimedOut(Duration::ZERO));
        }
        response::SYSTEM_ERROR => {
            remark.starts_with("connect to ") || remark.starts_with("send request to ")
        }
        // The proxy finds a broker by the route of the topic that has the broker's name.
        response::TOPIC_NOT_EXIST => remark.contains("No topic route info"),
        _ => false,
    };
    is_lost.then(|| Cause::behind_proxy(remark))
}

impl Client {
    /// The connection for requests of this `purpose` to `broker`, whose route gives `address`.
    pub(in crate::client) fn connection_for(
        &self,
        broker: &str,
        address: &Arc<str>,
        purpose: Purpose,
    ) -> Arc<Connection> {
        if !self.is_behind_proxy() {
            return self.connection(address);
        }
        let key = (address.clone(), Channel { broker: broker.into(), purpose });
        let mut state = self.state();
        if let Some(connection) = state.proxy.connections.get(&key) {
            return connection.clone();
        }
        let patience = self.plan().request_timeout;
        let connection = Arc::new(Connection::new(address.clone(), Some(key.1.clone()), patience));
        state.proxy.connections.insert(key, connection.clone());
        drop(state);
        self.drive(connection)
    }

    /// The connection for a pull that the broker answers at once. More are opened only when needed.
    pub(in crate::client) fn pull_connection(
        &self,
        broker: &str,
        address: &Arc<str>,
    ) -> Arc<Connection> {
        let mut least_busy = self.connection_for(broker, address, Purpose::Pulls(0));
        for number in 1..PULL_CONNECTIONS {
            if !self.is_behind_proxy() || least_busy.unanswered() == 0 {
                break;
            }
            let other = self.connection_for(broker, address, Purpose::Pulls(number));
            least_busy = std::cmp::min_by_key(least_busy, other, |it| it.unanswered());
        }
        least_busy
    }
}

/// Runs beside a long poll. If its reply may have been dropped, `pull_now` stands in for it.
pub(in crate::client) async fn find_dropped_reply<F>(
    connection: &Connection,
    pull_now: impl Fn() -> F,
) -> Result<PullReply, RequestError>
where
    F: Future<Output = Result<PullReply, RequestError>>,
{
    let sent = Instant::now();
    loop {
        sleep(LONG_POLL_CHECK).await;
        if connection.last_burst() < Some(sent) {
            continue;
        }
        // Every idle queue waits here, so the rare pull is kept out of this future.
        let reply = Box::pin(pull_now()).await?;
        // A long poll goes on while its filter matches nothing up to the queue's end.
        let is_empty =
            matches!(reply.status, PullStatus::NoNewMessage | PullStatus::NoMatchedMessage);
        if !is_empty || reply.next < reply.max {
            return Ok(reply);
        }
    }
}

impl State {
    pub(in crate::client) fn channels_to<'a>(
        &'a self,
        broker: &'a str,
    ) -> impl Iterator<Item = &'a Arc<Connection>> {
        let all = self.proxy.connections.iter();
        all.filter(move |((_, channel), _)| *channel.broker == *broker).map(|(_, it)| it)
    }

    /// Takes in how a request has ended that the proxy was to pass on.
    pub(in crate::client) fn note_passed_on(
        &mut self,
        channel: &Channel,
        reply: &Result<Frame, Cause>,
    ) {
        match reply {
            // The proxy has refused it by itself.
            Ok(reply) if reply.code == response::NOT_SUPPORTED => {}
            Ok(_) if self.proxy.lost.remove(&channel.broker).is_some() => {
                self.count_change_of(&channel.broker);
            }
            Err(Cause::BehindProxy(_)) => self.note_lost(channel),
            Err(Cause::TimedOut(_)) if channel.purpose == Purpose::Requests => {
                self.note_lost(channel);
            }
            Ok(_) | Err(_) => {}
        }
    }

    /// A failed broker may have lost its locks and its log, as if a connection to it had broken.
    ///
    /// Gives the broker's other connections, which have to end too.
    pub(in crate::client) fn channel_ended(
        &mut self,
        ended: &Connection,
        channel: &Channel,
        cause: &Cause,
    ) -> Vec<Arc<Connection>> {
        let is_current = |it: &Arc<Connection>| std::ptr::eq(&**it, ended);
        let key = (ended.address.clone(), channel.clone());
        let was_current = self.proxy.connections.get(&key).is_some_and(is_current);
        if was_current {
            self.proxy.connections.remove(&key);
        }
        // The proxy closes a connection that is idle, which says nothing about the broker.
        if !was_current || !(matches!(cause, Cause::BehindProxy(_)) || cause.is_timeout()) {
            return Vec::new();
        }
        self.note_lost(channel);
        self.count_change_of(&channel.broker);
        self.tell_disconnected(&channel.broker);
        let others = self.proxy.connections.extract_if(.., |key, _| key.1.broker == channel.broker);
        others.map(|(_, connection)| connection).collect()
    }

    fn note_lost(&mut self, channel: &Channel) {
        self.proxy.lost.entry(channel.broker.clone()).or_insert_with(Instant::now);
    }

    fn count_change_of(&mut self, broker: &str) {
        self.brokers.entry(broker.to_owned()).and_modify(|it| it.connection_changes += 1);
    }
}
