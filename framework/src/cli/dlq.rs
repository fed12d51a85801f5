//! `rmqa dlq`.
//!
//! A dead letter cannot be marked or deleted. But each replayed copy names its letter, so the retry
//! topic tells which have been replayed, whoever did it and wherever that was interrupted.

mod list;
mod replay;
mod selection;

use super::output::pattern;
use super::{Done, Session};
use crate::Message;
use crate::client::{DEAD_LETTER_REASON, DEAD_LETTER_REDUCED};
use crate::message::Origin;

#[derive(clap::Subcommand)]
pub(super) enum Dlq {
    /// Lists dead letters, each with its reason
    List(list::List),
    /// Delivers dead letters to their group again, with fresh attempts
    Replay(replay::Replay),
}

impl Dlq {
    pub async fn run(&self, session: &Session) -> Done {
        match self {
            Self::List(command) => command.run(session).await,
            Self::Replay(command) => command.run(session).await,
        }
    }
}

fn reason(letter: &Message) -> &str {
    letter.property(DEAD_LETTER_REASON).or(letter.defect()).unwrap_or("its consumer gave no reason")
}

/// The reason without the number of the last attempt.
fn error(letter: &Message) -> &str {
    let reason = reason(letter);
    let rest = reason.strip_prefix("gave up at attempt ").and_then(|rest| rest.split_once(": "));
    rest.map_or(reason, |(_, error)| error)
}

/// What is the same in all letters that have one cause.
fn cause(letter: &Message) -> String {
    pattern(error(letter))
}

fn origin(letter: &Message) -> Option<String> {
    Some(Origin::parse(letter.property(Origin::PROPERTY)?)?.to_string())
}

/// What a reduced letter lacks, and where to find that.
fn reduction(letter: &Message) -> Option<String> {
    let (loss, origin) = (letter.property(DEAD_LETTER_REDUCED)?, origin(letter));
    let place = origin.map(|origin| format!("; the original was stored in {origin}"));
    Some(format!("it is not the whole message: {loss}{}", place.unwrap_or_default()))
}
