//! The statements by which rows are claimed, held and deleted. Each commits by itself.

use std::collections::HashMap;
use std::time::Duration;

use rocketmq_actors::exactly_once::OutboxMessage;

use super::choice::{Candidate, ROWS_A_LANE};
use crate::backend::{Backend, Dialect, Statement, repeated};
use crate::store::{Store, millis};

/// After this long, the rows of a process that has died or frozen are taken over.
const CLAIM: Duration = Duration::from_secs(5);
/// More than several relays hold at once, so that each finds rows of its own.
const ROWS_A_SCAN: usize = 1500;
pub const MOST_RETRIES: usize = 100;
const LANES_A_SWEEP: usize = 500;

/// A row's id and its message's. A database that has failed over can use a row's id again.
pub type RowName = (i64, String);

/// A row that this relay has claimed.
pub struct Claimed {
    pub id: i64,
    pub failures: i64,
    pub message: OutboxMessage,
}

/// What a failed send makes of its row.
#[derive(PartialEq, Eq, Hash)]
pub struct Failure {
    pub error: String,
    pub is_set_aside: bool,
    pub retry_after: Duration,
}

/// The outbox's table, for the relay that marks its claims with `token`.
pub struct Table<'a, DB: Backend> {
    pub store: &'a Store<DB>,
    pub token: i64,
}

