//! What an outbox tells of itself: its status, its metrics and its log lines.

use std::time::Duration;

use metrics::{Counter, counter, describe_counter, describe_gauge, gauge};
use parking_lot::Mutex;
use rocketmq_actors::OutboxStatus;
use tokio::time::{Instant, sleep};

use super::rows::{Claimed, Failure, Table};
use crate::backend::{Backend, Statement};
use crate::store::Store;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// Counting a deep outbox takes long, so each of these many rows adds an interval to the pause.
const ROWS_AN_INTERVAL: u64 = 100_000;
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// That of the outbox in one app.
pub struct Report {
    table: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    measured: OutboxStatus,
    /// Why the relay and the watch cannot use the database.
    errors: [Option<String>; 2],
    /// When a failure of the database, a failed send and a row set aside were last logged.
    logged: [Option<Instant>; 3],
}

impl State {
    fn may_log(&mut self, kind: usize) -> bool {
        let is_due = self.logged[kind].is_none_or(|at| at.elapsed() >= LOG_INTERVAL);
        self.logged[kind] = if is_due { Some(Instant::now()) } else { self.logged[kind] };
        is_due
    }
}

impl Report {
    pub fn new(table: String) -> Self {
        Self { table, state: Mutex::default() }
    }

    pub fn status(&self) -> OutboxStatus {
        let state = self.state.lock();
        let mut status = state.measured.clone();
        status.name.clone_from(&self.table);
        if let Some(error) = state.errors.iter().flatten().next() {
            status.reason = Some(format!("cannot use the database: {error:?}"));
        }
        status
    }

    pub(super) fn relay_round(&self, error: Option<&sqlx::Error>) {
        self.used_database(0, error);
    }

    fn used_database(&self, user: usize, error: Option<&sqlx::Error>) {
        let mut state = self.state.lock();
        state.errors[user] = error.map(ToString::to_string);
        if let Some(error) = error
            && state.may_log(0)
        {
            let (table, reason) = (&self.table, error.to_string());
            tracing::warn!(table, reason, "the outbox cannot use its database");
        }
    }

    pub(super) fn sent(&self, count: usize) {
        self.sends("sent").increment(count as u64);
    }

    pub(super) fn failed(&self, row: &Claimed, failure: &Failure) {
        self.sends(if failure.is_set_aside { "refused" } else { "failed" }).increment(1);
        if !self.state.lock().may_log(1 + usize::from(failure.is_set_aside)) {
            return;
        }
        let (table, id, topic, reason) =
            (&self.table, &row.message.id, &row.message.topic, &failure.error);
        if failure.is_set_aside {
            let what = "a message of the outbox is refused, and set aside";
            tracing::error!(table, id, topic, reason, "{what}");
        } else {
            tracing::warn!(table, id, topic, reason, "a message of the outbox is not sent yet");
        }
    }

    fn sends(&self, result: &'static str) -> Counter {
        counter!("rocketmq_outbox_sends_total", "table" => self.table.clone(), "result" => result)
    }

    fn set_gauges(&self) {
        let state = self.state.lock();
        let OutboxStatus { depth, set_aside, age_seconds, .. } = state.measured;
        let is_up = state.errors.iter().all(Option::is_none);
        for (name, value) in [
            ("rocketmq_outbox_depth_messages", depth as f64),
            ("rocketmq_outbox_set_aside_messages", set_aside as f64),
            ("rocketmq_outbox_age_seconds", age_seconds),
            ("rocketmq_outbox_database_up", is_up.into()),
        ] {
            gauge!(name, "table" => self.table.clone()).set(value);
        }
    }
}

fn describe() {
    describe_gauge!("rocketmq_outbox_depth_messages", "Messages that wait in the outbox.");
    describe_gauge!("rocketmq_outbox_set_aside_messages", "Those that a broker refuses for good.");
    describe_gauge!("rocketmq_outbox_age_seconds", "How long the oldest of them has waited.");
    describe_gauge!("rocketmq_outbox_database_up", "1 while the outbox can use its database.");
    describe_counter!("rocketmq_outbox_sends_total", "Tries to send a row, by result.");
    describe_counter!("rocketmq_inbox_rows_removed_total", "Inbox rows whose retention was over.");
}

/// Keeps the report current, and releases rows that wait for nothing. It never returns.
pub async fn keep_watch<DB: Backend>(store: &Store<DB>, report: &Report) {
    describe();
    let table = Table { store, token: 0 };
    loop {
        let watched = async {
            let measured = measure(store).await?;
            let is_empty = measured.depth == 0;
            report.state.lock().measured = measured;
            if is_empty { Ok(()) } else { table.release(&table.lanes_to_release().await?).await }
        };
        let error = watched.await.err();
        report.used_database(1, error.as_ref());
        report.set_gauges();
        let intervals = 1 + (report.state.lock().measured.depth / ROWS_AN_INTERVAL).min(14);
        sleep(WATCH_INTERVAL * intervals as u32).await;
    }
}

pub async fn measure<DB: Backend>(store: &Store<DB>) -> sqlx::Result<OutboxStatus> {
    let (outbox, now) = (store.names.outbox(), DB::DIALECT.now());
    let counts = store.connections.run(Statement::new(format!(
        "SELECT count(*), count(CASE WHEN is_set_aside = 1 THEN 1 END), count(retry_ms), \
         {now} - min(created_ms) FROM {outbox}"
    )));
    let counts = counts.await?.rows.pop().ok_or(sqlx::Error::RowNotFound)?;
    let count = |column| DB::number(&counts, column).map(|it| it.max(0).cast_unsigned());
    let (mut status, failed) = (OutboxStatus::default(), count(2)?);
    status.name = store.names.plain("outbox");
    (status.depth, status.set_aside) = (count(0)?, count(1)?);
    status.age_seconds = count(3)? as f64 / 1000.0;
    if failed > 0 {
        let first = store.connections.run(Statement::new(format!(
            "SELECT message_id, topic, last_error FROM {outbox} \
             WHERE retry_ms IS NOT NULL AND last_error IS NOT NULL \
             ORDER BY is_set_aside DESC, id LIMIT 1"
        )));
        if let Some(row) = first.await?.rows.pop() {
            let (id, topic, error) = (DB::text(&row, 0)?, DB::text(&row, 1)?, DB::text(&row, 2)?);
            let error = error.replace(char::is_control, " ");
            let (state, count) = match status.set_aside {
                0 => ("is not sent yet", failed),
                count => ("is refused and set aside", count),
            };
            let others =
                if count > 1 { format!(", like {} more", count - 1) } else { String::new() };
            status.reason = Some(format!(
                "message {id:?} for topic {topic:?} {state}{others}, and holds up any later ones of its key: {error}"
            ));
        }
    }
    Ok(status)
}
