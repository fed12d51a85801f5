//! Finds the moment of a group's start by one broker's clock. Any error makes it earlier.

use futures::future::{OptionFuture, try_join_all};

use super::{Part, StartPositions, StartRecord};
use crate::client::RequestError;

/// How far two brokers' clocks are taken to differ where they will not tell the time.
const CLOCK_DIFFERENCE_MILLIS: u64 = 60_000;

impl StartPositions {
    /// The earliest moment that this process or a broker knows of.
    ///
    /// `known` are the topic's records by broker, and `heard` the brokers that answer now.
    pub(super) async fn moment(
        &self,
        part: &Part<'_>,
        known: &[(String, StartRecord)],
        heard: &[Part<'_>],
    ) -> Result<u64, RequestError> {
        let is_own = self.founded.borrow().contains(part.topic);
        let noted = self.record(part).filter(StartRecord::is_timed);
        let mut moments = Vec::from_iter(noted.map(|record| record.millis));
        if is_own {
            moments.push(self.own_start(part).await?);
        }
        // A start that was applied elsewhere is the group's, whatever was noted here in doubt.
        let counts = |it: &StartRecord| it.is_applied || (it.is_timed() && noted.is_none());
        let is_heard = |broker: &str| {
            self.client.has_master(broker) && heard.iter().any(|part| part.broker == broker)
        };
        let others = known.iter().filter(|(broker, it)| broker != part.broker && counts(it));
        let best =
            others.max_by_key(|(broker, it)| (it.is_applied, it.is_timed(), is_heard(broker)));
        if let Some((broker, start)) = best {
            let moment =
                start.is_timed().then(|| self.translate(start.millis, broker, part.broker));
            match OptionFuture::from(moment).await {
                Some(Ok(moment)) => moments.push(moment),
                _ if is_own => {}
                Some(Err(error)) if is_heard(broker) => return Err(error),
                // Nobody can tell the moment, and a broker that is gone may never return.
                _ => moments.clear(),
            }
        }
        Ok(moments.into_iter().min().unwrap_or_default().max(StartRecord::UNTIMED.millis))
    }

    /// When this process started.
    pub(super) async fn own_start(&self, part: &Part<'_>) -> Result<u64, RequestError> {
        let now = match self.client.broker_clock(part.broker).await? {
            Some(now) => now.start,
            None => self.newest_store_time(part).await?,
        };
        Ok(now.saturating_sub(self.began.elapsed().as_millis() as u64 + 1))
    }

    /// Turns a time by the clock of the broker `from` into one by the clock of `to`.
    async fn translate(&self, millis: u64, from: &str, to: &str) -> Result<u64, RequestError> {
        let to = self.client.broker_clock(to).await?;
        Ok(match to.zip(self.client.broker_clock(from).await?) {
            Some((to, from)) => to.start.saturating_sub(from.end.saturating_sub(millis)),
            None => millis.saturating_sub(CLOCK_DIFFERENCE_MILLIS),
        })
    }

    /// A time that the broker's clock has surely reached.
    async fn newest_store_time(&self, part: &Part<'_>) -> Result<u64, RequestError> {
        let newest = async |queue| {
            let last = self.bounds(queue).await?.end.saturating_sub(1);
            self.store_time(queue, last).await
        };
        let times = try_join_all(part.queues.iter().map(newest)).await?;
        Ok(times.into_iter().flatten().max().unwrap_or_default())
    }
}
