//! Name servers that do not all know the same.

use harness::{BROKER_A, BROKER_B, Call, Fixture, Frame, Recorder, code, numbers, stop, unique};
use rocketmq_actors::Admin;

/// Answers as a name server with which `brokers` have not registered.
pub async fn without(brokers: &[&str], call: Call) -> Option<Frame> {
    let request = call.frame.clone();
    let reply = call.forward().await?;
    if reply.code != 0 || !matches!(request.code, code::ROUTE | code::CLUSTER) {
        return Some(reply);
    }
    let mut body = reply.json();
    if request.code == code::CLUSTER {
        let table = body["brokerAddrTable"].as_object_mut().unwrap();
        table.retain(|name, _| !brokers.contains(&name.as_str()));
        return Some(reply.with_body(body.to_string()));
    }
    for list in ["brokerDatas", "queueDatas"] {
        let list = body[list].as_array_mut().unwrap();
        list.retain(|data| !brokers.contains(&data["brokerName"].as_str().unwrap()));
        if list.is_empty() {
            return Some(request.reply(17, "No topic route info in name server"));
        }
    }
    Some(reply.with_body(body.to_string()))
}

#[tokio::test]
async fn a_name_server_that_knows_no_broker_or_only_some_hides_nothing() {
    for unknown in [&[BROKER_A, BROKER_B][..], &[BROKER_B]] {
        let (fixture, seen) = (Fixture::on(&[BROKER_A, BROKER_B], 1).await, Recorder::default());
        let (first, relay) = fixture.relayed().await;
        relay.intercept(move |call| without(unknown, call));
        let servers =
            format!("client.name_servers = [{:?}, {:?}]", first.name_server, fixture.name_server);

        let (admin, topic) = (Admin::connect(&fixture.config(&servers)).await, unique("topic"));
        admin.unwrap().create_topic(&topic, 1).await.unwrap();
        assert_eq!(fixture.referee.queues(&topic).await.len(), 2);

        fixture.publish(0..4).await;
        let app = fixture.start(&seen, &format!("{servers}\ngroup.start_from = 'first'")).await;
        assert_eq!(numbers(&seen.done.count(4).await), [0, 1, 2, 3]);
        stop(app).await;
    }
}
