//! `rmqa dlq list`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::selection::Selection;
use super::{cause, error, origin, reason, reduction};
use crate::cli::output::{clean, count, note, time};
use crate::cli::reading::{Shown, labels};
use crate::cli::{Done, Session};
use crate::client::{DEAD_LETTER_MEMBER, DEAD_LETTER_REASON, DEAD_LETTER_REDUCED};
use crate::protocol::properties;
use crate::{BoxError, Message};

#[derive(clap::Args)]
pub struct List {
    #[command(flatten)]
    selection: Selection,
    /// Counts the letters by reason, whatever numbers and ids that has
    #[arg(long)]
    summary: bool,
}

#[derive(Serialize)]
struct Letter<'a> {
    topic: Option<&'a str>,
    reason: Option<&'a str>,
    /// Where the message was first stored.
    origin: Option<String>,
    /// What the letter lacks of the message.
    reduced: Option<&'a str>,
    /// The broadcasting member that gave it up.
    member: Option<&'a str>,
    replayed: bool,
    #[serde(flatten)]
    message: Shown<'a>,
}

/// The letters that have one cause.
#[derive(Serialize)]
struct Pile {
    /// It has `#` for numbers and ids if the letters differ in those.
    reason: String,
    count: u64,
    replayed: u64,
    /// When the first and the last were given up.
    first: String,
    last: String,
    example_id: String,
    example_reason: String,
}

impl List {
    pub async fn run(&self, session: &Session) -> Done {
        let found = match self.summary {
            true => self.summarize(session).await?,
            false => self.list(session).await?,
        };
        if !session.out.json {
            session.out.print(&found, |found| count(*found, "dead letter"))?;
        }
        Ok(())
    }

    async fn list(&self, session: &Session) -> Result<u64, BoxError> {
        let mut found = 0_u64;
        let show = async |message: &Message, replayed| {
            let (topic, reason) =
                (message.property(properties::RETRY_TOPIC), message.property(DEAD_LETTER_REASON));
            let letter = Letter {
                topic,
                reason,
                origin: origin(message),
                reduced: message.property(DEAD_LETTER_REDUCED),
                member: message.property(DEAD_LETTER_MEMBER),
                replayed,
                message: message.into(),
            };
            found += 1;
            Ok(session.out.print(&letter, |letter| render(letter, message))?)
        };
        self.selection.visit(session, None, show).await?;
        Ok(found)
    }

    async fn summarize(&self, session: &Session) -> Result<u64, BoxError> {
        let mut piles = BTreeMap::new();
        let add = async |letter: &Message, replayed: bool| {
            let stored = time(letter.stored_at());
            let pile = piles.entry(cause(letter)).or_insert_with(|| Pile {
                reason: error(letter).to_owned(),
                count: 0,
                replayed: 0,
                first: stored.clone(),
                last: stored.clone(),
                example_id: letter.id().to_owned(),
                example_reason: reason(letter).to_owned(),
            });
            if pile.reason != error(letter) {
                pile.reason = cause(letter);
            }
            pile.count += 1;
            pile.replayed += u64::from(replayed);
            // These times sort as text.
            if stored < pile.first {
                pile.first = stored;
            } else if stored > pile.last {
                pile.last = stored;
            }
            Ok(())
        };
        self.selection.visit(session, Some("Reading"), add).await?;
        let mut piles = Vec::from_iter(piles.into_values());
        piles.sort_by_key(|pile| Reverse(pile.count));
        piles.iter().try_for_each(|pile| session.out.print(pile, render_pile))?;
        Ok(piles.iter().map(|pile| pile.count).sum())
    }
}

fn render_pile(pile: &Pile) -> String {
    let Pile { reason, count, replayed, first, last, example_id, .. } = pile;
    let replayed = if *replayed > 0 { format!(", {replayed} replayed") } else { String::new() };
    let lines = [
        (count.to_string(), reason.clone()),
        (String::new(), format!("from {first} to {last}")),
        (String::new(), format!("such as {example_id}{replayed}")),
    ];
    lines.map(|(label, text)| note(&format!("{label:>6}"), text)).concat()
}

fn render(letter: &Letter<'_>, message: &Message) -> String {
    let mark = if letter.replayed { "  (replayed)" } else { "" };
    let heading = clean(format_args!("{}  {}{mark}", time(message.stored_at()), message.id()));
    let origin = format!("topic {}{}", letter.topic.unwrap_or("unknown"), labels(message));
    let reason = reason(message);
    let member = letter.member.map(|member| format!("given up by member {member}"));
    let more: String =
        member.into_iter().chain(reduction(message)).map(|it| note(" ", it)).collect();
    format!("{heading}\n{}{}{more}", note(" ", origin), note(" ", reason))
}
