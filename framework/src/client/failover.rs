//! Follows a broker to its new master.
//!
//! Nobody announces a failover, and a frozen master gives no error. So while a master that has
//! replicas fails, refuses or is silent, the name servers are asked for its route at a fast pace.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::error::Cause;
use super::traffic::Load;
use super::{Client, State};
use crate::protocol::{Frame, response};

/// A request that waits this long puts its master in doubt.
const SILENCE: Duration = Duration::from_millis(500);
/// A doubt lasts this long after its latest cause.
const DOUBT: Duration = Duration::from_secs(5);
/// A failover that has not come after this long is awaited at the slow pace.
const ELECTION: Duration = Duration::from_secs(60);
const FAST_PACE: Duration = Duration::from_millis(250);
const SLOW_PACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Failover {
    /// By broker name, the latest master. It stays while the route names none.
    masters: BTreeMap<String, Arc<str>>,
    /// By broker name.
    doubts: BTreeMap<String, Doubt>,
    has_doubts: Arc<Notify>,
}

struct Doubt {
    since: Instant,
    latest: Instant,
    until: Instant,
}

impl Failover {
    /// Whether the broker's master has given cause for doubt just now.
    pub fn is_in_doubt(&self, broker: &str) -> bool {
        self.doubts.get(broker).is_some_and(|doubt| doubt.latest.elapsed() < 2 * SILENCE)
    }

    fn doubt(&mut self, broker: &str, lasting: Duration) {
        let now = Instant::now();
        let doubt = self.doubts.entry(broker.to_owned()).or_insert(Doubt {
            since: now,
            latest: now,
            until: now,
        });
        (doubt.latest, doubt.until) = (now, doubt.until.max(now + lasting));
        self.has_doubts.notify_one();
    }
}

impl Client {
    /// Waits for an `exchange` with the server at `address`, and notes any sign of a failover.
    pub(super) async fn watch_for_failover(
        &self,
        address: &str,
        load: Load,
        mut exchange: Pin<&mut impl Future<Output = Result<Frame, Cause>>>,
    ) -> Result<Frame, Cause> {
        let reply = match load {
            // These can wait long on a healthy broker. The check for a pause stands in for them.
            Load::LongPoll(_) | Load::Pull(_) => exchange.await,
            _ => loop {
                match timeout(SILENCE, exchange.as_mut()).await {
                    Ok(reply) => break reply,
                    Err(_) => self.doubt_master(address),
                }
            },
        };
        // A master that has become a replica answers with one of these.
        let refusals = [response::SYSTEM_BUSY, response::SERVICE_NOT_AVAILABLE];
        if reply.as_ref().map_or(true, |reply| refusals.contains(&reply.code)) {
            self.doubt_master(address);
        }
        reply
    }

    fn doubt_master(&self, address: &str) {
        if self.is_behind_proxy() {
            return;
        }
        let State { brokers, failover, .. } = &mut *self.state();
        for (name, broker) in brokers {
            if broker.master().is_some_and(|it| **it == *address) && broker.replicas().count() > 0 {
                failover.doubt(name, DOUBT);
            }
        }
    }

    /// To be called when addresses have changed. It ends what still waits for a former master.
    pub(super) fn note_masters(&self) {
        // The proxy follows the masters itself, and its address stands for all of them.
        if self.is_behind_proxy() {
            return;
        }
        let State { brokers, failover, connections, name_servers, .. } = &mut *self.state();
        for (name, broker) in &*brokers {
            let Some(master) = broker.master() else {
                failover.doubt(name, ELECTION);
                continue;
            };
            let former = failover.masters.insert(name.clone(), master.clone());
            let Some(former) = former.filter(|former| former != master) else { continue };
            failover.doubts.remove(name);
            tracing::info!(broker = name, ?master, ?former, "the broker has a new master");
            let mut others = brokers.iter().filter(|(other, _)| *other != name);
            let is_shared = others.any(|(_, other)| other.addresses().any(|it| *it == former))
                || name_servers.iter().any(|it| **it == *former);
            if let Some(connection) = connections.get(&former).filter(|_| !is_shared) {
                let cause = io::Error::other("the server is no longer the broker's master");
                connection.end(&Cause::Lost(cause.into()));
            }
        }
    }

    /// Fetches routes for as long as a master is in doubt.
    pub(super) async fn await_failovers(&self) {
        let has_doubts = self.state().failover.has_doubts.clone();
        loop {
            has_doubts.notified().await;
            let mut next = self.state().doubted_routes();
            while let Some((topics, pace)) = next {
                // The usual polling reports a failure.
                join_all(topics.iter().map(|topic| self.fetch_route(topic))).await;
                sleep(pace).await;
                next = self.state().doubted_routes();
            }
        }
    }
}

impl State {
    /// One topic of each broker in doubt, since any route tells its addresses, and the pace.
    fn doubted_routes(&mut self) -> Option<(BTreeSet<String>, Duration)> {
        let now = Instant::now();
        self.failover.doubts.retain(|_, doubt| now < doubt.until);
        let latest = self.failover.doubts.values().map(|doubt| doubt.since).max()?;
        let topic_on = |broker: &String| {
            let topics = self.topics.iter();
            let held = topics.filter(|(name, _)| self.brokers_of(name).any(|it| it == broker));
            held.max_by_key(|(_, topic)| topic.exists).map(|(name, _)| name.clone())
        };
        let topics = self.failover.doubts.keys().filter_map(topic_on).collect();
        Some((topics, if now - latest < ELECTION { FAST_PACE } else { SLOW_PACE }))
    }
}
