//! A group under steady traffic, whose owners show in who handles each queue's messages.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use rocketmq_actors::{App, AppHandle, MessageQueue, Outcome};
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};

use crate::{Fixture, Gate, Journal, Process, Recorder, eventually, start, stop};

/// How many rounds in a row must go to the same members before those count as the owners.
const STEADY_ROUNDS: usize = 3;
/// Long enough that changes of members often meet a running call.
const WORK: Duration = Duration::from_millis(30);

/// One delivery to a member of either kind.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Handled {
    /// When the call began, in milliseconds since 1970.
    pub began: u128,
    /// The round in which the message was sent, which is its offset too.
    pub round: usize,
    /// The index of its queue.
    pub queue: usize,
    /// The name under which the member joined.
    pub member: String,
}

/// Members of one group, and a producer that sends rounds of one message to each queue.
pub struct Crowd {
    queues: usize,
    sent: Journal<usize>,
    enough: Gate,
    producer: JoinSet<()>,
    apps: BTreeMap<String, AppHandle>,
    recorders: Vec<(String, Recorder)>,
    jvm: Option<Process>,
}

impl Crowd {
    /// Begins to send to `queues`. Members need `start_from = "first"` to see it all.
    pub fn on(fixture: &Fixture, queues: &[MessageQueue]) -> Self {
        let (sent, enough, producer, apps, recorders, jvm) = Default::default();
        let mut crowd = Self { queues: queues.len(), sent, enough, producer, apps, recorders, jvm };
        let (referee, queues) = (fixture.referee.clone(), queues.to_vec());
        let (sent, enough) = (crowd.sent.clone(), crowd.enough.clone());
        crowd.producer.spawn(async move {
            let mut ticks = interval(Duration::from_millis(200));
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            for round in (0..).take_while(|_| !enough.is_open()) {
                ticks.tick().await;
                for (index, queue) in queues.iter().enumerate() {
                    referee.send(queue, round * queues.len() + index).await;
                }
                sent.push(round);
            }
        });
        crowd
    }

    /// Starts the JVM that will hold the Java members.
    pub fn with_java(mut self, fixture: &Fixture, options: &[&str]) -> Self {
        let work = WORK.as_millis().to_string();
        let common = ["--group", &fixture.group, "--wait-ms", &work];
        self.jvm = Some(fixture.java("members", &[&common, options].concat()));
        self
    }

    /// Starts a Rust member, and returns its client id.
    pub async fn join(&mut self, name: &str, app: impl FnOnce(&Recorder) -> App) -> String {
        let recorder = Recorder::with(async |_| {
            tokio::time::sleep(WORK).await;
            Outcome::Done
        });
        self.apps.insert(name.to_owned(), start(app(&recorder)).await);
        self.recorders.push((name.to_owned(), recorder));
        self.apps[name].client_id().to_owned()
    }

    /// Starts a Java member, and returns its client id.
    pub async fn join_java(&mut self, name: &str) -> String {
        self.ask_java("join", name, "started").await["client_id"].as_str().unwrap().to_owned()
    }

    /// Shuts down a member of either kind.
    pub async fn leave(&mut self, name: &str) {
        match self.apps.remove(name) {
            Some(app) => stop(app).await,
            None => drop(self.ask_java("leave", name, "stopped").await),
        }
    }

    async fn ask_java(&mut self, command: &str, name: &str, answer: &str) -> Value {
        let jvm = self.jvm.as_mut().expect("a crowd with Java");
        jvm.tell(&format!("{command} {name}")).await;
        jvm.events.find(answer, |event| event["event"] == answer && event["member"] == name).await
    }

    /// Waits until new messages of each queue go to the member at its index, and to no other.
    ///
    /// An empty name stands for a queue that nobody reads.
    pub async fn until_owners(&self, owners: &[impl AsRef<str>]) {
        let owners = Vec::from_iter(owners.iter().map(AsRef::as_ref));
        self.until(&format!("the owners {owners:?}"), |seen| seen == owners).await;
    }

    /// Waits until the queues have steady owners that are `wanted`. Two owners show as `a+b`.
    pub async fn until(&self, what: &str, wanted: impl Fn(&[String]) -> bool) {
        let first = self.sent.all().len();
        let probe = async || self.rounds().split_off(first);
        let is_steady = |run: &[Vec<String>]| run.iter().all(|owners| *owners == run[0]);
        let settled = |rounds: &Vec<Vec<String>>| {
            rounds.windows(STEADY_ROUNDS).any(|run| is_steady(run) && wanted(&run[0]))
        };
        eventually(what, probe, settled).await;
    }

    /// For each round and queue, who has handled the message.
    fn rounds(&self) -> Vec<Vec<String>> {
        let mut rounds = vec![vec![String::new(); self.queues]; self.sent.all().len()];
        for Handled { round, queue, member, .. } in self.handled() {
            if let Some(owners) = rounds.get_mut(round).map(|owners| &mut owners[queue]) {
                *owners = if owners.is_empty() { member } else { format!("{owners}+{member}") };
            }
        }
        rounds
    }

    /// Every finished delivery so far, in the order in which they began.
    pub fn handled(&self) -> Vec<Handled> {
        let mut all = Vec::new();
        let mut note = |member: &str, number: usize, began| {
            let (round, queue) = (number / self.queues, number % self.queues);
            all.push(Handled { began, round, queue, member: member.to_owned() });
        };
        for (member, recorder) in &self.recorders {
            for delivery in recorder.done.all() {
                let began = delivery.began.duration_since(UNIX_EPOCH).unwrap();
                note(member, delivery.number(), began.as_millis());
            }
        }
        let is_delivery = |event: &Value| event["event"] == "delivery";
        for event in self.jvm.iter().flat_map(|jvm| jvm.events.matching(is_delivery)) {
            let text = |key: &str| event[key].as_str().unwrap();
            let began = event["began_ms"].as_u64().unwrap();
            note(text("member"), text("body").parse().unwrap(), began.into());
        }
        all.sort();
        all
    }

    /// Stops sending, and waits until every message has been handled.
    pub async fn until_none_missed(&mut self) {
        self.enough.open();
        self.producer.join_next().await.expect("the producer").unwrap();
        let missing = async || self.rounds().concat().iter().filter(|by| by.is_empty()).count();
        eventually("every message to be handled", missing, |count| *count == 0).await;
    }

    /// Shuts down the Rust members, and kills the Java ones.
    pub async fn disperse(self) {
        futures::future::join_all(self.apps.into_values().map(stop)).await;
    }
}
