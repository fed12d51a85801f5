//! The faults. They are the test's input, so time is what spaces them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use harness::{BROKER_A, DatabaseServer, OwnCluster, Signal};
use tokio::sync::Barrier;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::members::Members;

/// The outbox's claim lasts 5 s, so another member takes the frozen one's rows.
const LONG_FREEZE: Duration = Duration::from_secs(6);

/// A member's fault follows the event that it names, so that it hits a member at work.
#[derive(Debug, Clone, Copy)]
enum Fault {
    Kill(&'static str),
    Freeze(&'static str),
    LongFreeze(&'static str),
    /// The new broker does not know the frozen member, and gives its queues to the others.
    FreezeOverBrokerCrash,
    DatabaseCrash,
}

/// Fifty for the members, and two for the database.
fn plan(random: &mut fastrand::Rng) -> Vec<Fault> {
    let mut faults = Vec::new();
    for (count, fault) in [
        (24, Fault::Kill("write")),
        (2, Fault::Kill("send")),
        (17, Fault::Freeze("write")),
        (4, Fault::Freeze("send")),
        (2, Fault::LongFreeze("send")),
        (2, Fault::DatabaseCrash),
    ] {
        faults.extend(std::iter::repeat_n(fault, count));
    }
    random.shuffle(&mut faults);
    faults.insert(faults.len() / 2, Fault::FreezeOverBrokerCrash);
    faults
}

/// The broker of several runs, which crashes once, when all of them are ready for that.
pub struct SharedBroker {
    pub cluster: Arc<OwnCluster>,
    runs: Barrier,
}

impl SharedBroker {
    pub fn new(cluster: OwnCluster, runs: usize) -> Self {
        Self { cluster: Arc::new(cluster), runs: Barrier::new(runs) }
    }

    async fn crash_and_restart(&self) {
        if self.runs.wait().await.is_leader() {
            let cluster = self.cluster.clone();
            spawn_blocking(move || cluster.broker(BROKER_A, 10, &[])).await.unwrap();
        }
        self.runs.wait().await;
    }
}

pub async fn inflict(
    members: &mut Members,
    server: Option<Arc<DatabaseServer>>,
    broker: &SharedBroker,
    mut random: fastrand::Rng,
) {
    let began = Instant::now();
    members.until_all_work().await;
    for fault in plan(&mut random) {
        sleep(Duration::from_millis(random.u64(50..500))).await;
        // Some faults come within the transaction or the send, and some just after it.
        let lag = Duration::from_micros(random.u64(..5000));
        let victim = async |members: &Members, event| {
            let index = members.next_to(event).await;
            if lag >= Duration::from_millis(2) {
                sleep(lag).await;
            }
            index
        };
        println!("{} at {:.1?}: {fault:?}", members.kind, began.elapsed());
        match fault {
            Fault::Kill(event) => members.kill_and_replace(victim(members, event).await).await,
            Fault::Freeze(event) => {
                let length = Duration::from_millis(random.u64(50..600));
                freeze(members, victim(members, event).await, async { sleep(length).await }).await;
            }
            Fault::LongFreeze(event) => {
                members.until_all_work().await;
                let pause = async { sleep(LONG_FREEZE).await };
                freeze(members, victim(members, event).await, pause).await;
            }
            Fault::FreezeOverBrokerCrash => {
                members.until_all_work().await;
                broker.runs.wait().await;
                let restart = async {
                    broker.crash_and_restart().await;
                    sleep(Duration::from_secs(3)).await;
                };
                freeze(members, victim(members, "write").await, restart).await;
            }
            Fault::DatabaseCrash => {
                let Some(server) = server.clone() else { continue };
                members.until_all_work().await;
                victim(members, "write").await;
                spawn_blocking(move || (server.kill(), server.start())).await.unwrap();
            }
        }
    }
    members.until_all_work().await;
}

async fn freeze(members: &Members, index: usize, meanwhile: impl Future<Output = ()>) {
    members.signal(index, Signal::SIGSTOP);
    meanwhile.await;
    members.signal(index, Signal::SIGCONT);
}
