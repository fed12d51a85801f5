//! The task that takes rows from the outbox to the brokers.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, FusedFuture};
use rocketmq_actors::SendError;
use rocketmq_actors::exactly_once::OutboxSender;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::choice::{Room, Run, choose};
use super::rows::{Claimed, Failure, MOST_RETRIES, RowName, Table};
use super::status::Report;
use crate::backend::Backend;
use crate::store::{Store, random_token};

const ROOM: Room = Room { rows: 400, bytes: 16 << 20 };
/// A send that takes this long waits for a silent broker, and gives its room to other lanes.
const SLOW_SEND: Duration = Duration::from_secs(1);
/// How often it looks for retries, and for rows that no commit of this process has announced.
const POLL: Duration = Duration::from_millis(250);
/// Busy handlers would otherwise have each of their rows claimed and deleted by itself.
const LEAST_ROUND: Duration = Duration::from_millis(4);
/// After a publish in a transaction of the user's, it looks for the commit at least this often.
const EXPECTANT_POLL: Duration = Duration::from_millis(50);
const EXPECT_FOR: Duration = Duration::from_secs(60);
/// After the database has failed.
const PAUSE: Duration = Duration::from_millis(500);
/// At a stop it claims rows for this long. Other processes may keep adding more.
const LAST_CLAIMS: Duration = Duration::from_millis(1500);

/// A run of rows on its way.
struct Sending {
    rows: usize,
    bytes: usize,
    is_retry: bool,
    since: Instant,
}

/// A run of rows whose send has ended.
struct Attempt {
    run: Run,
    rows: Vec<Claimed>,
    result: Result<(), (usize, SendError)>,
}

/// What the table has yet to learn. It is kept until the database has taken it.
#[derive(Default)]
struct Changes {
    sent: Vec<RowName>,
    failed: HashMap<Failure, Vec<RowName>>,
    unsent: Vec<i64>,
    lanes_to_release: Vec<i64>,
}

pub struct Relay<'a, DB: Backend> {
    table: Table<'a, DB>,
    sender: OutboxSender,
    report: &'a Report,
    sends: JoinSet<Attempt>,
    /// By lane.
    sending: HashMap<i64, Sending>,
    changes: Changes,
    next_retries: Instant,
}

impl<'a, DB: Backend> Relay<'a, DB> {
    pub fn new(store: &'a Store<DB>, sender: OutboxSender, report: &'a Report) -> Self {
        let (table, next_retries) = (Table { store, token: random_token() }, Instant::now());
        let (sends, sending, changes) = Default::default();
        Self { table, sender, report, sends, sending, changes, next_retries }
    }

    /// Sends until `stop` ends, and then what is left.
    pub async fn run(mut self, stop: BoxFuture<'static, ()>) {
        let (mut stop, mut published) = (stop.fuse(), self.table.store.published.subscribe());
        let mut last_claim = None;
        loop {
            let (expected, started) = (*published.borrow_and_update(), Instant::now());
            let round = self.round(last_claim.is_none_or(|last| started < last)).await;
            self.report.relay_round(round.as_ref().err());
            if stop.is_terminated() && self.sends.is_empty() && !matches!(round, Ok(true)) {
                return;
            }
            let pause = match expected.map(|since| since.elapsed()) {
                _ if matches!(round, Ok(true)) => Duration::ZERO,
                Some(waited) if waited < EXPECT_FOR => (waited / 4).min(EXPECTANT_POLL),
                _ => POLL,
            };
            tokio::select! {
                biased;
                () = &mut stop, if last_claim.is_none() => last_claim = Some(Instant::now() + LAST_CLAIMS),
                () = sleep(PAUSE), if round.is_err() => {}
                Some(attempt) = self.sends.join_next(), if round.is_ok() => self.conclude(attempt),
                _ = published.changed(), if round.is_ok() => {}
                () = sleep(pause), if round.is_ok() => {}
            }
            sleep_until(started + LEAST_ROUND).await;
        }
    }

