//! Messages that wait in a table between their commit and their send.
//!
//! The messages that must keep their order form a lane. A row is sent only after the earlier rows
//! of its lane, and is deleted once a broker has it. That rule alone keeps the order: claims only
//! save repeats, so a process that freezes and goes on with an old claim does no harm.
//!
//! A row that has failed is *held*, and so are the later rows of its lane. Held rows are not in the
//! index that is read for new work, so a million of them do not slow the other lanes.

mod choice;
mod relay;
mod rows;
mod status;

use rocketmq_actors::Outgoing;
use rocketmq_actors::exactly_once::OutboxMessage;
use sha2::{Digest, Sha256};

pub use self::relay::Relay;
pub use self::status::{Report, keep_watch, measure};
use crate::PublishError;
use crate::backend::{Backend, Statement, repeated};
use crate::store::Store;

/// About what a producer and a broker add to a message before its size is checked.
const OVERHEAD: usize = 512;
const ROWS_A_WRITE: usize = 500;
/// MariaDB takes 16 MiB in one packet by default.
const BYTES_A_WRITE: usize = 4 << 20;

struct NewRow {
    message: OutboxMessage,
    lane: i64,
    size: usize,
}

/// Writes the messages in their order, or none if one is invalid. Gives their ids.
pub async fn publish<DB: Backend>(
    store: &Store<DB>,
    connection: &mut DB::Connection,
    messages: Vec<Outgoing>,
) -> Result<Vec<String>, PublishError> {
    let is_one = messages.len() == 1;
    let rows = messages.into_iter().enumerate().map(|(index, message)| {
        let located = |text| if is_one { text } else { format!("at index {index}: {text}") };
        checked(store, message).map_err(|text| PublishError::Invalid(located(text)))
    });
    let rows: Vec<_> = rows.collect::<Result<_, _>>()?;
    let mut rest = &rows[..];
    while !rest.is_empty() {
        let mut bytes = 0;
        let fitting = rest.iter().take(ROWS_A_WRITE).take_while(|row| {
            bytes += row.size;
            bytes <= BYTES_A_WRITE
        });
        let (first, others) = rest.split_at(fitting.count().max(1));
        DB::run(connection, insertion(store, first)).await?;
        rest = others;
    }
    Ok(rows.into_iter().map(|row| row.message.id).collect())
}

fn checked<DB: Backend>(store: &Store<DB>, message: Outgoing) -> Result<NewRow, String> {
    let limits = store.limits.read().clone();
    let (message, lane) = OutboxMessage::new(message, &limits).map_err(|it| it.to_string())?;
    let (size, limit) =
        (message.body.len() + message.headers.len() + OVERHEAD, store.max_message_size);
    if size > limit {
        return Err(format!(
            "the message takes about {size} bytes, and a broker takes {limit}; send less, or raise \
             the brokers' `maxMessageSize` and `DatabaseBuilder::max_message_size`"
        ));
    }
    let lane = Sha256::digest(lane).first_chunk().copied().map_or(0, i64::from_be_bytes);
    Ok(NewRow { message, lane, size })
}

fn insertion<DB: Backend>(store: &Store<DB>, rows: &[NewRow]) -> Statement {
    let statement = Statement::new(format!(
        "INSERT INTO {} (message_id, topic, headers, body, size, lane, created_ms) VALUES {}",
        store.names.outbox(),
        repeated(&format!("(?, ?, ?, ?, ?, ?, {})", DB::DIALECT.now()), rows.len())
    ));
    rows.iter().fold(
        statement.kept(rows.len() == 1),
        |statement, NewRow { message, lane, size }| {
            let OutboxMessage { id, topic, headers, body } = message.clone();
            statement
                .bind_all([id, topic, headers])
                .bind(body.to_vec())
                .bind_all([*size as i64, *lane])
        },
    )
}
