//! Liveness, whose margins are too long for every run.

use std::sync::{Arc, Barrier};

use harness::{Fixture, Recorder, start, until_status};
use rocketmq_actors::Outcome;

#[tokio::test]
#[ignore = "waits 30 s for a call to count as hung"]
async fn a_handler_that_blocks_its_thread_past_its_timeout_fails_liveness() {
    let (fixture, barrier) = (Fixture::new(1).await, Arc::new(Barrier::new(2)));
    let blocking = barrier.clone();
    let seen = Recorder::with(async move |_| {
        blocking.wait();
        Outcome::Done
    });
    let handlers = tokio::runtime::Runtime::new().unwrap();
    let app =
        fixture.app(&seen, "handlers.record.timeout = '1s'").runtime(handlers.handle().clone());
    let app = start(app).await;
    fixture.publish([0]).await;
    assert!(
        until_status(&app, |status| !status.live).await.problems[0].contains("blocks its thread")
    );
    barrier.wait();
    until_status(&app, |status| status.live).await;
    harness::stop(app).await;
    handlers.shutdown_background();
}
