//! The public handle, over real sockets.

use super::*;
use crate::embedded::{Cluster, ClusterBuilder};
use crate::protocol::TopicRoute;
use crate::{Config, Outgoing, Producer};

async fn route(cluster: &Cluster, topic: &str) -> TopicRoute {
    let request = Names::new(topic, "").ask(request::ROUTE);
    json::parse(&Wire::dial(&cluster.name_server()).await.ok(request).await.body).unwrap()
}

async fn send_and_pull(cluster: &Cluster) {
    cluster.create_topic("orders", 1).unwrap();
    let toml = format!("[client]\nname_servers = [{:?}]", cluster.name_server());
    let producer = Producer::connect(&Config::from_toml(&toml).unwrap()).await.unwrap();
    let receipt = producer.send(Outgoing::new("orders", "one")).await.unwrap();

    let names = Names::new("orders", "billing");
    let route = route(cluster, "orders").await;
    let mut broker = Wire::dial(route.broker("broker-a").unwrap().master().unwrap()).await;
    let message = &names.messages(&broker.ok(names.pull(0)).await)[0];
    assert_eq!((message.id(), message.body()), (receipt.id(), &b"one"[..]));
}

#[tokio::test]
async fn what_the_producer_sends_can_be_pulled() {
    send_and_pull(&Cluster::start().await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs IPv6 on the loopback interface"]
async fn a_cluster_runs_on_ipv6() {
    let builder = Cluster::builder().address("[::1]:0".parse().unwrap());
    send_and_pull(&builder.start().await.unwrap()).await;
}

#[tokio::test]
async fn a_topic_is_created_and_resized_on_every_broker() {
    let cluster = Cluster::builder().brokers(2).start().await.unwrap();
    for queues in [4, 1] {
        cluster.create_topic("orders", queues).unwrap();
        let all = route(&cluster, "orders").await.readable_queues("orders");
        assert_eq!(all.len(), 2 * queues as usize);
        assert_eq!(all.last(), Some(&MessageQueue::new("orders", "broker-b", queues - 1)));
    }
}

#[tokio::test]
async fn broker_ids_are_bare_keys_except_in_routes_for_newer_clients() {
    let mut wire = InMemory::start(&Settings::default()).connect(Server::Name);
    let route = Names::new("TBW102", "").ask(request::ROUTE);
    let mut old_route = route.clone();
    old_route.version = 399;
    let info = Frame::request(request::CLUSTER_INFO);
    for (request, key) in [(route, "\"0\""), (old_route, "0"), (info, "0")] {
        let body = String::from_utf8(wire.ok(request).await.body.into()).unwrap();
        assert!(body.contains(&format!("{{{key}:\"127.0.0.1:10911\"}}")), "{body}");
    }
}

#[tokio::test]
async fn dropping_a_cluster_closes_its_connections_and_ends_its_tasks() {
    let cluster = Cluster::builder().brokers(2).start().await.unwrap();
    let mut wire = Wire::dial(&cluster.name_server()).await;
    wire.ok(Frame::request(request::CLUSTER_INFO)).await;
    drop(cluster);
    assert!(!wire.receive().await);
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test]
async fn wrong_settings_are_refused_with_their_cause() {
    let cluster = Cluster::start().await.unwrap();
    let refusal = async |builder: ClusterBuilder| builder.start().await.unwrap_err().to_string();
    let at = |address: &str| Cluster::builder().address(address.parse().unwrap());
    assert!(refusal(Cluster::builder().brokers(0)).await.contains("1 to 26 brokers, not 0"));
    assert!(refusal(Cluster::builder().delay_levels([])).await.contains("at least one delay"));
    assert!(refusal(at(&cluster.name_server())).await.starts_with("cannot listen on 127.0.0.1:"));
    let everywhere = at("0.0.0.0:0").check().unwrap_err();
    assert!(everywhere.to_string().contains("not a loopback address"));

    for (name, queues, cause) in [("a b", 1, "a b"), ("TBW102", 1, "own topics"), ("t", 0, "not 0")]
    {
        let error = cluster.create_topic(name, queues).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_malformed_request_is_refused_and_a_malformed_frame_ends_only_its_connection() {
    let servers = InMemory::start(&Settings::default());
    let (mut wire, mut browser) =
        (servers.connect(Server::Broker(0)), servers.connect(Server::Broker(0)));
    browser.stream.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    assert!(!browser.receive().await);

    let names = Names::new("orders", "billing");
    for (request, code, cause) in [
        (names.pull(0).with("queueOffset", "first"), 1, "queueOffset"),
        (Frame::request(request::HEARTBEAT).with_body("{"), 1, "JSON"),
        (names.send(&[]).with("m", true), 1, "batch"),
        (names.create_topic(u32::MAX), 29, "1024 queues"),
        (Frame::request(request::END_TRANSACTION), 1, "producerGroup"),
        (
            Frame::request(request::CHECK_CONFIG).with_body(
                r#"{"subscriptionData":{"topic":"t","subString":"a >","expressionType":"SQL92"}}"#,
            ),
            23,
            "SQL",
        ),
    ] {
        let reply = wire.call(request).await;
        assert!(reply.code == code && reply.remark.as_ref().unwrap().contains(cause), "{reply:?}");
    }
}
