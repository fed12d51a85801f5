//! One broker as a place for one group's copies.
//!
//! A failure closes the outlet, so that no further message waits for that broker or leaves a copy
//! of unknown fate there. A probe that nobody will be delivered then finds out when it works again.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::copy::NO_LIMIT;
use super::delay::{Delay, Delays};
use super::targets::Target;
use crate::MessageQueue;
use crate::client::Client;
use crate::client::calls::Reply;
use crate::client::connection::Connection;
use crate::client::error::{Failure, RequestError};
use crate::client::polling::RECOVERY;
use crate::client::requests::about;
use crate::client::routes::Role;
use crate::client::send::{Payload, Sender};
use crate::message::Wait;
use crate::protocol::{Frame, properties, request, response, sys_flag};

/// Probing stops when no message has wanted the outlet, or every probe was refused, for this long.
const PROBE_FOR: Duration = Duration::from_secs(30);
/// How long a broker is offered no retries after it has shown that the group holds locks.
const LOCKED_FOR: Duration = Duration::from_secs(2);
/// How long the probe for locks waits in the broker's timer.
const PROBE_TIMER: Duration = Duration::from_secs(1);

pub(super) struct Outlet {
    group: String,
    topic: String,
    broker: String,
    state: Mutex<State>,
    /// Held while the broker is asked something, so that waiting messages share the answer.
    asking: tokio::sync::Mutex<()>,
}

struct State {
    /// Why it is closed.
    failure: Option<RequestError>,
    /// Counts failures, so that a probe does not vouch for what went wrong after it was sent.
    failures: u64,
    /// The last send, of a copy or a probe, was stored safely.
    is_working: bool,
    wanted_at: Instant,
    locked_until: Option<Instant>,
    session: Option<Arc<Session>>,
}

/// What holds only for one connection, since the broker may have restarted before the next.
struct Session {
    connection: Arc<Connection>,
    facts: Mutex<Facts>,
}

#[derive(Default)]
struct Facts {
    delays: Option<Delays>,
    /// The last delayed send showed that the group holds no locks.
    is_unlocked: bool,
    sends: u64,
    /// The number of the latest send that was stored safely. A broker has one log, so all that it
    /// had stored before that send is safe too.
    safe_send: u64,
}

/// A copy that a broker has stored, but not flushed or replicated in time.
pub(super) struct Unconfirmed {
    pub since: Instant,
    pub error: RequestError,
    outlet: Arc<Outlet>,
    session: Arc<Session>,
    /// The session's count of sends when the reply came.
    sends: u64,
}

impl Unconfirmed {
    pub fn is_confirmed(&self) -> bool {
        self.session.facts.lock().safe_send > self.sends
    }

    /// An outlet that opens without confirming it has a new connection, and may have lost it.
    pub fn may_yet_be_confirmed(&self) -> bool {
        self.outlet.check().is_err() || self.is_confirmed()
    }
}

impl Client {
    pub(super) fn outlet(&self, group: &str, Target { topic, broker, .. }: &Target) -> Arc<Outlet> {
        let new = || Outlet {
            group: group.to_owned(),
            topic: topic.clone(),
            broker: broker.clone(),
            state: Mutex::new(State {
                failure: None,
                failures: 0,
                is_working: false,
                wanted_at: Instant::now(),
                locked_until: None,
                session: None,
            }),
            asking: tokio::sync::Mutex::default(),
        };
        let key = (topic.clone(), broker.clone());
        self.state().outlets.outlets.entry(key).or_insert_with(|| Arc::new(new())).clone()
    }
}

impl Outlet {
    /// Fails while the outlet is closed.
    pub fn check(&self) -> Result<(), RequestError> {
        let mut state = self.state.lock();
        state.wanted_at = Instant::now();
        state.failure.clone().map_or(Ok(()), Err)
    }

    pub fn is_working(&self) -> bool {
        self.state.lock().is_working
    }

    pub async fn send(
        self: &Arc<Self>,
        client: &Client,
        queue: u32,
        copy: &Payload,
    ) -> Result<Option<Unconfirmed>, RequestError> {
        let send = async {
            let session = self.session(client).await?;
            let reply = self.exchange(client, &session, queue, copy).await?;
            Ok(self.unconfirmed(client, session, &reply))
        };
        send.await.inspect_err(|error| self.note_failure(client, error))
    }

