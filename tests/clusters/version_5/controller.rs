//! A controller replaces a master that is frozen, and later one that is killed.

use std::time::{Duration, SystemTime};

use harness::{
    BROKER_A, Delivery, Fixture, Frame, OwnCluster, Recorder, Referee, Signal, code, eventually,
    numbers, stop,
};

use super::traffic::{KEYS, Traffic, until_all_done};

const SYNC_STATE: i16 = 1006;
const CONTROLLER: &str = "controller";
/// The name of the second server's files. Its broker name is that of the first.
const SECOND: &str = "second";
const RESUMES_WITHIN: Duration = Duration::from_secs(2);

async fn until_both_are_in_sync(referee: &Referee) {
    let request = Frame::new(SYNC_STATE).with_body(format!("[{BROKER_A:?}]"));
    let in_sync = async || {
        let state = referee.demand(CONTROLLER, request.clone()).await.json();
        state["replicasInfoTable"][BROKER_A]["inSyncReplicas"].as_array().map(Vec::len)
    };
    eventually("two servers in sync", in_sync, |count| *count == Some(2)).await;
}

/// Waits until the route names another master. It gives the last time at which it did not.
async fn until_new_master(fixture: &mut Fixture) -> SystemTime {
    let old = fixture.referee.servers[BROKER_A].clone();
    let mut asked = [SystemTime::now(); 2];
    let master = async || {
        asked = [asked[1], SystemTime::now()];
        let route = fixture.referee.route(&fixture.topic).await;
        route["brokerDatas"][0]["brokerAddrs"]["0"].as_str().map(str::to_owned)
    };
    let new = eventually("a new master", master, |it| it.as_ref().is_some_and(|it| *it != old));
    let new = new.await.unwrap();
    fixture.referee.servers.insert(BROKER_A.to_owned(), new);
    asked[0]
}

/// When the last of the lanes first finished a message numbered `from` or higher.
async fn resumed_at(seen: &Recorder, from: usize, lanes: usize) -> SystemTime {
    let mut times = Vec::new();
    for lane in 0..lanes {
        let is_new = |it: &Delivery| it.number() >= from && it.number() % lanes == lane;
        times.push(seen.done.find("a message from the new master", is_new).await.began);
    }
    times.into_iter().max().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts Apache's 5.x broker: run tests/real-broker"]
async fn groups_and_the_producer_follow_a_new_master_within_two_seconds_and_skip_nothing() {
    let cluster = OwnCluster::prepare();
    let controller = cluster.controller(&["scanNotActiveBrokerInterval=500"]);
    let settings = [
        &format!("controllerAddr={controller}"),
        "enableControllerMode=true",
        "allAckInSyncStateSet=true",
        "brokerName=broker-a",
        "controllerHeartBeatTimeoutMills=4000",
        "syncBrokerMetadataPeriod=1000",
    ];
    cluster.up(&settings);
    let mut busy = Fixture::at(&cluster.name_server(), &[BROKER_A], 4).await;
    // Only long polls wait on this topic, and they give no sign of a frozen master.
    let mut quiet = busy.other_topic(&[BROKER_A], 1).await.other_group();
    cluster.copy_topics(BROKER_A, SECOND);
    cluster.broker(SECOND, 20, &settings);
    busy.referee = Referee::connect(&cluster.name_server()).await;
    let replica = busy.referee.servers.keys().find(|name| name.contains('/')).unwrap().clone();
    busy.referee.servers.insert(CONTROLLER.to_owned(), controller);

    let [unordered, ordered, idle, restarted] = std::array::from_fn(|_| Recorder::default());
    let (in_order, absent) = (busy.other_group(), busy.other_group());
    let apps = [
        busy.start(&unordered, "").await,
        in_order.start(&ordered, "group.order = 'key'").await,
        in_order.start(&ordered, "group.order = 'key'").await,
        quiet.start(&idle, "").await,
    ];
    let leaver = absent.start(&restarted, "").await;
    let traffic = Traffic::start(&busy).await;
    // This group leaves before the replica has any offset of it.
    restarted.done.count(20).await;
    stop(leaver).await;
    for queue in &busy.queues {
        let request = (Frame::new(code::QUERY_OFFSET).with("consumerGroup", &in_order.group))
            .with("topic", queue.topic())
            .with("queueId", queue.id());
        let copied = async || busy.referee.ask(&replica, request.clone()).await;
        let is_past_the_start = |reply: &Frame| reply.code == 0 && reply.number("offset") > 1;
        eventually("the replica's offset", copied, is_past_the_start).await;
    }

    for (round, (server, signal)) in
        [(BROKER_A, Signal::SIGSTOP), (SECOND, Signal::SIGKILL)].into_iter().enumerate()
    {
        until_both_are_in_sync(&busy.referee).await;
        traffic.until_more(50).await;
        cluster.signal(server, signal);
        let routed = until_new_master(&mut busy).await;
        // The old master may have stored the message that is being sent.
        let next = traffic.receipts.size() + 1;
        quiet.referee = busy.referee.clone();
        quiet.publish([round]).await;
        for (name, seen, from, lanes) in [
            ("unordered", &unordered, next, KEYS),
            ("ordered", &ordered, next, KEYS),
            ("idle", &idle, round, 1),
        ] {
            let took = resumed_at(seen, from, lanes).await.duration_since(routed).unwrap();
            println!("{signal}: the {name} group resumed {took:.2?} after the new route");
            assert!(took < RESUMES_WITHIN, "the {name} group took {took:?} after {signal}");
        }
        if signal == Signal::SIGSTOP {
            cluster.signal(server, Signal::SIGCONT);
        }
    }

    let sent = traffic.stop().await.len();
    let stored = busy.referee.read_queues(&busy.queues).await;
    let body = |body: &[u8]| str::from_utf8(body).unwrap().parse::<usize>().unwrap();
    let stored = std::collections::BTreeSet::from_iter(stored.iter().map(|it| body(&it.body)));
    assert_eq!(Vec::from_iter(stored), Vec::from_iter(0..sent), "a confirmed send was lost");
    let returned = absent.start(&restarted, "").await;
    for seen in [&unordered, &ordered, &restarted] {
        until_all_done(seen, sent).await;
    }
    ordered.assert_in_order(KEYS);
    for app in apps.into_iter().chain([returned]) {
        stop(app).await;
    }
    assert_eq!(numbers(&idle.done.all()), [0, 1]);
    assert_eq!(unordered.done.matching(|it| it.number() < KEYS).len(), KEYS);
    assert_eq!(ordered.done.matching(|it| it.number() < KEYS).len(), KEYS, "it began anew");
}
