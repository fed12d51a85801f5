//! `rmqa pause` and `rmqa resume`.

use futures::future::join_all;
use serde::Serialize;

use super::output::{clean, table};
use super::{Done, Session};

#[derive(clap::Args)]
pub(super) struct Pause {
    /// The consumer group
    group: String,
}

impl Pause {
    pub async fn run(&self, session: &Session) -> Done {
        set_state(session, &self.group, State::Paused).await
    }
}

#[derive(clap::Args)]
pub(super) struct Resume {
    /// The consumer group
    group: String,
}

impl Resume {
    pub async fn run(&self, session: &Session) -> Done {
        set_state(session, &self.group, State::Running).await
    }
}

#[derive(Serialize)]
struct Report {
    group: String,
    brokers: Vec<OnBroker>,
}

#[derive(Serialize)]
struct OnBroker {
    broker: String,
    state: State,
    changed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Paused,
    Running,
    /// The broker does not have the group.
    Absent,
    /// A request has failed.
    Unknown,
}

/// A broker that fails does not keep the others from changing.
async fn set_state(session: &Session, name: &str, wanted: State) -> Done {
    let (group, enable) = (session.group(name)?, wanted == State::Running);
    let brokers = session.client.fetch_brokers().await?;
    if brokers.is_empty() {
        return Err("the name server knows no broker; start one, or check the address".into());
    }
    let client = &session.client;
    let stored =
        join_all(brokers.iter().map(|it| client.stored_group(&group, &it.broker_name))).await;
    let in_cluster = |cluster: &str| {
        let mut neighbours = brokers.iter().zip(&stored).filter(|(it, _)| it.cluster == cluster);
        neighbours.find_map(|(_, stored)| stored.as_ref().ok()?.as_ref())
    };
    let changes = brokers.iter().zip(&stored).map(async |(data, own)| {
        let broker = data.broker_name.clone();
        let result = match (own, in_cluster(&data.cluster)) {
            (Err(error), _) => Err(error.clone()),
            (Ok(Some(own)), _) if own.is_consume_enabled() == enable => Ok((wanted, false)),
            (Ok(Some(own)), _) => {
                client.set_consume_enable(own, &broker, enable).await.map(|()| (wanted, true))
            }
            // A member's first heartbeat would create the group there, and not paused.
            (Ok(None), Some(other)) if !enable => {
                client.create_paused_group(other, &broker).await.map(|()| (wanted, true))
            }
            (Ok(None), _) => Ok((State::Absent, false)),
        };
        let error = result.as_ref().err().map(ToString::to_string);
        let (state, changed) = result.unwrap_or((State::Unknown, false));
        OnBroker { broker, state, changed, error }
    });
    let brokers = join_all(changes).await;
    if brokers.iter().all(|it| it.state == State::Absent) {
        session.existing_group(name).await?;
        return Err(format!("no broker has the group {group:?} yet; start a member first").into());
    }
    let (verb, done) = if enable { ("resume", "resumed") } else { ("pause", "paused") };
    let failures = Vec::from_iter(brokers.iter().filter_map(|it| {
        Some(format!("cannot {verb} {group} on {}: {}", clean(&it.broker), it.error.as_ref()?))
    }));
    let ending = match (failures.is_empty(), enable) {
        (false, _) => String::new(),
        (true, true) => match session.pause_in_file(&group) {
            Some(pause) => format!("But {pause}."),
            None => "Its members go on within a few seconds.".to_owned(),
        },
        (true, false) => {
            format!(
                "Its members start no more calls in a few seconds.\nTo go on: rmqa resume {name}"
            )
        }
    };
    session.out.print(&Report { group, brokers }, |report| {
        let rows = report.brokers.iter().map(|it| {
            let state = match it.state {
                State::Absent => "the group is not on this broker",
                State::Unknown => "failed",
                _ if it.changed => done,
                State::Paused => "was paused already",
                State::Running => "was not paused",
            };
            [it.broker.clone(), state.to_owned()]
        });
        format!("{}\n{ending}", table(["BROKER", "RESULT"], rows))
    })?;
    match failures.is_empty() {
        true => Ok(()),
        false => Err(format!("{}\nIt is safe to run this again.", failures.join("\n")).into()),
    }
}