    /// Sends a copy that is delivered to a handler only after all of `wait.remaining`.
    pub async fn send_delayed(
        self: &Arc<Self>,
        client: &Client,
        queue: u32,
        mut copy: Payload,
        wait: Wait,
    ) -> Result<Option<Unconfirmed>, RequestError> {
        let (bare, count) = (copy.properties.len(), copy.reconsume.unwrap_or_default().0);
        let send = async {
            loop {
                let session = self.session(client).await?;
                let delays = self.prepare(client, &session, wait.remaining).await?;
                let (delay, remaining) = delays.choose(wait.remaining);
                let rest = Wait { remaining, ..wait }.encode(count);
                copy.properties.truncate(bare);
                copy.properties += &delays.encode(delay);
                copy.properties += &properties::encode([(Wait::PROPERTY, rest)]);
                let reply = self.exchange(client, &session, queue, &copy).await;
                if let Some(reply) = self.learn(&session, delay, reply)? {
                    return Ok(self.unconfirmed(client, session, &reply));
                }
            }
        };
        send.await.inspect_err(|error| self.note_failure(client, error))
    }

    /// Whether a probe has shown that the group holds no locks on the broker.
    #[cfg(feature = "cli")]
    pub async fn is_unlocked(self: &Arc<Self>, client: &Client) -> bool {
        let Ok(session) = self.session(client).await else { return false };
        self.prepare(client, &session, PROBE_TIMER).await.is_ok()
            && session.facts.lock().is_unlocked
    }

    async fn session(&self, client: &Client) -> Result<Arc<Session>, RequestError> {
        let connection = client.broker_connection(&self.broker, Role::Master).await?;
        let session = &mut self.state.lock().session;
        session.take_if(|session| !Arc::ptr_eq(&session.connection, &connection));
        let new = || Arc::new(Session { connection, facts: Mutex::default() });
        Ok(session.get_or_insert_with(new).clone())
    }

    /// Finds out how the broker can delay a copy, and that it would not give this one up.
    async fn prepare(
        self: &Arc<Self>,
        client: &Client,
        session: &Session,
        wanted: Duration,
    ) -> Result<Delays, RequestError> {
        let _asking = self.asking.lock().await;
        let ask = async {
            self.check()?;
            if self.state.lock().locked_until.is_some_and(|until| Instant::now() < until) {
                return Err(self.locked());
            }
            loop {
                let (delays, is_unlocked) = {
                    let facts = session.facts.lock();
                    (facts.delays.clone(), facts.is_unlocked)
                };
                let Some(delays) = delays else {
                    let request = match client.is_behind_proxy() {
                        // Any reply of the broker tells at least its version.
                        true => about(request::QUERY_OFFSET, &self.queue(0))
                            .with("consumerGroup", &self.group),
                        false => Frame::request(request::BROKER_CONFIG),
                    };
                    let reply = client.call_on(&session.connection, request).await?;
                    if reply.frame.code == response::SYSTEM_BUSY {
                        return Err(reply.refusal());
                    }
                    let delays = Delays::new(&reply.frame, &client.plan().delay_levels);
                    session.facts.lock().delays = Some(delays);
                    continue;
                };
                if is_unlocked || matches!(delays.choose(wanted).0, Delay::Level(_)) {
                    return Ok(delays);
                }
                // A timed copy would show the locks only by becoming a dead letter. The order to
                // cancel a timer takes the same way, and is never delivered.
                let (delay, mut cancel) = (Delay::Timer(PROBE_TIMER), probe());
                cancel.properties = delays.encode(delay)
                    + &properties::encode([(properties::TIMER_DEL_UNIQKEY, "RMQA_PROBE")]);
                self.learn(session, delay, self.exchange(client, session, 0, &cancel).await)?;
            }
        };
        ask.await.inspect_err(|error| self.note_failure(client, error))
    }

