//! ACL 1 on 4.9 and ACL 2 on 5.x, on a broker that also has its SQL filters off.

use harness::{BROKER_A, OwnCluster, Recorder, bodies, is_version_4, start, stop, until_status};
use rocketmq_actors::pull::PullClient;
use rocketmq_actors::{Admin, MessageQueue, Outcome, Outgoing, Producer};

const ACCOUNTS: &str = "
accounts:
  - { accessKey: admin-user, secretKey: admin-secret, admin: true }
  - accessKey: app-user
    secretKey: app-secret
    defaultTopicPerm: DENY
    defaultGroupPerm: DENY
    topicPerms: [orders=SUB]
    groupPerms: [billing=SUB]
";

fn keys(user: &str, secret: &str) -> String {
    format!("client.credentials = {{ access_key = '{user}', secret_key = '{secret}' }}\n")
}

/// The account `app-user` may subscribe, and nothing else.
fn guarded() -> OwnCluster {
    let cluster = OwnCluster::prepare();
    cluster.write("conf/tools.yml", "accessKey: admin-user\nsecretKey: admin-secret\n");
    if is_version_4() {
        cluster.write("conf/plain_acl.yml", ACCOUNTS);
        cluster.up(&["aclEnable=true", "enablePropertyFilter=false"]);
        return cluster;
    }
    cluster.up(&[
        "enablePropertyFilter=false",
        "authenticationEnabled=true",
        "authorizationEnabled=true",
        "authenticationMetadataProvider=org.apache.rocketmq.auth.authentication.provider.\
         LocalAuthenticationMetadataProvider",
        "authorizationMetadataProvider=org.apache.rocketmq.auth.authorization.provider.\
         LocalAuthorizationMetadataProvider",
        r#"initAuthenticationUser={"username":"admin-user","password":"admin-secret"}"#,
        concat!(
            "innerClientAuthenticationCredentials=",
            r#"{"accessKey":"admin-user","secretKey":"admin-secret"}"#
        ),
    ]);
    cluster.mqadmin("createUser -c DefaultCluster -u app-user -p app-secret");
    cluster.mqadmin(
        "createAcl -c DefaultCluster -s User:app-user -r Topic:orders,Group:billing \
         -a Sub -d Allow",
    );
    cluster
}

#[tokio::test]
#[ignore = "starts Apache's broker: run tests/real-broker"]
async fn an_account_that_may_only_subscribe_consumes_and_wrong_keys_stop_the_start() {
    let cluster = guarded();
    let admin = cluster.config(&keys("admin-user", "admin-secret"));
    Admin::connect(&admin).await.unwrap().create_topic("orders", 2).await.unwrap();
    let producer = Producer::connect(&admin).await.unwrap();
    let send = async |body: &str, total: &str| {
        producer.send(Outgoing::new("orders", body).property("total", total)).await.unwrap();
    };
    send("old", "500").await;

    for wrong in [String::new(), keys("app-user", "wrong-secret"), keys("nobody", "app-secret")] {
        let error = cluster.refusal(&wrong).await;
        assert!(error.contains("client.credentials") && !error.contains("-secret"), "{error}");
    }

    let seen = Recorder::with(async |it| match (&*it.body, it.attempt) {
        ("fraud", _) => Outcome::dead_letter("fraud"),
        ("flaky" | "kept", 1) => Outcome::Retry,
        _ => Outcome::Done,
    });
    let settings = keys("app-user", "app-secret") + "handlers.record.sql = 'total > 100'";
    let app = start(cluster.app(&seen, &settings)).await;
    for (body, total) in [("small", "1"), ("fraud", "500"), ("flaky", "500")] {
        send(body, total).await;
    }
    assert_eq!(bodies(&seen.done.count(1).await), ["flaky"]);
    until_status(&app, |status| status.ready && status.queues().all(|it| it.lag == 0)).await;

    assert_eq!(seen.done.all()[0].queue.topic(), "%RETRY%billing");
    let letters = PullClient::connect(&admin).await.unwrap();
    let dead = MessageQueue::new("%DLQ%billing", BROKER_A, 0);
    let letter = letters.pull("inspector", &dead, 0).await.unwrap().messages.remove(0);
    assert_eq!(letter.property("DEAD_LETTER_REASON"), Some("fraud"));

    // A retry topic that may not be written gets no copy.
    cluster.mqadmin("updateTopicPerm -c DefaultCluster -t %RETRY%billing -p 4");
    stop(app).await;
    let app = start(cluster.app(&seen, &settings)).await;
    send("kept", "500").await;
    assert_eq!(seen.done.count(2).await[1].queue.topic(), "orders");
    stop(app).await;
    assert_eq!(bodies(&seen.failed.all()), ["flaky", "fraud", "kept"]);
}
