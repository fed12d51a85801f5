//! Finds the dead letters that the arguments select.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use futures::stream::try_unfold;
use futures::{Stream, StreamExt, TryStreamExt};
use indicatif::ProgressBar;

use super::{cause, reason};
use crate::cli::reading::position;
use crate::cli::{Done, Session};
use crate::client::REPLAY_OF;
use crate::protocol::{dead_letter_topic, retry_topic};
use crate::pull::Filter;
use crate::{BoxError, Message, MessageQueue, Position};

#[derive(clap::Args)]
pub struct Selection {
    /// The consumer group
    pub group: String,
    /// Only the message with this id
    #[arg(long)]
    id: Vec<String>,
    /// Only messages with this key or order key
    #[arg(long)]
    key: Vec<String>,
    /// Only those whose reason, or its line in the summary, contains this text
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    reason: Option<String>,
    /// Only these tags, such as "created || paid"
    #[arg(long, value_parser = Filter::tags)]
    tag: Option<Filter>,
    /// Only those given up since a time such as 2025-03-01T08:00:00Z, or a time ago such as 15m
    #[arg(long, value_parser = position, value_name = "WHEN")]
    since: Option<Position>,
    /// Only those given up before that
    #[arg(long, value_parser = position, value_name = "WHEN")]
    until: Option<Position>,
}

impl Selection {
    pub fn is_everything(&self) -> bool {
        let Self { group: _, id, key, reason, tag, since, until } = self;
        id.is_empty()
            && key.is_empty()
            && reason.is_none()
            && tag.is_none()
            && since.or(*until).is_none()
    }

    /// Fails unless each id and key selects a letter, so that a mistyped one changes nothing.
    pub async fn require_named(&self, session: &Session) -> Done {
        if self.id.is_empty() && self.key.is_empty() {
            return Ok(());
        }
        let spans = self.letters(session, &session.group(&self.group)?).await?;
        let bar = session.out.progress("Looking for the letters", total(&spans));
        self.each(session, &spans, &bar, async |_| Ok(())).await
    }

    /// Shows `take` each selected letter, and whether it has been replayed.
    pub async fn visit(
        &self,
        session: &Session,
        progress: Option<&'static str>,
        mut take: impl AsyncFnMut(&Message, bool) -> Done,
    ) -> Done {
        let group = session.existing_group(&self.group).await?;
        // Fixed first, or a letter that fails again at once would be replayed without end.
        let spans = self.letters(session, &group).await?;
        let replayed = match spans.is_empty() {
            true => BTreeSet::new(),
            false => self.replays_in(session, &retry_topic(&group)).await?,
        };
        let bar = progress
            .map_or_else(ProgressBar::hidden, |what| session.out.progress(what, total(&spans)));
        let take =
            async |letter: &Message| take(letter, replayed.contains(letter.offset_id())).await;
        self.each(session, &spans, &bar, take).await
    }

    async fn letters(&self, session: &Session, group: &str) -> Result<Spans, BoxError> {
        spans(session, &dead_letter_topic(group), self.since, self.until).await
    }

    /// At the end it fails if an id or a key has selected nothing.
    async fn each(
        &self,
        session: &Session,
        spans: &Spans,
        bar: &ProgressBar,
        mut take: impl AsyncFnMut(&Message) -> Done,
    ) -> Done {
        let filter = self.tag.clone().unwrap_or_else(Filter::all);
        let (mut ids, mut keys) = (BTreeSet::from_iter(&self.id), BTreeSet::from_iter(&self.key));
        for (queue, offsets) in spans {
            let mut letters = Box::pin(scan(session, queue, offsets, &filter, bar));
            while let Some(letter) = letters.try_next().await? {
                if self.selects(&letter) {
                    ids.retain(|id| *id != letter.id());
                    keys.retain(|key| !has_key(&letter, key));
                    take(&letter).await?;
                }
            }
        }
        let missing = match (ids.first(), keys.first()) {
            (Some(id), _) => format!("id {id:?}"),
            (None, Some(key)) => format!("key {key:?}"),
            (None, None) => return Ok(()),
        };
        Err(format!("no selected dead letter of {:?} has the {missing}", self.group).into())
    }

    fn selects(&self, letter: &Message) -> bool {
        let is_its_reason = |text| reason(letter).contains(text) || cause(letter).contains(text);
        (self.id.is_empty() || self.id.iter().any(|id| id == letter.id()))
            && (self.key.is_empty() || self.key.iter().any(|key| has_key(letter, key)))
            && self.reason.as_deref().is_none_or(is_its_reason)
    }

    /// The letters, by the broker's id, of which `topic` has a replay.
    pub async fn replays_in(
        &self,
        session: &Session,
        topic: &str,
    ) -> Result<BTreeSet<String>, BoxError> {
        let spans = spans(session, topic, self.since, None).await?;
        let bar = session.out.progress("Looking for earlier replays", total(&spans));
        let (filter, mut replayed) =
            (Filter::sql(&format!("{REPLAY_OF} IS NOT NULL"))?, BTreeSet::new());
        for (queue, offsets) in &spans {
            let mut copies = Box::pin(scan(session, queue, offsets, &filter, &bar));
            while let Some(copy) = copies.try_next().await? {
                replayed.extend(copy.property(REPLAY_OF).map(str::to_owned));
            }
        }
        Ok(replayed)
    }
}

fn has_key(letter: &Message, key: &str) -> bool {
    letter.keys().chain(letter.property("__SHARDINGKEY")).any(|it| it == key)
}

type Spans = Vec<(MessageQueue, Range<u64>)>;

/// The topic's queues with their offsets between two positions. It need not exist.
async fn spans(
    session: &Session,
    topic: &str,
    since: Option<Position>,
    until: Option<Position>,
) -> Result<Spans, BoxError> {
    let Some(route) = session.client.fetch_route(topic).await? else { return Ok(Vec::new()) };
    if let Some(data) =
        route.queue_datas.iter().find(|it| route.readable_brokers().all(|at| at != it.broker_name))
    {
        let broker = &data.broker_name;
        return Err(format!(
            "{topic:?} may not be read on {broker:?}; allow it with `mqadmin updateTopicPerm -p 6`"
        )
        .into());
    }
    let mut spans = Vec::new();
    for queue in route.readable_queues(topic) {
        let start = since.unwrap_or(Position::First).find(&session.client, &queue).await?;
        let end = until.unwrap_or(Position::Last).find(&session.client, &queue).await?;
        spans.push((queue, start..end));
    }
    Ok(spans)
}

fn total(spans: &Spans) -> u64 {
    spans.iter().map(|(_, offsets)| offsets.end.saturating_sub(offsets.start)).sum()
}

fn scan<'a>(
    session: &'a Session,
    queue: &'a MessageQueue,
    offsets: &'a Range<u64>,
    filter: &'a Filter,
    bar: &'a ProgressBar,
) -> impl Stream<Item = Result<Message, BoxError>> + 'a {
    let pulls = try_unfold(offsets.start, move |offset| async move {
        if offset >= offsets.end {
            return Ok::<_, BoxError>(None);
        }
        let (mut messages, next) = session.read(queue, offset, filter, Duration::ZERO).await?;
        if next <= offset {
            return Err(format!("{queue} cannot be read past offset {offset}; try again").into());
        }
        bar.inc(next.min(offsets.end) - offset);
        messages.retain(|message| message.offset() < offsets.end);
        Ok(Some((futures::stream::iter(messages).map(Ok), next)))
    });
    pulls.try_flatten()
}
