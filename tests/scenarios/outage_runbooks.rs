//! The runbooks of docs/on-call.md for an outage and for a bad deploy, each with two members.

use futures::future::join_all;
use harness::{Draft, Fixture, Gate, Journal, Recorder, eventually, start, stop, until_status};
use rocketmq_actors::{App, AppHandle, Handler, Json, Message, Outcome, State, consumer, handlers};
use serde::Deserialize;

type Booked = Journal<u32>;

#[derive(Deserialize)]
struct Payment {
    id: u32,
}

#[consumer(topic = "unset", retry(attempts = 5, backoff = "1s"))]
async fn book(
    Json(payment): Json<Payment>,
    State(database): State<Gate>,
    State(booked): State<Booked>,
) -> Result<(), &'static str> {
    database.is_open().then(|| booked.push(payment.id)).ok_or("connection refused")
}

mod next_release {
    use super::*;

    #[derive(Deserialize)]
    pub struct Payment {
        currency: String,
    }

    #[consumer(topic = "unset")]
    pub async fn book(Json(payment): Json<Payment>, message: Message) {
        panic!("{message:?} has the currency {}", payment.currency);
    }
}

struct Ledger {
    fixture: Fixture,
    order: &'static str,
    database: Gate,
    booked: Booked,
}

impl Ledger {
    async fn new(order: &'static str) -> Self {
        Self {
            fixture: Fixture::new(4).await,
            order,
            database: Gate::default(),
            booked: Booked::default(),
        }
    }

    /// Starts two members, and waits until they have shared out the queues.
    async fn deploy(&self, release: Vec<Handler>) -> Vec<AppHandle> {
        let settings = format!("group = {{ handlers = ['book'], order = '{}' }}", self.order);
        let mut members = Vec::new();
        for _ in 0..2 {
            let app = App::new(self.fixture.config(&settings)).handlers(release.clone());
            members.push(start(app.state(self.database.clone()).state(self.booked.clone())).await);
        }
        for member in &members {
            until_status(member, |status| {
                let own = status.queues().filter(|it| it.queue.topic() == self.fixture.topic);
                Vec::from_iter(own.map(|it| it.end.is_some())) == [true; 2]
            })
            .await;
        }
        members
    }

    /// Sends 600 payments of 100 accounts.
    async fn publish(&self) {
        let payment = |id: u32| {
            let draft = Draft::new(format!(r#"{{"id":{id}}}"#)).order_key(&(id % 100).to_string());
            draft.property("KEYS", &format!("payment-{id}"))
        };
        self.fixture.publish((0..600).map(payment)).await;
    }

    /// The output of `rmqa` on one line, once it has all these `words`.
    async fn until_shown(&self, arguments: &str, words: &[&str]) -> String {
        let run = async || {
            let text = self.fixture.rmqa(arguments).await.text();
            Vec::from_iter(text.split_whitespace()).join(" ")
        };
        eventually(arguments, run, |text| words.iter().all(|it| text.contains(it))).await
    }

    async fn assert_no_dead_letters(&self) {
        assert!(
            self.fixture.referee.read(&format!("%DLQ%{}", self.fixture.group)).await.is_empty()
        );
    }
}

async fn until_open(members: &[AppHandle]) {
    for member in members {
        let status = until_status(member, |it| !it.groups[0].open_breakers.is_empty()).await;
        assert!(status.live && status.ready, "{status:?}");
    }
}

#[tokio::test]
async fn an_outage_is_named_by_lag_and_costs_nothing_also_through_a_pause() {
    let ledger = Ledger::new("none").await;
    let (fixture, members) = (&ledger.fixture, ledger.deploy(handlers![book]).await);
    ledger.publish().await;
    until_open(&members).await;
    ledger.until_shown("lag GROUP --interval 100ms", &["breaker"]).await;
    ledger.until_shown("status GROUP", &["the breaker of \"book\"", "connection refused"]).await;
    fixture.until_metric("breaker_state", &[("handler", "book")], 1.0).await;
    let first = fixture.logs().find("a failure", |it| it.warns_of("a message failed")).await;
    assert!(
        !first.field("id").is_empty() && first.field("keys").starts_with("payment-"),
        "{first:?}"
    );

    fixture.rmqa("pause GROUP").await.text();
    ledger.until_shown("status GROUP", &["paused on the broker"]).await;
    ledger.database.open();
    fixture.rmqa("resume GROUP").await.text();
    assert_eq!(ledger.booked.count(600).await.len(), 600);
    fixture.until_committed(600).await;
    fixture.until_metric("breaker_state", &[("handler", "book")], 0.0).await;
    ledger.assert_no_dead_letters().await;
    let lines = fixture.logs().matching(|it| it.warns_of("connection refused"));
    assert!(
        lines.iter().any(|it| it.warns_of("the breaker has opened")) && lines.len() < 10,
        "{lines:?}"
    );
    join_all(members.into_iter().map(stop)).await;
}

#[tokio::test]
async fn a_bad_deploy_loses_nothing_and_its_rollback_resumes_in_order() {
    let ledger = Ledger::new("key").await;
    let (fixture, members) = (&ledger.fixture, ledger.deploy(handlers![next_release::book]).await);
    ledger.database.open();
    ledger.publish().await;
    until_open(&members).await;
    ledger.until_shown("lag GROUP --interval 100ms", &["breaker", "600"]).await;
    let words = ["missing field `currency`", "(id \"", "KEYS \"payment-"];
    let status = ledger.until_shown("status GROUP", &words).await;
    let id = status.split("(id \"").nth(1).unwrap().split('"').next().unwrap();
    ledger.until_shown(&format!("find --id {id} --group GROUP"), &["{\"id\":", id]).await;
    fixture.until_metric("breaker_state", &[("handler", "book")], 1.0).await;

    join_all(members.into_iter().map(stop)).await;
    let members = ledger.deploy(handlers![book]).await;
    fixture.until_committed(600).await;
    let booked = ledger.booked.all();
    assert_eq!(booked.len(), 600);
    assert!((0..100).all(|key| booked.iter().filter(|id| *id % 100 == key).is_sorted()));
    ledger.assert_no_dead_letters().await;
    join_all(members.into_iter().map(stop)).await;
}

#[tokio::test]
async fn dead_letters_of_one_kind_take_one_line_of_the_log() {
    let fixture = Fixture::new(1).await;
    let logs = fixture.logs();
    let seen = Recorder::with(async |it| Outcome::dead_letter(format!("no account {}", it.body)));
    let app = fixture.start(&seen, "").await;
    fixture.publish(0..50).await;
    fixture.until_committed(50).await;
    assert_eq!(logs.matching(|it| it.warns_of("no account")).len(), 1);
    stop(app).await;
}
