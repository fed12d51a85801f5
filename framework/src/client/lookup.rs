//! Questions about a queue's log, and about the clock that its store times come from.

#[cfg(feature = "cli")]
mod index;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, UNIX_EPOCH};

use rocketmq_actors_syntax::TagExpression;
use serde::Deserialize;
use tokio::time::Instant;

use super::requests::about;
use super::routes::Role;
use super::traffic::Load;
use super::{Client, PullRequest, PullStatus, RequestError};
use crate::message;
use crate::protocol::{Frame, Subscription, request, response};
use crate::{Message, MessageQueue};

const CLOCK_LIFE: Duration = Duration::from_secs(60);
/// A broker that fails this often in a row is taken to be unable to tell the time.
const CLOCK_ATTEMPTS: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct ClockReading {
    millis: Option<u64>,
    asked: Instant,
    answered: Instant,
}

/// What a queue holds at one offset.
pub(crate) struct Lookup {
    /// From the queue's oldest message to its end.
    pub bounds: Range<u64>,
    pub from_master: bool,
    /// A later message if compaction has removed that one, and `None` if none can be read.
    pub message: Option<Message>,
    /// The broker has not looked, and reports an operator's reset to this offset instead.
    pub reset: Option<u64>,
}

impl Client {
    /// It needs no right beyond those of consuming.
    pub async fn look_up(
        &self,
        group: &str,
        queue: &MessageQueue,
        offset: u64,
    ) -> Result<Lookup, RequestError> {
        let subscription = &Subscription::tags(queue.topic(), &TagExpression::All, 0);
        let request =
            PullRequest { group, queue, offset, count: 1, hold: None, subscription, broker_id: 0 };
        let reply = self.pull_in_turn(request, Load::UrgentPull).await?;
        let mut messages = message::decode(reply.body, queue, &self.decoding(group)).messages;
        message::cut_at_misplaced(&mut messages, offset..reply.next);
        Ok(Lookup {
            bounds: reply.min..reply.max,
            from_master: reply.from_master,
            message: messages.into_iter().find(|it| it.offset() >= offset && it.is_readable()),
            reset: (reply.status == PullStatus::OffsetReset).then_some(reply.next),
        })
    }

    /// When the queue's oldest message was stored, if the master can and will say.
    ///
    /// The reply is tiny, whatever the size of the messages.
    pub async fn earliest_store_time(&self, queue: &MessageQueue) -> Option<i64> {
        // Brokers answer for the wrong queue of a static topic.
        let broker = Some(queue.broker()).filter(|_| !queue.is_logical())?;
        let address = self.locate(broker, Role::Master).await.ok()?.address;
        if self.state().is_unreachable(&address) || self.state().hides_store_times.contains(broker)
        {
            return None;
        }
        let request = about(request::EARLIEST_STORE_TIME, queue);
        let reply = self.call_broker(broker, Role::Master, request).await.ok()?.success();
        if reply.as_ref().is_err_and(RequestError::is_forbidden) {
            // A broker logs each denial.
            self.state().hides_store_times.insert(broker.to_owned());
        }
        reply.ok()?.field("timestamp").ok().filter(|millis| *millis > 0)
    }

    /// Whether the queue is known to have a message at `offset` that was stored by this time.
    ///
    /// The reply is tiny, whatever the size of the messages.
    pub async fn was_stored_by(&self, queue: &MessageQueue, offset: u64, millis: u64) -> bool {
        if self.state().hides_store_times.contains(queue.broker()) {
            return false;
        }
        let later = self.search_offset(queue, UNIX_EPOCH + Duration::from_millis(millis + 1)).await;
        if later.as_ref().is_err_and(RequestError::is_denied) {
            self.state().hides_store_times.insert(queue.broker().to_owned());
        }
        later.is_ok_and(|first| first > offset)
    }

    /// The epoch milliseconds between which the broker's clock is now. `None` if it will not say.
    ///
    /// A 5.x broker goes through all its timers for the answer, so that is shared and kept.
    pub async fn broker_clock(&self, broker: &str) -> Result<Option<Range<u64>>, RequestError> {
        let kept = self.state().clocks.entry(broker.to_owned()).or_default().clone();
        let mut kept = kept.lock().await;
        let reading = match kept.filter(|it| it.answered.elapsed() < CLOCK_LIFE) {
            Some(reading) => reading,
            None => *kept.insert(self.read_clock(broker).await?),
        };
        let since = |instant: Instant| instant.elapsed().as_millis() as u64;
        // A broker tells the time in whole seconds.
        let range = |millis| millis + since(reading.answered)..millis + 1000 + since(reading.asked);
        Ok(reading.millis.map(range))
    }

    async fn read_clock(&self, broker: &str) -> Result<ClockReading, RequestError> {
        #[derive(Deserialize)]
        struct RuntimeInfo {
            table: BTreeMap<String, Option<String>>,
        }

        let connection = self.broker_connection(broker, Role::Master).await?;
        let (mut asked, mut table) = (Instant::now(), BTreeMap::new());
        for _ in 0..CLOCK_ATTEMPTS {
            asked = Instant::now();
            let request = Frame::request(request::RUNTIME_INFO);
            let patience = self.plan().request_timeout * 3;
            match self.call(&connection, request, Load::Light, patience).await?.success() {
                Ok(reply) => table = reply.body::<RuntimeInfo>()?.table,
                Err(error) if error.code() == Some(response::SYSTEM_BUSY) => return Err(error),
                Err(error) if !error.is_forbidden() => continue,
                Err(_) => {}
            }
            break;
        }
        let text = |name| table.get(name)?.as_deref();
        let millis =
            text("bootTimestamp").zip(text("runtime")).and_then(|(boot, up)| clock(boot, up));
        Ok(ClockReading { millis, asked, answered: Instant::now() })
    }
}

/// `uptime` reads `[ 1,234 days, 5 hours, 6 minutes, 7 seconds ]`, in the broker's locale.
fn clock(boot_millis: &str, uptime: &str) -> Option<u64> {
    let mut seconds = 0;
    let mut rest = uptime;
    for (unit, length) in [("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1)] {
        let (count, after) = rest.split_once(unit)?;
        let count: u32 = count.replace(|it: char| !it.is_ascii_digit(), "").parse().ok()?;
        (seconds, rest) = (seconds + u64::from(count) * length, after);
    }
    Some(boot_millis.parse::<u64>().ok().filter(|millis| *millis < 1 << 50)? + seconds * 1000)
}

/// The first of `offsets` that is not early, or their end. Each offset below an early one counts
/// as early too.
pub(crate) async fn bisect<E>(
    mut offsets: Range<u64>,
    mut is_early: impl AsyncFnMut(u64) -> Result<bool, E>,
) -> Result<u64, E> {
    while !offsets.is_empty() {
        let middle = offsets.start.midpoint(offsets.end);
        if is_early(middle).await? {
            offsets.start = middle + 1;
        } else {
            offsets.end = middle;
        }
    }
    Ok(offsets.start)
}

#[cfg(test)]
mod tests {
    use super::clock;

    #[test]
    fn a_brokers_clock_is_its_boot_time_plus_its_uptime() {
        assert_eq!(clock("500", "[ 0 days, 1 hours, 2 minutes, 3 seconds ]"), Some(3_723_500));
        assert_eq!(
            clock("0", "[ 1,000 days, 0 hours, 0 minutes, 0 seconds ]"),
            Some(864 * 100_000_000)
        );
        assert_eq!(clock("0", "a while"), None);
    }
}