impl<DB: Backend> Table<'_, DB> {
    /// The first rows that are not held, in their order.
    pub async fn scan(&self) -> sqlx::Result<Vec<Candidate>> {
        self.candidates("outbox_ready", &format!("is_held = 0 ORDER BY id LIMIT {ROWS_A_SCAN}"))
            .await
    }

    /// Failed rows whose next try is due, and which are the first held rows of their lanes.
    pub async fn scan_retries(&self) -> sqlx::Result<Vec<Candidate>> {
        let (now, first_held) = (DB::DIALECT.now(), self.first_held());
        let condition = format!(
            "retry_ms <= {now} AND claimed_until_ms <= {now} AND id = {first_held} \
             ORDER BY retry_ms LIMIT {MOST_RETRIES}"
        );
        self.candidates("outbox_retry", &condition).await
    }

    /// One statement sees the rows and what is held before them, since that changes at any moment.
    async fn candidates(&self, index: &str, condition: &str) -> sqlx::Result<Vec<Candidate>> {
        let (outbox, index) = (self.store.names.outbox(), self.use_index(index));
        let (now, first_held) = (DB::DIALECT.now(), self.first_held());
        let sql = format!(
            "SELECT id, lane, size, claimed_until_ms - {now}, {first_held} AS first_held \
             FROM {outbox} o {index} WHERE {condition}"
        );
        let candidate = |row| {
            Ok(Candidate {
                id: DB::number(row, 0)?,
                lane: DB::number(row, 1)?,
                size: DB::number(row, 2)?.try_into().unwrap_or(0),
                is_claimed: DB::number(row, 3)? > 0,
                first_held: DB::integer(row, 4)?,
            })
        };
        self.store.connections.run(Statement::new(sql)).await?.rows.iter().map(candidate).collect()
    }

    fn first_held(&self) -> String {
        format!("({} LIMIT 1)", self.held_rows("o.lane", ""))
    }

    /// Selects the ids of a lane's held rows, in their order.
    fn held_rows(&self, lane: &str, more: &str) -> String {
        let (outbox, index) = (self.store.names.outbox(), self.use_index("outbox_held"));
        let in_lane = match DB::DIALECT {
            // With `=`, the planner may walk the primary key through all the other lanes.
            Dialect::Postgres => format!("h.lane BETWEEN {lane} AND {lane} ORDER BY h.lane, h.id"),
            Dialect::MySql | Dialect::Sqlite => format!("h.lane = {lane} ORDER BY h.id"),
        };
        format!("SELECT h.id FROM {outbox} h {index} WHERE h.is_held = 1 AND {more} {in_lane}")
    }

    fn use_index(&self, name: &str) -> String {
        DB::DIALECT.use_index(&self.store.names.quoted(name))
    }

    /// Gives the rows that it has won, by id.
    pub async fn claim(&self, ids: &[i64]) -> sqlx::Result<HashMap<i64, Claimed>> {
        let (now, claim) = (DB::DIALECT.now(), millis(CLAIM));
        let change = format!("claimed_by = ?, claimed_until_ms = {now} + {claim}");
        let update = self.update(&change, &format!("claimed_until_ms <= {now} AND"), ids);
        self.run_on(update.bind(self.token), ids).await?;
        let select = Statement::new(format!(
            "SELECT id, failures, message_id, topic, headers, body FROM {} {} \
             WHERE claimed_by = ? AND id IN ({})",
            self.store.names.outbox(),
            DB::DIALECT.use_index("PRIMARY"),
            repeated("?", ids.len())
        ));
        let claimed = |row| {
            let (id, topic, headers) = (DB::text(row, 2)?, DB::text(row, 3)?, DB::text(row, 4)?);
            let message = OutboxMessage { id, topic, headers, body: DB::bytes(row, 5)?.into() };
            let (id, failures) = (DB::number(row, 0)?, DB::number(row, 1)?);
            Ok((id, Claimed { id, failures, message }))
        };
        self.run_on(select.bind(self.token), ids).await?.iter().map(claimed).collect()
    }

    pub async fn unclaim(&self, ids: &[i64]) -> sqlx::Result<()> {
        let update =
            self.update("claimed_by = NULL, claimed_until_ms = 0", "claimed_by = ? AND", ids);
        self.run_on(update.bind(self.token), ids).await.map(drop)
    }

    pub async fn delete(&self, rows: &[RowName]) -> sqlx::Result<()> {
        let (ids, message_ids): (Vec<_>, Vec<_>) = rows.iter().cloned().unzip();
        let list = repeated("?", ids.len());
        let delete = DB::DIALECT.delete_by_key(&self.store.names.outbox());
        let sql = format!("{delete} WHERE message_id IN ({list}) AND id IN ({list})");
        self.run_on(Statement::new(sql).bind_all(message_ids), &ids).await.map(drop)
    }

    /// It needs no claim: a send to a silent broker fails only after another relay has taken over.
    pub async fn fail(&self, rows: &[RowName], failure: &Failure) -> sqlx::Result<()> {
        let (ids, message_ids): (Vec<_>, Vec<_>) = rows.iter().cloned().unzip();
        let change = format!(
            "is_held = 1, failures = failures + 1, claimed_by = NULL, claimed_until_ms = 0, \
             last_error = ?, is_set_aside = ?, retry_ms = {} + ?",
            DB::DIALECT.now()
        );
        let Failure { error, is_set_aside, retry_after } = failure;
        let condition = format!("message_id IN ({}) AND", repeated("?", ids.len()));
        let update = self.update(&change, &condition, &ids).bind(error.clone());
        let update = update.bind_all([i64::from(*is_set_aside), millis(*retry_after)]);
        self.run_on(update.bind_all(message_ids), &ids).await.map(drop)
    }

    pub async fn hold(&self, ids: &[i64]) -> sqlx::Result<()> {
        self.run_on(self.update("is_held = 1", "", ids), ids).await.map(drop)
    }

    /// Releases the next held rows of each lane. A scan holds again those that were not yet due.
    ///
    /// A long lane goes in steps, so that it does not fill the scan and hide the others.
    pub async fn release(&self, lanes: &[i64]) -> sqlx::Result<()> {
        let mut ids = Vec::new();
        for &lane in lanes {
            let sql = self.held_rows("?", "h.retry_ms IS NULL AND");
            let values = vec![lane; sql.matches('?').count()];
            let next = Statement::new(format!("{sql} LIMIT {ROWS_A_LANE}")).bind_all(values);
            for row in self.store.connections.run(next).await?.rows {
                ids.push(DB::number(&row, 0)?);
            }
        }
        for ids in ids.chunks(ROWS_A_SCAN) {
            self.run_on(self.update("is_held = 0", "retry_ms IS NULL AND", ids), ids).await?;
        }
        Ok(())
    }

    /// The lanes whose held rows wait for nothing, as after an operator has deleted the first.
    pub async fn lanes_to_release(&self) -> sqlx::Result<Vec<i64>> {
        let sql = format!(
            "SELECT lane FROM {} WHERE is_held = 1 GROUP BY lane \
             HAVING min(id) = min(CASE WHEN retry_ms IS NULL THEN id END) LIMIT {LANES_A_SWEEP}",
            self.store.names.outbox()
        );
        let rows = self.store.connections.run(Statement::new(sql)).await?.rows;
        rows.iter().map(|row| DB::number(row, 0)).collect()
    }

    fn update(&self, change: &str, condition: &str, ids: &[i64]) -> Statement {
        let (outbox, index) = (self.store.names.outbox(), DB::DIALECT.use_index("PRIMARY"));
        let list = repeated("?", ids.len());
        Statement::new(format!(
            "UPDATE {outbox} {index} SET {change} WHERE {condition} id IN ({list})"
        ))
    }

    /// Binds `ids` last, and does nothing if there are none.
    async fn run_on(&self, statement: Statement, ids: &[i64]) -> sqlx::Result<Vec<DB::Row>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.store.connections.run(statement.bind_all(ids.iter().copied())).await?.rows)
    }
}
