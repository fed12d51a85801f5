//! `rmqa find`.

mod fates;
mod group;
mod search;
mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use serde::Serialize;

pub(super) use self::fates::GroupFate;
pub(super) use self::group::Group;
pub(super) use self::search::{Found, Search};
use super::output::{clean, note, place, table, time, warnings};
use super::reading::{Shown, labels};
use super::{Done, Session};
use crate::MessageQueue;
use crate::client::KEY_QUEUES;
use crate::flow::fate::{Fate, State, Wanted};
use crate::status::rough;

const LONGEST_BODY: usize = 200;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("wanted").required(true))]
pub(super) struct Find {
    /// The message's id, as logs and handlers show it
    #[arg(long, group = "wanted", value_parser = name)]
    id: Option<String>,
    /// One of its KEYS, or the order key of a message that a member is working on
    #[arg(long, group = "wanted", value_parser = name)]
    key: Option<String>,
    /// Searches only this topic [default: all]
    #[arg(long)]
    topic: Vec<String>,
    /// Shows only this group [default: all that read the topic]
    #[arg(long)]
    group: Vec<String>,
    /// The most messages to show: those that members are working on, and then the latest
    #[arg(long, default_value = "10", value_parser = clap::value_parser!(u8).range(1..=60))]
    limit: u8,
}

/// A message with its fates, as JSON.
#[derive(Serialize)]
pub(super) struct Report<'a> {
    id: &'a str,
    topic: &'a str,
    /// Where it was first stored.
    queue: Option<&'a MessageQueue>,
    offset: Option<u64>,
    /// A copy, if the message has expired.
    message: Option<Shown<'a>>,
    fates: &'a [GroupFate],
}

/// Reads an id or a key.
pub(super) fn name(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("it must not be empty"),
        text if text.len() > 4096 => Err("it is too long"),
        text => Ok(text.to_owned()),
    }
}

impl Find {
    pub async fn run(&self, session: &Session) -> Done {
        let by_id = self.id.clone().map(Wanted::Id);
        let wanted = by_id.unwrap_or_else(|| Wanted::Key(self.key.clone().unwrap_or_default()));
        let mut search = Search::new(session, &self.topic, &self.group).await?;
        let mut found = search.find(&wanted, self.limit.into()).await?;
        if self.group.is_empty() {
            add_readers(&mut search, &mut found).await;
        } else {
            found.iter_mut().for_each(|it| it.groups = search.groups.keys().cloned().collect());
        }
        let (search, found) = (&search, &found);
        let in_group = async |group: &Group| {
            let met = found.iter().enumerate().filter(|(_, it)| it.groups.contains(&group.name));
            let (indexes, met): (Vec<_>, Vec<_>) = met.unzip();
            let fates = if met.is_empty() { Vec::new() } else { search.fates(group, &met).await };
            BTreeMap::from_iter(indexes.into_iter().zip(fates))
        };
        let mut groups = join_all(search.groups.values().map(in_group)).await;
        for (index, found) in found.iter().enumerate() {
            let fates =
                Vec::from_iter(groups.iter_mut().flat_map(|it| it.remove(&index)).flatten());
            session.out.print(&Report::new(found, &fates), |_| render(found, &fates))?;
        }
        eprint!("{}", warnings(&Vec::from_iter(search.warnings.iter().cloned())));
        Ok(())
    }
}

/// Adds to each message the groups that read its topic.
async fn add_readers(search: &mut Search<'_>, found: &mut [Found]) {
    let client = &search.session.client;
    for topic in BTreeSet::from_iter(found.iter().map(|it| it.topic.clone())) {
        let subscribers = search.groups.values().filter(|it| it.topics.contains(&topic));
        let mut readers = BTreeSet::from_iter(subscribers.map(|it| it.name.clone()));
        for listed in join_all(search.brokers.iter().map(|at| client.readers(at, &topic))).await {
            match listed {
                Ok(listed) => readers.extend(listed.into_iter().filter(|it| it != KEY_QUEUES)),
                Err(error) => {
                    let warning = format!("groups may be missing; name them with --group: {error}");
                    search.warnings.insert(warning);
                }
            }
        }
        for found in found.iter_mut().filter(|it| it.topic == topic) {
            found.groups.extend(readers.clone());
        }
    }
    let groups = BTreeSet::from_iter(found.iter().flat_map(|it| it.groups.clone()));
    search.list_members(groups.into_iter().collect()).await;
}

