//! What RocketMQ 4 does not have. `tests/real-broker` leaves this module out for that version.

mod acting_master;
mod controller;
mod pop_retries;
mod proxy;
mod static_topics;
mod traffic;

use harness::{BROKER_B, OwnCluster};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts Apache's 5.x broker: run tests/real-broker"]
async fn static_topics_and_the_retries_of_pop_consumers_are_read() {
    let cluster = OwnCluster::prepare();
    cluster.up(&[]);
    cluster.broker(BROKER_B, 20, &["enableRetryTopicV2=true"]);
    pop_retries::check(&cluster).await;
    static_topics::check(&cluster).await;
}
