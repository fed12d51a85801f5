//! What `rmqa` says where access control forbids an action.

use harness::{BROKER_A, OwnCluster, Ran, Recorder, bodies, rmqa, start, stop, until_reason};
use rocketmq_actors::{Admin, MessageQueue, Outcome, Outgoing, Producer};

use crate::access;

/// `onlooker` may look at everything, and consume as no group. `operator` may consume as one.
const ACCOUNTS: &str = "
accounts:
  - { accessKey: admin-user, secretKey: admin-secret, admin: true }
  - accessKey: onlooker-user
    secretKey: onlooker-secret
    defaultTopicPerm: SUB
    defaultGroupPerm: DENY
  - accessKey: operator-user
    secretKey: operator-secret
    defaultTopicPerm: DENY
    defaultGroupPerm: DENY
    topicPerms: [orders=SUB]
    groupPerms: [billing=SUB]
";

const GRANTS: [(&str, &str); 2] =
    [("onlooker", "Topic:*,Group:* -a Get"), ("operator", "Topic:orders,Group:billing -a Get,Sub")];

fn keys(name: &str) -> String {
    access::keys(&format!("{name}-user"), &format!("{name}-secret"))
}

async fn run_as(cluster: &OwnCluster, user: &str, arguments: &str) -> Ran {
    let file = cluster.write(&format!("{user}.toml"), &keys(user));
    rmqa(&cluster.name_server(), &format!("{arguments} --config {file}"), b"").await
}

#[tokio::test]
#[ignore = "starts Apache's broker: run tests/real-broker"]
async fn a_read_only_account_finds_a_message_and_only_sub_on_the_group_skips_it() {
    let cluster = access::guarded(ACCOUNTS, &GRANTS);
    let admin = cluster.config(&keys("admin"));
    Admin::connect(&admin).await.unwrap().create_topic("orders", 1).await.unwrap();
    let seen = Recorder::with(async |it| match &*it.body {
        "bad" => Outcome::retry_after(std::time::Duration::from_secs(3600)),
        _ => Outcome::Done,
    });
    let app =
        start(cluster.app(&seen, &(keys("operator") + "groups.billing.order = 'queue'"))).await;
    let producer = Producer::connect(&admin).await.unwrap();
    for body in ["bad", "after"] {
        let queue = MessageQueue::new("orders", BROKER_A, 0);
        producer.send(Outgoing::new("orders", body).queue(queue)).await.unwrap();
    }
    until_reason(&app, "next try in").await;
    let id = seen.failed.all().remove(0).id;

    let found = run_as(&cluster, "onlooker", &format!("find --id {id} --json")).await.json();
    assert_eq!(found[0]["fates"][0]["state"], "waiting", "{found:?}");
    for command in ["skip", "retry"] {
        let ran =
            run_as(&cluster, "onlooker", &format!("{command} billing --id {id} --execute")).await;
        assert!(
            ran.code == 1 && ran.errors.contains("needs Sub on the group \"billing\""),
            "{ran:?}"
        );
    }
    let ran = run_as(&cluster, "nobody", &format!("find --id {id}")).await;
    assert!(ran.code == 1 && ran.errors.contains("`client.credentials` and Sub or Get"), "{ran:?}");
    until_reason(&app, "next try in").await;
    assert_eq!(seen.began.size(), 1);

    run_as(&cluster, "operator", &format!("skip billing --id {id} --execute")).await.text();
    let after = seen.done.count(1).await;
    assert_eq!(bodies(&after), ["after"]);
    // Without a look at the dead letters, a message that has left its queue may be one.
    let find = format!("find --id {} --group billing --json", after[0].id);
    let fate = run_as(&cluster, "operator", &find).await.json()[0]["fates"][0].clone();
    assert!(fate["state"] == "unknown" && fate["cause"].to_string().contains("%DLQ%"), "{fate}");
    assert_eq!(run_as(&cluster, "onlooker", &find).await.json()[0]["fates"][0]["state"], "done");
    stop(app).await;
}
