//! `rmqa topic`.

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::output::{count, table};
use super::{Done, Session, Usage};
use crate::protocol::{Namespace, PERM_READ, PERM_WRITE, QueueData};
use crate::{Admin, AdminError, BoxError, RequestError};

#[derive(clap::Subcommand)]
pub(super) enum Topic {
    /// Creates a topic on every broker, or adds queues to it
    Create {
        /// The topic
        name: String,
        /// How many queues it has on each broker
        #[arg(long, default_value_t = 8)]
        queues: u32,
    },
    /// Lists the topics
    List {
        /// Also retry, dead-letter and system topics, and those of other namespaces
        #[arg(long)]
        all: bool,
    },
}

#[derive(Serialize)]
struct Listed {
    topic: String,
    queues: i64,
    brokers: Vec<String>,
    readable: bool,
    writable: bool,
}

impl Topic {
    pub async fn run(&self, session: &Session) -> Done {
        match self {
            Self::Create { name, queues } => {
                let created = Admin::new(session.client.clone()).create_topic(name, *queues).await;
                created.map_err(|error| match error {
                    AdminError::Invalid(text) => BoxError::from(Usage(text)),
                    other => other.into(),
                })?;
                let topic = describe(session, session.whole(name)).await?;
                Ok(session.out.print(&topic, |it| {
                    let (queues, brokers) =
                        (count(it.queues, "queue"), count(it.brokers.len(), "broker"));
                    format!("Topic {} has {queues} on {brokers}", it.topic)
                })?)
            }
            Self::List { all } => list(session, *all).await,
        }
    }
}

async fn list(session: &Session, all: bool) -> Done {
    let (mut names, brokers) =
        (session.client.topics().await?, session.client.fetch_brokers().await?);
    let is_users = |name: &String| {
        let is_brokers = brokers.iter().any(|it| it.broker_name == *name)
            || name == "DefaultCluster"
            || name.starts_with("RMQ_SYS_")
            || name.ends_with("_REPLY_TOPIC");
        !(name.starts_with('%') || is_brokers || Namespace::is_system(name))
            && session.whole(name) == *name
    };
    names.retain(|name| all || is_users(name));
    names.sort();
    let bar = session.out.progress("Reading routes", names.len() as u64);
    let described = stream::iter(names).map(|name| describe(session, name)).buffered(16);
    let topics: Vec<_> = described.inspect(move |_| bar.inc(1)).try_collect().await?;
    let row = |it: &Listed| {
        let access = [(it.readable, "read"), (it.writable, "write")].into_iter().filter(|it| it.0);
        let access = Vec::from_iter(access.map(|it| it.1)).join(", ");
        [it.topic.clone(), it.queues.to_string(), access, it.brokers.join(", ")]
    };
    Ok(session.out.print(&topics, |all| {
        table(["TOPIC", ">QUEUES", "ACCESS", "BROKERS"], all.iter().map(row))
    })?)
}

async fn describe(session: &Session, topic: String) -> Result<Listed, RequestError> {
    let route = session.client.fetch_route(&topic).await?.unwrap_or_default();
    let allows = |permission| route.queue_datas.iter().any(|data| data.perm & permission != 0);
    let mut brokers: Vec<_> =
        route.queue_datas.iter().map(|data| data.broker_name.clone()).collect();
    brokers.sort();
    let queues = match route.is_static() {
        true => route.readable_queues(&topic).len() as i64,
        false => route.queue_datas.iter().map(|data| i64::from(data.read_queue_nums)).sum(),
    };
    Ok(Listed { topic, queues, brokers, readable: allows(PERM_READ), writable: allows(PERM_WRITE) })
}

/// What keeps groups from messages that the topic has on this broker, to follow the topic's name.
pub(super) fn hidden_queues(data: &QueueData) -> Option<String> {
    let QueueData { broker_name, read_queue_nums: read, write_queue_nums: written, perm, .. } =
        data;
    if perm & PERM_READ == 0 {
        let fix = "check `brokerPermission`, or allow it with `mqadmin updateTopicPerm -p 6`";
        return Some(format!("may not be read on {broker_name}: its permission is {perm}; {fix}"));
    }
    (written > read).then(|| {
        format!(
            "has queues on {broker_name} that are written but not read: only {read} of {written} \
             are read; mend that with `rmqa topic create --queues {written}`"
        )
    })
}