    /// Stores what has become of earlier rows, and claims more. True if more work is waiting.
    async fn round(&mut self, may_claim: bool) -> sqlx::Result<bool> {
        while let Some(attempt) = self.sends.try_join_next() {
            self.conclude(attempt);
        }
        self.store_changes().await?;
        let room = self.room();
        // A scan is not worth its cost for a few rows.
        if !may_claim || room.rows < ROOM.rows / 2 || room.bytes == 0 {
            return Ok(false);
        }
        let mut scan = self.table.scan().await?;
        if self.next_retries <= Instant::now() {
            // They come first, but leave most of the room to the rows that have not failed.
            let mut retries = self.table.scan_retries().await?;
            let running = self.sending.values().filter(|it| it.is_retry).count();
            retries.truncate(MOST_RETRIES.saturating_sub(running));
            // Two scans are two moments, so a lane is judged by only one of them.
            let retried = HashSet::<i64>::from_iter(retries.iter().map(|row| row.lane));
            scan.retain(|row| !retried.contains(&row.lane));
            scan.splice(..0, retries);
            self.next_retries = Instant::now() + POLL;
        }
        let choice = choose(&scan, &self.sending.keys().copied().collect(), room);
        let ids = Vec::from_iter(choice.runs.iter().flat_map(|run| &run.ids).copied());
        let mut claimed = self.table.claim(&ids).await?;
        for run in choice.runs {
            // Another relay may have won a row, and what follows it must wait for that one.
            let rows = Vec::from_iter(run.ids.iter().map_while(|id| claimed.remove(id)));
            if !rows.is_empty() {
                self.send(run, rows);
            }
        }
        self.changes.unsent.extend(claimed.into_keys());
        self.table.hold(&choice.to_hold).await?;
        Ok(!choice.to_hold.is_empty() || !self.changes.unsent.is_empty())
    }

    fn room(&self) -> Room {
        self.sending.values().fold(ROOM, |room, Sending { rows, bytes, since, .. }| Room {
            rows: room.rows.saturating_sub(if since.elapsed() < SLOW_SEND { *rows } else { 0 }),
            bytes: room.bytes.saturating_sub(*bytes),
        })
    }

    fn send(&mut self, run: Run, rows: Vec<Claimed>) {
        let messages = Vec::from_iter(rows.iter().map(|row| row.message.clone()));
        let bytes = messages.iter().map(|it| it.body.len() + it.headers.len()).sum();
        let is_retry = rows.iter().any(|row| row.failures > 0);
        let sending = Sending { rows: rows.len(), bytes, is_retry, since: Instant::now() };
        self.sending.insert(run.lane, sending);
        let sender = self.sender.clone();
        self.sends
            .spawn(async move { Attempt { result: sender.send(&messages).await, run, rows } });
    }

    fn conclude(&mut self, attempt: Result<Attempt, tokio::task::JoinError>) {
        let Attempt { run, mut rows, result } = match attempt.map_err(|it| it.try_into_panic()) {
            Ok(attempt) => attempt,
            // That ends the task, so the app is no longer live, and the lane does not hang unseen.
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            Err(Err(_cancelled)) => return,
        };
        self.sending.remove(&run.lane);
        match result {
            Ok(()) => self.changes.lanes_to_release.extend(run.has_held_rows.then_some(run.lane)),
            Err((count, error)) => {
                let mut unsent = rows.drain(count.min(rows.len())..);
                if let Some(row) = unsent.next() {
                    let failure = failure(&error, row.failures);
                    self.report.failed(&row, &failure);
                    self.changes.failed.entry(failure).or_default().push((row.id, row.message.id));
                }
                self.changes.unsent.extend(unsent.map(|row| row.id));
            }
        }
        if rows.iter().any(|row| row.failures > 0) {
            // The brokers are back, so the other retries need not wait for the next poll.
            self.next_retries = Instant::now();
        }
        self.report.sent(rows.len());
        self.changes.sent.extend(rows.into_iter().map(|row| (row.id, row.message.id)));
    }

    async fn store_changes(&mut self) -> sqlx::Result<()> {
        let Changes { sent, failed, unsent, lanes_to_release } = &self.changes;
        self.table.delete(sent).await?;
        for (failure, rows) in failed {
            self.table.fail(rows, failure).await?;
        }
        self.table.unclaim(unsent).await?;
        self.table.release(lanes_to_release).await?;
        self.changes = Changes::default();
        Ok(())
    }
}

/// A row that is set aside is tried too, so that it goes by itself once the cause is mended.
fn failure(error: &SendError, earlier_failures: i64) -> Failure {
    let is_set_aside = error.is_permanent();
    let (first, longest) = if is_set_aside { (1000, 60_000) } else { (250, 5000) };
    let retry_after = Duration::from_millis(longest.min(first << earlier_failures.clamp(0, 10)));
    let error = error.to_string().replace(char::is_control, " ").chars().take(1000).collect();
    Failure { error, is_set_aside, retry_after }
}
