//! What the commands that read messages share.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use rocketmq_actors_syntax::parse_duration;
use serde::Serialize;

use super::Session;
use super::output::time;
use crate::config::{StartFrom, parse_start};
use crate::error_text::shortened_to;
use crate::pull::{Filter, PullError};
use crate::{Message, MessageQueue, Position};

/// Reads `first`, `last`, a time, or a duration before now.
pub(super) fn position(text: &str) -> Result<Position, String> {
    // A bare 0 is a duration, and so would mean now, but whoever types it means the beginning.
    if text.trim() == "0" {
        return Err("write `first` for the beginning, or `last` for the end".to_owned());
    }
    if let Ok(ago) = parse_duration(text) {
        return Ok(Position::Time(SystemTime::now() - ago));
    }
    match parse_start(text).map_err(|cause| format!("{cause}, or a time ago such as 15m"))? {
        StartFrom::First => Ok(Position::First),
        StartFrom::Last => Ok(Position::Last),
        StartFrom::Time(time) => Ok(Position::Time(time)),
    }
}

impl Session {
    /// The messages of one pull, a damaged one too, and where to go on.
    pub(super) async fn read(
        &self,
        queue: &MessageQueue,
        offset: u64,
        filter: &Filter,
        wait: Duration,
    ) -> Result<(Vec<Message>, u64), PullError> {
        match self.puller.pull(&self.reader, queue, offset).filter(filter.clone()).wait(wait).await
        {
            Ok(pulled) => Ok((pulled.messages, pulled.next_offset)),
            Err(PullError::Damaged { message, .. }) => {
                let next = message.offset().saturating_add(1);
                Ok((vec![message], next))
            }
            Err(error) => Err(error),
        }
    }
}

/// A message as JSON.
#[derive(Serialize)]
pub(super) struct Shown<'a> {
    id: &'a str,
    queue: &'a MessageQueue,
    offset: u64,
    stored_at: String,
    tag: Option<&'a str>,
    keys: Vec<&'a str>,
    properties: BTreeMap<&'a str, &'a str>,
    /// `None` if it is not UTF-8.
    body: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    damage: Option<&'a str>,
}

impl<'a> From<&'a Message> for Shown<'a> {
    fn from(message: &'a Message) -> Self {
        let body = str::from_utf8(message.body()).ok();
        Self {
            id: message.id(),
            queue: message.queue(),
            offset: message.offset(),
            stored_at: time(message.stored_at()),
            tag: message.tag(),
            keys: message.keys().collect(),
            properties: message.properties().collect(),
            body,
            body_base64: body.is_none().then(|| BASE64_STANDARD.encode(message.body())),
            damage: message.defect(),
        }
    }
}

/// The tag and the keys, for people.
pub(super) fn labels(message: &Message) -> String {
    let named = [("tag", "TAGS"), ("keys", "KEYS"), ("order key", "__SHARDINGKEY")].into_iter();
    named
        .filter_map(|(label, name)| {
            Some(format!("  {label} {}", shortened_to(200, message.property(name)?)))
        })
        .collect()
}
