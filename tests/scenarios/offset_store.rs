//! A store of the user's own, well-behaved or not.

use std::collections::BTreeMap;
use std::sync::Arc;

use harness::{Fixture, Journal, Recorder, code, eventually, numbers, start, stop, within};
use parking_lot::Mutex;
use rocketmq_actors::pull::Filter;
use rocketmq_actors::{AppHandle, BoxError, MessageQueue, OffsetStore};
use tokio::runtime::{self, Handle};

#[derive(Debug, Clone, Copy)]
enum Fault {
    Error,
    Hang,
    Panic,
}

#[derive(Clone, Default)]
pub struct Store {
    offsets: Arc<Mutex<BTreeMap<MessageQueue, u64>>>,
    fault: Arc<Mutex<Option<Fault>>>,
    /// The runtime of each call.
    calls: Journal<runtime::Id>,
}

impl Store {
    async fn enter(&self) -> Result<(), BoxError> {
        self.calls.push(Handle::current().id());
        let fault = *self.fault.lock();
        match fault {
            None => Ok(()),
            Some(Fault::Error) => Err("the database is down".into()),
            Some(Fault::Hang) => std::future::pending().await,
            Some(Fault::Panic) => panic!("a bug in the store"),
        }
    }

    pub async fn start(&self, fixture: &Fixture, seen: &Recorder, settings: &str) -> AppHandle {
        start(fixture.app(seen, settings).offset_store(&fixture.group, self.clone())).await
    }

    pub async fn until_total(&self, total: u64) {
        let sum = async || self.offsets.lock().values().sum::<u64>();
        eventually("the store's offsets", sum, |sum| *sum == total).await;
    }
}

impl OffsetStore for Store {
    async fn load(&self, _: &str, queue: &MessageQueue) -> Result<Option<u64>, BoxError> {
        self.enter().await?;
        Ok(self.offsets.lock().get(queue).copied())
    }

    async fn save(&self, _: &str, queue: &MessageQueue, offset: u64) -> Result<(), BoxError> {
        self.enter().await?;
        self.offsets.lock().insert(queue.clone(), offset);
        Ok(())
    }
}

#[tokio::test]
async fn a_group_starts_commits_and_resumes_through_its_store_on_the_users_runtime() {
    for model in ["group.model = 'clustering'", "group.model = 'broadcasting'"] {
        let (fixture, relay) = Fixture::new(2).await.relayed().await;
        let (store, seen) = (Store::default(), Recorder::default());
        for end in [4, 8, 12] {
            fixture.publish(end - 4..end).await;
            let app = store.start(&fixture, &seen, model).await;
            store.until_total(end as u64).await;
            stop(app).await;
        }
        assert_eq!(numbers(&seen.began.all()), Vec::from_iter(4..12), "{model}");
        assert!(store.calls.all().iter().all(|runtime| *runtime == Handle::current().id()));
        assert!(relay.sent(code::COMMIT).is_empty() && relay.sent(code::QUERY_OFFSET).is_empty());
    }
}

#[tokio::test]
async fn a_stream_resumes_and_commits_through_its_store() {
    let (fixture, store) = (Fixture::new(1).await, Store::default());
    fixture.publish(0..5).await;
    store.offsets.lock().insert(fixture.queues[0].clone(), 3);
    let stream = crate::pulling::client(&fixture, "").await.stream(&fixture.group);
    let stream = stream.subscribe(&fixture.topic, Filter::all()).offset_store(store.clone());
    let mut stream = stream.start().await.unwrap();
    assert_eq!(within("a message", stream.next()).await.unwrap().offset(), 3);
    stream.close().await.unwrap();
    assert_eq!(store.offsets.lock()[&fixture.queues[0]], 4);
    assert_eq!(fixture.committed().await, [None]);
}

#[tokio::test]
async fn a_store_that_fails_hangs_or_panics_is_reported_and_asked_again() {
    let faults = [
        (Fault::Error, "the database is down"),
        (Fault::Hang, "did not answer within 1s"),
        (Fault::Panic, "panicked: a bug in the store"),
    ];
    futures::future::join_all(faults.map(async |(fault, cause)| {
        let (fixture, store, seen) = (Fixture::new(1).await, Store::default(), Recorder::default());
        let logs = fixture.logs();
        let warning =
            async |what| logs.find(what, |log| log.warns_of(what) && log.warns_of(cause)).await;
        fixture.publish(0..5).await;
        store.offsets.lock().insert(fixture.queues[0].clone(), 2);
        *store.fault.lock() = Some(fault);
        let app = store.start(&fixture, &seen, "client.request_timeout = '1s'").await;
        warning("cannot read the stored offset").await;
        assert!(seen.began.all().is_empty(), "{fault:?}: a guess");
        *store.fault.lock() = None;
        store.until_total(5).await;

        *store.fault.lock() = Some(fault);
        fixture.publish(5..7).await;
        warning("cannot commit").await;
        *store.fault.lock() = None;
        store.until_total(7).await;

        *store.fault.lock() = Some(fault);
        fixture.publish([7]).await;
        assert_eq!(numbers(&seen.done.count(6).await), Vec::from_iter(2..8));
        let error = app.shutdown().await.unwrap_err().to_string();
        assert!(error.contains("offset 8 was not committed") && error.contains(cause), "{error}");
    }))
    .await;
}

#[tokio::test]
async fn a_store_for_no_group_or_beside_a_file_is_refused() {
    let fixture = Fixture::new(1).await;
    let with_file = "group = { model = 'broadcasting', offset_file = 'unused' }";
    for (group, settings, cause) in [
        (&fixture.group[1..], "", format!("did you mean {:?}", fixture.group)),
        (&fixture.group[..], with_file, "offset_file: has no effect".to_owned()),
    ] {
        let app = fixture.app(&Recorder::default(), settings).offset_store(group, Store::default());
        let error = app.start().await.unwrap_err().to_string();
        assert!(error.contains(&cause), "{error}");
    }
}
