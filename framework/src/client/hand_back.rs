//! Hands a message back to the brokers, for a later delivery or as a dead letter.
//!
//! Both are done by sending a [`copy`]. RocketMQ's send-back request is of no use: it names the
//! message by a number that the broker does not check, may pick a queue that nobody reads, and
//! waits for neither disk nor replica. [`targets`] lists where a copy may go, an [`outlet`] knows
//! the state of one such broker, and [`delay`] finds how that broker can make the copy wait.

pub(super) mod copy;
mod delay;
mod outlet;
pub(super) mod targets;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use self::copy::{Extent, Letter};
pub(super) use self::outlet::rolled_back_probe;
use self::outlet::{Outlet, Unconfirmed};
use self::targets::Target;
use super::Client;
use super::error::{Failure, RequestError};
use crate::Message;
use crate::message::Wait;
use crate::outcome::{LONGEST_DELAY, Purpose};
use crate::protocol::{response, retry_topic};

/// The seconds that a forwarded message waits, by how often it has been forwarded before.
const FORWARD_DELAYS: [u64; 6] = [1, 1, 5, 10, 30, 60];
/// How long a copy may stay unconfirmed before another broker is given one too.
const CONFIRMATION_PATIENCE: Duration = Duration::from_secs(5);
/// A dead letter is reduced once working brokers have failed on it this often.
const MOST_REFUSALS: u32 = 5;

/// What a client knows of the places that take copies.
#[derive(Default)]
pub(super) struct Outlets {
    /// By topic and broker name.
    outlets: BTreeMap<(String, String), Arc<Outlet>>,
    /// For each retry topic, when its route was last fetched for a copy.
    fetched: BTreeMap<String, Arc<tokio::sync::Mutex<Option<Instant>>>>,
}

/// One message on its way back. It may be finished only after an offer has succeeded.
pub(crate) struct HandBack<'a> {
    client: &'a Client,
    group: &'a str,
    message: &'a Message,
    /// Why its call has failed. A retry carries that along.
    pub error: Option<&'a str>,
    /// Copies that are stored, but not yet as safely as the broker is set to store them.
    unconfirmed: Vec<Unconfirmed>,
    extent: Extent,
    refusals: u32,
}

impl Client {
    pub fn hand_back<'a>(&'a self, group: &'a str, message: &'a Message) -> HandBack<'a> {
        let (unconfirmed, extent) = (Vec::new(), Extent::Whole);
        HandBack { client: self, group, message, error: None, unconfirmed, extent, refusals: 0 }
    }

    /// Tries once to have the message delivered again after `delay`, as its next attempt.
    pub async fn retry_after(
        &self,
        group: &str,
        message: &Message,
        delay: Duration,
    ) -> Result<(), RequestError> {
        self.hand_back(group, message).offer(&Purpose::Retry(delay.min(LONGEST_DELAY))).await
    }

    /// When the retry or the message that waits in a broker's `delayed` copy is due.
    #[cfg(feature = "cli")]
    pub async fn due_time(&self, delayed: &Message) -> Option<std::time::SystemTime> {
        use crate::protocol::{Frame, SCHEDULE_TOPIC, request};

        let (start, delay) = if delayed.stored_topic() == SCHEDULE_TOPIC {
            let (request, role) =
                (Frame::request(request::BROKER_CONFIG), super::routes::Role::Any);
            let reply = self.call_broker(delayed.queue().broker(), role, request).await.ok()?;
            let delays = delay::Delays::new(&reply.frame, &self.plan().delay_levels);
            (delayed.stored_at(), *delays.levels.get(delayed.queue().id() as usize)?)
        } else {
            let millis = delayed.property("TIMER_OUT_MS")?.parse().ok()?;
            (std::time::UNIX_EPOCH, Duration::from_millis(millis))
        };
        let wait = delayed.property(Wait::PROPERTY);
        let wait = wait.and_then(|text| Wait::parse(text, delayed.reconsume_times()));
        start.checked_add(delay.checked_add(wait.unwrap_or_default().remaining)?)
    }

    /// Whether `broker` is sure to keep a send to the group's retry topic out of the dead letters.
    #[cfg(feature = "cli")]
    pub async fn holds_no_locks(&self, group: &str, broker: &str) -> bool {
        let target = Target { topic: retry_topic(group), broker: broker.to_owned(), queue: 0 };
        self.outlet(group, &target).is_unlocked(self).await
    }

    /// Tries once to move the message to the group's dead-letter topic.
    pub async fn dead_letter(
        &self,
        group: &str,
        message: &Message,
        reason: &str,
    ) -> Result<(), RequestError> {
        self.hand_back(group, message).offer(&Purpose::DeadLetter(reason.to_owned())).await
    }
}