impl<'a> Report<'a> {
    pub fn new(found: &'a Found, fates: &'a [GroupFate]) -> Self {
        let Found { id, topic, origin, message, .. } = found;
        let (queue, offset) = origin.as_ref().map(|it| (&it.queue, it.offset)).unzip();
        Self { id, topic, queue, offset, message: message.as_ref().map(Shown::from), fates }
    }
}

pub(super) fn render(
    Found { id, topic, origin, message, .. }: &Found,
    fates: &[GroupFate],
) -> String {
    let stored = message.as_ref().map(|it| time(it.stored_at()) + "  ").unwrap_or_default();
    let at = origin.as_ref().map(|it| format!("  {} @{}", place(&it.queue), it.offset));
    let labels = message.as_ref().map(labels).unwrap_or_default();
    let body = match message.as_ref().map(|it| (str::from_utf8(it.body()), it.body().len())) {
        None => "(no broker's index has it)".to_owned(),
        Some((Err(_), size)) => format!("({size} bytes that are not text; --json has them)"),
        Some((Ok(text), size)) if size > LONGEST_BODY => {
            format!("{}… ({size} bytes)", &text[..text.floor_char_boundary(LONGEST_BODY)])
        }
        Some((Ok(text), _)) => text.to_owned(),
    };
    let row = |it: &GroupFate| {
        let member = it.member.as_ref().filter(|_| it.is_broadcasting);
        let member = member.map(|member| format!(", member {member}")).unwrap_or_default();
        [" ".to_owned(), format!("group {}{member}: {}", it.group, describe(it))]
    };
    let fates = match fates {
        [] => note(" ", "no group is known to read its topic"),
        _ => table(["", ""], fates.iter().map(row)),
    };
    let about = note(" ", format_args!("topic {topic}{}{labels}", at.unwrap_or_default()));
    format!("{stored}{}\n{about}{}{fates}", clean(id), note(" ", body))
}

fn describe(GroupFate { fate, is_replay, .. }: &GroupFate) -> String {
    let Fate { state, retry, error, due_in_millis, behind, is_skipping, unless, cause } = fate;
    let call = if *retry == 0 { "its first attempt".to_owned() } else { format!("retry {retry}") };
    let mut text = match state {
        State::NotReached if *retry == 0 => "not reached".to_owned(),
        State::NotReached => format!("waiting in the retry topic for {call}"),
        State::InLine => format!("in line for {call}"),
        State::Running => format!("running {call}"),
        State::Waiting => format!("waiting for {call}"),
        State::WaitingOnBroker => format!("waiting on the broker for {call}"),
        State::ForAnotherMember => "waiting for a member that has a handler for it".to_owned(),
        State::GivingUp => "about to be dead, unless its breaker opens".to_owned(),
        State::HandingBack => "being handed back to the broker".to_owned(),
        State::Done => "done".to_owned(),
        State::FilteredOut => "filtered out: no handler takes it now".to_owned(),
        State::Dead => "dead".to_owned(),
        State::Replayed => "replayed, and done".to_owned(),
        State::Unknown => "not known".to_owned(),
    };
    if *is_replay && *state != State::Replayed {
        text.insert_str(0, "replayed, and ");
    }
    let due = due_in_millis.map(|millis| match millis {
        0..1000 => ", due now".to_owned(),
        _ => format!(", due in {}", rough(Duration::from_millis(millis.min(1 << 40)))),
    });
    let error = error.as_ref().map(|error| match state {
        State::Dead => format!(": {error}"),
        State::Replayed => format!("; it was dead: {error}"),
        _ => format!("; last error: {error}"),
    });
    text.extend(due);
    text.extend(behind.as_ref().map(|id| format!(", behind {id}")));
    text.extend((!unless.is_empty()).then(|| format!(", unless {}", unless.join(", or "))));
    text.extend(cause.as_ref().map(|cause| format!(": {cause}")));
    text.extend(is_skipping.then_some("; it is being skipped"));
    text.extend(error);
    text
}
