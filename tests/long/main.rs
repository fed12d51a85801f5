//! Scenarios that are too long for every run: rolling deploys at full size, and locks that expire.

mod failures;
mod hangs;
mod locks;

use harness::{Rolling, Signal};

const FULL: Rolling = Rolling { messages: 120_000, concurrency: 20 };

#[tokio::test]
#[ignore = "takes a minute"]
async fn sigterm_repeats_nothing_without_order() {
    FULL.check("none", Signal::SIGTERM).await;
}

#[tokio::test]
#[ignore = "takes a minute"]
async fn sigterm_repeats_nothing_in_key_order() {
    FULL.check("key", Signal::SIGTERM).await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn sigterm_repeats_nothing_in_queue_order() {
    FULL.check("queue", Signal::SIGTERM).await;
}

#[tokio::test]
#[ignore = "takes a minute"]
async fn sigkill_loses_nothing_without_order() {
    FULL.check("none", Signal::SIGKILL).await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn sigkill_loses_nothing_in_key_order() {
    FULL.check("key", Signal::SIGKILL).await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn sigkill_loses_nothing_in_queue_order() {
    FULL.check("queue", Signal::SIGKILL).await;
}
