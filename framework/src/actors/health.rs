//! Collects a group's status from its actors, and judges its health.

use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Group;
use super::control::Wish;
use super::process_queue::Command;
use super::rebalance::Survey;
use crate::status::{GroupState, GroupStatus, rough};

/// Added to every deadline before a loop that has missed it counts as hung.
pub(super) const MARGIN: Duration = Duration::from_secs(30);

pub(crate) struct Health {
    pub status: GroupStatus,
    /// Nothing hangs that a restart would mend.
    pub is_live: bool,
}

impl Group {
    pub async fn health(&self) -> Health {
        let ask = |address: &actix::Addr<_>| {
            let (answer, report) = oneshot::channel();
            address.do_send(Command::Report(answer));
            report
        };
        let reports: Vec<_> = self.queues.borrow().values().map(ask).collect();
        let survey = self.rebalance.borrow().as_ref().map(|address| address.send(Survey));
        let (mut warnings, waiting) =
            OptionFuture::from(survey).await.and_then(Result::ok).unwrap_or_default();
        let (mut queues, hangs): (Vec<_>, Vec<_>) =
            join_all(reports).await.into_iter().flatten().unzip();
        queues.extend(waiting);
        queues.sort_by(|left, right| left.queue.cmp(&right.queue));
        queues.dedup_by(|left, right| left.queue == right.queue);

        let (now, state) = (Instant::now(), self.state());
        let mut hangs: Vec<_> = hangs.into_iter().flatten().chain(self.pool.hang(now)).collect();
        let silence = now - self.rebalanced_at.get();
        if state != GroupState::Out && silence > self.plan().rebalance_interval * 3 + MARGIN {
            hangs.push(format!("the rebalance has not run for {}", rough(silence)));
        }
        warnings
            .extend(self.join_trouble.borrow().summary(now).map(|it| format!("cannot join: {it}")));
        warnings.extend(self.peers.warnings());
        warnings.extend(self.router.warnings());
        let concurrency = self.pool.with(|scheduler| scheduler.concurrency());
        self.meters.concurrency.set(concurrency as f64);
        self.meters.warnings.set(warnings.len() as f64);
        self.meters
            .waiting_queues
            .set(queues.iter().filter(|queue| queue.end.is_none()).count() as f64);
        let (name, is_live) = (self.name().to_owned(), hangs.is_empty());
        let problems = hangs.into_iter().chain(self.obstacle(state)).collect();
        Health {
            status: GroupStatus { name, state, concurrency, problems, warnings, queues },
            is_live,
        }
    }

    fn state(&self) -> GroupState {
        let presence = *self.presence.borrow();
        match *self.wish.borrow() {
            _ if presence.is_in && self.is_leaving() => GroupState::Draining,
            Wish::Out | Wish::End => GroupState::Out,
            Wish::In if !presence.has_joined => GroupState::Joining,
            Wish::In if self.pauses.borrow().is_whole() => GroupState::Paused,
            Wish::In => GroupState::Running,
        }
    }

    fn obstacle(&self, state: GroupState) -> Option<String> {
        match *self.wish.borrow() {
            Wish::End => return Some("it is shutting down".to_owned()),
            Wish::Out => return None,
            Wish::In if state == GroupState::Joining => {
                return Some("it has not joined yet".to_owned());
            }
            Wish::In => {}
        }
        let outages: Option<Vec<_>> = self.brokers().iter().map(|name| self.outage(name)).collect();
        let name_servers = || self.client.name_servers_lost().map(|since| self.since(since));
        (outages?.into_iter().reduce(|all, next| format!("{all}; {next}")))
            .or_else(|| Some(format!("no name server has answered {}", name_servers()?)))
    }

    pub(super) fn outage(&self, broker: &str) -> Option<String> {
        let since = self.since(self.client.broker_lost(broker)?);
        Some(format!("broker {broker:?} is unreachable {since}"))
    }

    fn since(&self, instant: Instant) -> String {
        let time = self.client.environment().now() - instant.elapsed();
        format!("since {} ({})", humantime::format_rfc3339_seconds(time), rough(instant.elapsed()))
    }
}
