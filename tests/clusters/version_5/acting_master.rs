//! A name server lists a replica as id 0 while the master is away.

use harness::{
    BROKER_A, BROKER_B, Delivery, Fixture, Frame, NAME_SERVER, OwnCluster, Recorder, Referee,
    Signal, eventually, numbers, stop, until_reason,
};
use rocketmq_actors::{Outcome, Outgoing};

use super::traffic::until_all_done;

const UPDATE_NAME_SERVER_CONFIG: i16 = 318;
const REPLICA: &str = "broker-a/1";
const BOTH: [&str; 2] = ["enableSlaveActingMaster=true", "slaveReadEnable=true"];

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts Apache's 5.x broker: run tests/real-broker"]
async fn an_acting_master_counts_as_a_replica() {
    let cluster = OwnCluster::prepare();
    cluster.up(&BOTH);
    let mut fixture = Fixture::at(&cluster.name_server(), &[BROKER_A], 1).await;
    let switch = Frame::new(UPDATE_NAME_SERVER_CONFIG).with_body("supportActingMaster=true");
    fixture.referee.demand(NAME_SERVER, switch).await;

    // This group stops before there is a replica to learn its offsets.
    stop(fixture.start(&Recorder::default(), "").await).await;
    a_read_only_master_is_a_master(&fixture).await;
    cluster.broker(BROKER_B, 30, &[]);
    fixture.referee = Referee::connect(&cluster.name_server()).await;
    let mut spread = fixture.other_topic(&[BROKER_A, BROKER_B], 1).await.other_group();
    fixture.publish(0..10).await;
    spread.publish(0..10).await;
    let role = ["brokerName=broker-a", "brokerId=1", "brokerRole=SLAVE"];
    cluster.copy_topics(BROKER_A, "replica");
    cluster.broker("replica", 20, &[&role[..], &BOTH].concat());
    spread.referee = Referee::connect(&cluster.name_server()).await;
    let referee = &spread.referee;
    let pull = referee.pull_request(&spread.queues[0], 4);
    let copied = async || referee.ask(REPLICA, pull.clone()).await.code;
    eventually("the replica's copy", copied, |code| *code == 0).await;

    cluster.signal(BROKER_A, Signal::SIGKILL);
    let first =
        async || referee.route(&fixture.topic).await["brokerDatas"][0]["brokerAddrs"]["0"].take();
    eventually("an acting master", first, |first| *first == referee.servers[REPLICA]).await;

    // The replica cannot tell whether the group is new, so "last" must not skip the backlog.
    let backlog = Recorder::default();
    let restarted = fixture.start(&backlog, "").await;
    until_reason(&restarted, "has no master").await;

    let mut behind_proxy = fixture.clone();
    behind_proxy.name_server = tokio::task::block_in_place(|| cluster.proxy(&[]));
    let member = behind_proxy.start(&backlog, "").await;
    until_reason(&member, "acting master").await;
    stop(member).await;

    let in_order = Recorder::default();
    let ordered = "group = { order = 'queue', start_from = 'first' }";
    let ordered = fixture.other_group().start(&in_order, ordered).await;
    until_reason(&ordered, "waiting for its lock").await;

    // An unordered group reads the replica, and its retries go to the other broker.
    let seen = Recorder::with(async |delivery: Delivery| match delivery.attempt {
        1 => Outcome::Retry,
        _ => Outcome::Done,
    });
    let settings = "group.start_from = 'first'\nhandlers.record.retry.backoff = '1s'";
    let unordered = spread.start(&seen, settings).await;
    let done = seen.done.count(10).await;
    assert_eq!(numbers(&done), Vec::from_iter(0..10));
    assert!(done.iter().all(|it| it.queue.broker() == BROKER_B), "{done:?}");

    let producer = spread.producer().await;
    for _ in 0..4 {
        let receipt = producer.send(Outgoing::new(&spread.topic, "10")).await.unwrap();
        assert_eq!(receipt.queue().broker(), BROKER_B);
    }
    let refusal = producer.send(Outgoing::new(&fixture.topic, "10")).await.unwrap_err();
    assert!(refusal.to_string().contains("masters are running"), "{refusal}");
    assert_eq!(in_order.began.size(), 0);

    tokio::task::block_in_place(|| cluster.broker(BROKER_A, 10, &BOTH));
    until_all_done(&backlog, 10).await;
    until_all_done(&in_order, 10).await;
    for app in [restarted, ordered, unordered] {
        stop(app).await;
    }
}

/// Its route looks just like that of an acting master.
async fn a_read_only_master_is_a_master(fixture: &Fixture) {
    let closed = fixture.other_topic(&[BROKER_A], 1).await.other_group();
    closed.publish([0]).await;
    closed.referee.shape_topic(&closed.topic, BROKER_A, [1, 1, 4]).await;
    let seen = Recorder::default();
    let app = closed.start(&seen, "group = { order = 'queue', start_from = 'first' }").await;
    seen.done.count(1).await;
    stop(app).await;
}