    /// Takes in the reply to a delayed send. `None` asks for another, with what has been learnt.
    fn learn(
        &self,
        session: &Session,
        delay: Delay,
        reply: Result<Reply, RequestError>,
    ) -> Result<Option<Reply>, RequestError> {
        let mut facts = session.facts.lock();
        let is_off = reply.as_ref().is_err_and(|it| it.says("timer message is not enabled"));
        let is_too_long = reply.as_ref().is_err_and(|it| it.says("timer message illegal"));
        // A broker offers to recall any timed message but a retry.
        let is_given_up = reply.as_ref().is_ok_and(|it| it.frame.field("recallHandle").is_some());
        match (delay, &mut facts.delays) {
            (Delay::Timer(_), Some(delays)) if is_off => delays.forget_timer(),
            (Delay::Timer(length), Some(delays)) if is_too_long => delays.shorten_timer(length),
            _ if is_off || is_too_long || is_given_up => {
                facts.is_unlocked = false;
                drop(facts);
                self.state.lock().locked_until = Some(Instant::now() + LOCKED_FOR);
                return Err(self.locked());
            }
            _ => {
                facts.is_unlocked |= reply.is_ok();
                return reply.map(Some);
            }
        }
        Ok(None)
    }

    fn queue(&self, id: u32) -> MessageQueue {
        MessageQueue::new(&*self.topic, &*self.broker, id)
    }

    fn locked(&self) -> RequestError {
        RequestError::new(Failure::Locked {
            group: self.group.clone(),
            broker: self.broker.clone(),
        })
    }

    /// `Ok` if the broker has stored it, safely or not.
    async fn exchange(
        &self,
        client: &Client,
        session: &Session,
        queue: u32,
        payload: &Payload,
    ) -> Result<Reply, RequestError> {
        let number = {
            let mut facts = session.facts.lock();
            facts.sends += 1;
            facts.sends
        };
        let sender = Sender { group: &self.group, new_topic_queues: 1 };
        let reply =
            client.send_on(&session.connection, sender, &self.queue(queue), payload).await?;
        if reply.frame.code == response::SUCCESS {
            self.state.lock().is_working = true;
            let mut facts = session.facts.lock();
            facts.safe_send = facts.safe_send.max(number);
        }
        Ok(reply)
    }

    fn unconfirmed(
        self: &Arc<Self>,
        client: &Client,
        session: Arc<Session>,
        reply: &Reply,
    ) -> Option<Unconfirmed> {
        let error = self.safety(reply).err()?;
        let sends = session.facts.lock().sends;
        self.note_failure(client, &error);
        Some(Unconfirmed { since: Instant::now(), error, outlet: self.clone(), session, sends })
    }

    fn safety(&self, reply: &Reply) -> Result<(), RequestError> {
        match reply.frame.code {
            response::SUCCESS => Ok(()),
            code => Err(RequestError::new(Failure::NotSafe { broker: self.broker.clone(), code })),
        }
    }

    /// Closes the outlet, unless the failure says nothing about the broker's health.
    fn note_failure(self: &Arc<Self>, client: &Client, error: &RequestError) {
        if error.is_unfit() || error.is_locked() {
            return;
        }
        let mut state = self.state.lock();
        (state.failures, state.is_working) = (state.failures + 1, false);
        if state.failure.replace(error.clone()).is_none() {
            drop(state);
            client.spawn(self.clone().probe_until_open(client.weak()));
        }
    }

    async fn probe_until_open(self: Arc<Self>, client: Client) {
        let rolled_back = rolled_back_probe();
        let (mut backoff, mut refused_since) = (RECOVERY, None);
        loop {
            sleep(backoff.fail()).await;
            let failures = self.state.lock().failures;
            let send = async {
                let session = self.session(&client).await?;
                self.safety(&self.exchange(&client, &session, 0, &rolled_back).await?)
            };
            let result = send.await;
            // A refused copy is not stored, so trying one is harmless. It may be the probe that
            // this server does not take.
            let is_refused = result.as_ref().is_err_and(|error| error.code().is_some());
            refused_since = is_refused.then(|| refused_since.unwrap_or_else(Instant::now));
            let mut state = self.state.lock();
            let since = refused_since.map_or(state.wanted_at, |since| since.min(state.wanted_at));
            if (result.is_ok() && state.failures == failures) || since.elapsed() >= PROBE_FOR {
                state.failure = None;
                return;
            }
            if let Err(error) = result {
                (state.failure, state.is_working) = (Some(error), false);
            }
        }
    }
}

/// A send to a retry topic that the broker logs, but puts in no queue.
pub(in crate::client) fn rolled_back_probe() -> Payload {
    Payload { sys_flag: sys_flag::ROLLED_BACK, ..probe() }
}

fn probe() -> Payload {
    Payload { body: "probe".into(), reconsume: Some((0, NO_LIMIT)), ..Payload::default() }
}
