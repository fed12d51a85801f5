//! Requests and replies, with Apache's Java client as the other side.

use std::collections::BTreeSet;

use harness::{BROKER_A, BROKER_B, DEADLINE, Fixture, start, stop};
use rocketmq_actors::Outgoing;

use crate::replies::{Desk, app, is_refused_by_the_proxy};

#[tokio::test]
#[ignore = "needs Java: run tests/real-broker"]
async fn each_side_of_a_request_works_against_javas_other_side() {
    let ours = Fixture::new(1).await;
    if is_refused_by_the_proxy(&ours).await {
        return;
    }
    let javas = ours.other_group().other_topic(&[BROKER_A], 1).await;
    let answering = javas.java("answer", &["--group", &javas.group]);
    let (app, mut asking) = (start(app(&ours, &Desk::default())).await, ours.java("ask", &[]));
    let large = "large".repeat(2000);

    for body in ["tea", &large, "-"] {
        asking.tell(body).await;
    }
    let replies = asking.events.count(3).await;
    let bodies = Vec::from_iter(replies.iter().map(|it| it["body"].as_str().unwrap()));
    assert_eq!(bodies, ["TEA", &large.to_uppercase(), ""]);
    assert_eq!(replies[0]["properties"]["by"], "rust");
    stop(app).await;

    let producer = javas.producer().await;
    for body in ["a", "b", "c", &large] {
        let reply = producer.request(Outgoing::new(&javas.topic, body), DEADLINE).await.unwrap();
        assert_eq!(reply.body(), body.to_uppercase().as_bytes());
    }
    // Java's replies also take the broker that does not have the request's topic.
    let replied = answering.events.count(4).await;
    let brokers = BTreeSet::from_iter(replied.iter().map(|it| it["broker"].as_str().unwrap()));
    assert!(brokers.contains(BROKER_B), "{brokers:?}");
}
