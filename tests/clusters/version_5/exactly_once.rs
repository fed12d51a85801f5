//! Two groups book payments through the inbox and the outbox, on each database at once, while
//! their processes are killed and frozen, and the database and the broker crash.
//!
//! It passes on RocketMQ 4 too, and is in this module only to save time.
//! `CHAOS_SEED` sets the order of the faults and the pauses between them.

mod books;
mod faults;
mod members;
mod verdict;

use std::sync::Arc;
use std::time::Duration;

use harness::{BROKER_A, DatabaseServer, Fixture, Gate, OwnCluster, Payment};
use tokio::time::{MissedTickBehavior, interval};

use books::{ACCOUNTS, Books};
use faults::SharedBroker;
use members::Members;

/// Each of three members gets two queues of each topic.
const QUEUES: u32 = 6;

/// Sends up to 30 payments a second, and gives those that the broker has confirmed.
///
/// A send that fails is repeated before the next. Some are also repeated on purpose, under the
/// same id, as a producer does when a reply is lost.
async fn pay(payments: &Fixture, mut random: fastrand::Rng, enough: &Gate) -> Vec<Payment> {
    let (producer, mut confirmed) = (payments.producer().await, Vec::new());
    let mut ticks = interval(Duration::from_secs(1) / 30);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for number in 0.. {
        let payment =
            Payment { number, account: random.u32(..ACCOUNTS), amount: random.i64(1..1_000_000) };
        let message =
            payment.request(&payments.topic).property("UNIQ_KEY", format!("{number:032}"));
        let mut copies = if number % 25 == 0 { 2 } else { 1 };
        while copies > 0 {
            ticks.tick().await;
            if enough.is_open() {
                return confirmed;
            }
            if producer.send(message.clone()).await.is_ok() {
                confirmed.push(payment);
                copies -= 1;
            }
        }
    }
    confirmed
}

async fn check(books: Books, server: Option<Arc<DatabaseServer>>, broker: &SharedBroker) {
    let seed = std::env::var("CHAOS_SEED").map_or(1, |seed| seed.parse().expect("CHAOS_SEED"));
    let mut random = fastrand::Rng::with_seed(seed);
    let payments = Fixture::at(&broker.cluster.name_server(), &[BROKER_A], QUEUES).await;
    let events = payments.other_topic(&[BROKER_A], QUEUES).await.other_group();
    let (mut members, enough) = (Members::start(&books, &payments, &events), Gate::default());
    let (confirmed, ()) = tokio::join!(pay(&payments, random.fork(), &enough), async {
        faults::inflict(&mut members, server, broker, random).await;
        enough.open();
    });
    verdict::until_settled(&books, &payments, &events).await;
    let repeats = members.stop().await;
    verdict::judge(&books, &payments, &events, &confirmed, &repeats).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts Apache's broker, PostgreSQL and MariaDB: run tests/real-broker"]
async fn each_payment_is_booked_once_and_in_order_through_kills_freezes_and_restarts() {
    let mut cluster = OwnCluster::prepare();
    // Only the member that finds a dead one's file releases its locks, and it may be killed first.
    cluster.java_options = "-Drocketmq.broker.rebalance.lockMaxLiveTime=15000".into();
    let (postgres, mariadb) = std::thread::scope(|scope| {
        let postgres = scope.spawn(|| Arc::new(DatabaseServer::postgres(&[])));
        let mariadb = scope.spawn(|| Arc::new(DatabaseServer::mariadb(&[])));
        cluster.up(&[]);
        (postgres.join().unwrap(), mariadb.join().unwrap())
    });
    let folder = tempfile::tempdir().unwrap();
    let file = format!("sqlite://{}/books.db?mode=rwc", folder.path().display());
    let broker = SharedBroker::new(cluster, 3);
    tokio::join!(
        check(Books::create(postgres.url()).await, Some(postgres.clone()), &broker),
        check(Books::create(mariadb.url()).await, Some(mariadb.clone()), &broker),
        check(Books::create(&file).await, None, &broker),
    );
}