impl HandBack<'_> {
    /// Whether a copy will be delivered although no offer has succeeded, unless a broker fails.
    pub fn is_stored(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    /// What the dead letter lacks of the message, if anything.
    pub fn reduction(&self) -> Option<&'static str> {
        self.extent.loss()
    }

    /// Offers a copy to each broker in turn, until one has stored it safely.
    pub async fn offer(&mut self, purpose: &Purpose) -> Result<(), RequestError> {
        if self.unconfirmed.iter().any(Unconfirmed::is_confirmed) {
            return Ok(());
        }
        self.unconfirmed.retain(Unconfirmed::may_yet_be_confirmed);
        if let Some(last) = self.unconfirmed.last()
            && last.since.elapsed() < CONFIRMATION_PATIENCE
        {
            return Err(last.error.clone());
        }
        loop {
            let Err(error) = self.offer_to_each(purpose).await else { return Ok(()) };
            let is_hopeless = error.is_unfit() || self.refusals >= MOST_REFUSALS;
            match (purpose, self.extent.smaller()) {
                (Purpose::DeadLetter(_), Some(smaller)) if is_hopeless && !self.is_stored() => {
                    (self.extent, self.refusals) = (smaller, 0);
                }
                _ => return Err(error),
            }
        }
    }

    async fn offer_to_each(&mut self, purpose: &Purpose) -> Result<(), RequestError> {
        let Self { client, group, message, .. } = *self;
        let mut failure = None::<RequestError>;
        for target in client.targets(group, message, purpose).await {
            let outlet = client.outlet(group, &target);
            let was_working = outlet.is_working();
            let error = match self.offer_to(&outlet, &target, purpose).await {
                Ok(None) => return Ok(()),
                Ok(Some(unconfirmed)) => {
                    return Err(self.unconfirmed.push_mut(unconfirmed).error.clone());
                }
                Err(error) => error,
            };
            self.refusals += u32::from(was_working && error.code() == Some(response::SYSTEM_ERROR));
            if failure.is_none() || error.is_unfit() {
                failure = Some(error);
            }
        }
        Err(failure.unwrap_or_else(|| RequestError::new(Failure::NoRetryQueue(retry_topic(group)))))
    }

    async fn offer_to(
        &self,
        outlet: &Arc<Outlet>,
        target: &Target,
        purpose: &Purpose,
    ) -> Result<Option<Unconfirmed>, RequestError> {
        let Self { client, group, message, extent, .. } = *self;
        outlet.check()?;
        let Wait { remaining, forwards } = message.wait();
        let attempt = message.attempt();
        let (delay, count, forwards) = match purpose {
            Purpose::Retry(delay) => (*delay, attempt, 0),
            Purpose::Postpone(delay) => (*delay, attempt - 1, forwards),
            Purpose::Forward => {
                let seconds = FORWARD_DELAYS[(forwards as usize).min(FORWARD_DELAYS.len() - 1)];
                let delay = Duration::from_secs(seconds).max(remaining);
                (delay, attempt - 1, forwards.saturating_add(1))
            }
            Purpose::DeadLetter(reason) => {
                let member = client.is_broadcasting(group).then(|| client.id());
                let letter = copy::dead_letter(group, message, &Letter { reason, member, extent })?;
                return outlet.send(client, target.queue, &letter).await;
            }
        };
        // A copy that spends no attempt keeps the error that it came with.
        let error = self.error.or(message.last_error().filter(|_| count < attempt));
        let copy = copy::retry(group, message, count, error)?;
        outlet.send_delayed(client, target.queue, copy, Wait { remaining: delay, forwards }).await
    }
}
