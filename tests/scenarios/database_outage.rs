//! A real PostgreSQL that is stopped for a minute, under two members of each of four groups.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use harness::{DatabaseServer, Draft, Fixture, Gate, Journal, start, stop};
use parking_lot::Mutex;
use rocketmq_actors::{App, BoxError, Json, State, consumer, handlers};
use sqlx::{Connection, Executor, PgConnection};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::interval;

const OUTAGE: Duration = Duration::from_secs(60);
/// Of each member.
const CONNECTIONS: usize = 4;
const SECONDS_BEFORE: u32 = 5;
const SECONDS_IN_ALL: u32 = SECONDS_BEFORE + 60 + 6;

#[derive(Clone)]
struct Ledger {
    url: String,
    group: String,
    /// A pool would wait for a database that is down. A connection fails at once.
    idle: Arc<Mutex<Vec<PgConnection>>>,
    permits: Arc<Semaphore>,
    booked: Journal<(i64, Instant)>,
}

#[consumer(topic = "unset", retry(attempts = 5, backoff = "1s"))]
async fn book(Json(payment): Json<i64>, State(ledger): State<Ledger>) -> Result<(), BoxError> {
    let _permit = ledger.permits.acquire().await?;
    let idle = ledger.idle.lock().pop();
    let mut connection = match idle {
        Some(connection) => connection,
        None => PgConnection::connect(&ledger.url).await?,
    };
    let insert = sqlx::query("INSERT INTO payments VALUES ($1, $2) ON CONFLICT DO NOTHING");
    insert.bind(&ledger.group).bind(payment).execute(&mut connection).await?;
    ledger.idle.lock().push(connection);
    ledger.booked.push((payment, Instant::now()));
    Ok(())
}

struct Run {
    fixture: Fixture,
    sent: Vec<Instant>,
    booked: Vec<(i64, Instant)>,
}

async fn run(url: &str, order: &str, rate: u32, warmed_up: Gate) -> Run {
    let (fixture, booked) = (Fixture::new(4).await, Journal::default());
    let mut members = Vec::new();
    for _ in 0..2 {
        let (url, group, booked) = (url.to_owned(), fixture.group.clone(), booked.clone());
        let config =
            fixture.config(&format!("group = {{ handlers = ['book'], order = '{order}' }}"));
        let (idle, permits) = (Arc::default(), Arc::new(Semaphore::new(CONNECTIONS)));
        let app = App::new(config).state(Ledger { url, group, idle, permits, booked });
        members.push(start(app.handlers(handlers![book])).await);
    }
    let (mut ticks, mut sent) = (interval(Duration::from_secs(1) / rate), Vec::new());
    for payment in 0..(rate * SECONDS_IN_ALL) as usize {
        ticks.tick().await;
        let draft = Draft::new(payment.to_string()).order_key(&(payment % 100).to_string());
        fixture.referee.send_all(&fixture.queues[payment % 4], &[draft]).await;
        sent.push(Instant::now());
        if payment == (rate * SECONDS_BEFORE) as usize {
            warmed_up.open();
        }
    }
    let booked = booked.count(sent.len()).await;
    join_all(members.into_iter().map(stop)).await;
    Run { fixture, sent, booked }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL, and takes over a minute: run tests/real-broker"]
async fn a_minute_without_the_database_costs_no_dead_letter_and_few_log_lines() {
    let postgres = Arc::new(DatabaseServer::postgres(&["fsync=off"]));
    let table = "CREATE TABLE payments (reader text, id bigint, PRIMARY KEY (reader, id))";
    PgConnection::connect(postgres.url()).await.unwrap().execute(table).await.unwrap();
    let cases =
        [("none", 50), ("key", 50), ("none", 1), ("key", 1)].map(|it| (it, Gate::default()));
    let runs =
        cases.iter().map(|((order, rate), gate)| run(postgres.url(), order, *rate, gate.clone()));
    let outage = async {
        join_all(cases.iter().map(|(_, warmed_up)| warmed_up.pass())).await;
        let (stopping, starting) = (postgres.clone(), postgres.clone());
        spawn_blocking(move || stopping.stop()).await.unwrap();
        tokio::time::sleep(OUTAGE).await;
        spawn_blocking(move || starting.start()).await.unwrap();
        Instant::now()
    };
    let (runs, returned) = tokio::join!(join_all(runs), outage);

    let mut connection = PgConnection::connect(postgres.url()).await.unwrap();
    for (Run { fixture, sent, booked }, (case, _)) in runs.into_iter().zip(cases) {
        let count = sqlx::query_scalar("SELECT count(*) FROM payments WHERE reader = $1");
        let rows: i64 = count.bind(&fixture.group).fetch_one(&mut connection).await.unwrap();
        let letters = fixture.referee.read(&format!("%DLQ%{}", fixture.group)).await.len();
        assert_eq!((rows as usize, letters), (sent.len(), 0), "{case:?}");

        let lines = fixture.logs().matching(|it| it.level <= tracing::Level::INFO).len();
        let mut waited = Vec::from_iter(
            booked.iter().filter(|(it, at)| sent[*it as usize] < returned && *at > returned),
        );
        waited.sort_by_key(|(_, at)| *at);
        let caught_up = waited.last().unwrap().1 - returned;
        println!(
            "{case:?}: {lines} log lines; {} messages caught up in {caught_up:.1?}",
            waited.len()
        );
        assert!(
            lines < 50 && caught_up < Duration::from_secs(5),
            "{case:?}: {lines} {caught_up:?}"
        );
        for key in (0..100).filter(|_| case.0 == "key") {
            assert!(booked.iter().map(|(it, _)| it).filter(|it| *it % 100 == key).is_sorted());
        }
    }
}
