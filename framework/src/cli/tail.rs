//! `rmqa tail`.

use std::time::Duration;

use futures::stream::{select_all, try_unfold};
use futures::{StreamExt, TryStreamExt};

use super::output::{clean, place, time};
use super::reading::{Shown, labels, position};
use super::{Done, Session, Usage};
use crate::pull::{Filter, PullError};
use crate::{Message, Position};

const WAIT: Duration = Duration::from_secs(15);
const LONGEST_BODY: usize = 1000;

#[derive(clap::Args)]
pub(super) struct Tail {
    /// The topic
    topic: String,
    /// first, last, a time such as 2025-03-01T08:00:00Z, or a time ago such as 15m
    #[arg(long, default_value = "last", value_parser = position, value_name = "WHEN")]
    from: Position,
    /// Only these tags, such as "created || paid"
    #[arg(long, default_value = "*", value_parser = Filter::tags)]
    tag: Filter,
    /// Only messages whose properties meet this condition
    #[arg(long)]
    sql: Option<String>,
    /// Stops after this many messages
    #[arg(long)]
    count: Option<usize>,
    /// Stops at the end of the queues instead of waiting for more
    #[arg(long)]
    no_follow: bool,
}

impl Tail {
    pub async fn run(&self, session: &Session) -> Done {
        let filter = match &self.sql {
            Some(sql) => {
                self.tag.clone().with_sql(sql).map_err(|error| Usage(error.to_string()))?
            }
            None => self.tag.clone(),
        };
        let wait = if self.no_follow { Duration::ZERO } else { WAIT };
        let (filter, queues) = (&filter, session.puller.queues(&self.topic).await?);
        let mut readers = Vec::new();
        for queue in &queues {
            let pulls = try_unfold(
                self.from.find(&session.client, queue).await?,
                move |offset| async move {
                    let (messages, next) = session.read(queue, offset, filter, wait).await?;
                    let goes_on = !self.no_follow || next > offset;
                    let messages = futures::stream::iter(messages).map(Ok::<_, PullError>);
                    Ok::<_, PullError>(goes_on.then_some((messages, next)))
                },
            );
            readers.push(Box::pin(pulls.try_flatten()));
        }
        let mut messages = select_all(readers).take(self.count.unwrap_or(usize::MAX));
        while let Some(message) = messages.try_next().await? {
            session.out.print_while_read(&Shown::from(&message), |_| render(&message))?;
        }
        Ok(())
    }
}

fn render(message: &Message) -> String {
    let (stored, queue, size) =
        (time(message.stored_at()), place(message.queue()), message.body().len());
    let heading = clean(format_args!("{stored}  {queue} @{}  {}", message.offset(), message.id()));
    let labels = clean(labels(message));
    let heading = if labels.is_empty() { heading } else { format!("{heading}\n{labels}") };
    let body = match (message.defect(), str::from_utf8(message.body())) {
        (Some(defect), _) => format!("({size} bytes; {defect})"),
        (None, Err(_)) => format!("({size} bytes that are not text; --json has them)"),
        (None, Ok(text)) if size > LONGEST_BODY => {
            format!(
                "{}… ({size} bytes; --json has them all)",
                &text[..text.floor_char_boundary(LONGEST_BODY)]
            )
        }
        (None, Ok(text)) => text.to_owned(),
    };
    format!("{heading}\n  {}", clean(body))
}
