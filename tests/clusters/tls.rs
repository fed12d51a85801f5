//! Servers that insist on TLS and on a client's certificate.

use harness::{OwnCluster, Recorder, start, stop, until_status};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rocketmq_actors::{Admin, Outgoing, Producer};

fn subject(name: &str, hosts: &[&str]) -> CertificateParams {
    let mut params =
        CertificateParams::new(Vec::from_iter(hosts.iter().map(|it| it.to_string()))).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = subject(name, &[]);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

#[tokio::test]
#[ignore = "starts Apache's broker: run tests/real-broker"]
async fn both_sides_are_verified_and_each_mistake_is_named() {
    let (mut cluster, ca) = (OwnCluster::prepare(), authority("test-ca"));
    let next_ca = authority("next-ca");
    let issue = |name: &str, ca: &CertifiedIssuer<'_, KeyPair>| {
        let key = KeyPair::generate().unwrap();
        let certificate = subject(name, &["127.0.0.1", "mq.test"]).signed_by(&key, ca).unwrap();
        (
            cluster.write(&format!("{name}.pem"), &certificate.pem()),
            cluster.write(&format!("{name}.key"), &key.serialize_pem()),
        )
    };
    let ((server, server_key), (client, client_key)) = (issue("server", &ca), issue("client", &ca));
    let (next_server, next_client) =
        (issue("next-server", &next_ca), issue("next-client", &next_ca));
    let both = cluster.write("both.pem", &(ca.pem() + &next_ca.pem()));
    let (trusted, other) =
        (cluster.write("ca.pem", &ca.pem()), cluster.write("other.pem", &authority("other").pem()));
    cluster.java_options = format!(
        "-Dtls.enable=true -Dtls.test.mode.enable=false -Dtls.server.mode=enforcing \
         -Dtls.server.certPath={server} -Dtls.server.keyPath={server_key} \
         -Dtls.server.need.client.auth=require -Dtls.server.authClient=true \
         -Dtls.server.trustCertPath={both} \
         -Dtls.client.authServer=true -Dtls.client.trustCertPath={trusted} \
         -Dtls.client.certPath={client} -Dtls.client.keyPath={client_key}"
    );
    cluster.up(&[]);

    let tls = |keys: String| {
        format!("client.tls = {{ cert_file = {client:?}, key_file = {client_key:?}, {keys} }}")
    };
    for (keys, words) in [
        (String::new(), "require `client.tls`"),
        (tls(format!("ca_file = {other:?}")), "UnknownIssuer"),
        (tls(format!("ca_file = {trusted:?}, server_name = 'other.test'")), "not valid for name"),
        (tls(format!("ca_file = {client_key:?}")), "holds no certificate"),
        (format!("client.tls.ca_file = {trusted:?}"), "no name server answered"),
    ] {
        let error = cluster.refusal(&keys).await;
        assert!(error.contains(words), "{keys}: {error}");
    }

    let verified = tls(format!("ca_file = {trusted:?}"));
    Admin::connect(&cluster.config(&verified))
        .await
        .unwrap()
        .create_topic("orders", 1)
        .await
        .unwrap();
    let seen = Recorder::default();
    let read = |path: &str| std::fs::read_to_string(path).unwrap();
    let own_files = format!(
        "client.tls = {{ ca_file = {:?}, cert_file = {:?}, key_file = {:?} }}",
        cluster.write("app/ca.pem", &ca.pem()),
        cluster.write("app/client.pem", &read(&client)),
        cluster.write("app/client.key", &read(&client_key)),
    );
    let app = start(cluster.app(&seen, &own_files)).await;
    for keys in [
        tls(format!("ca_file = {trusted:?}, server_name = 'mq.test'")),
        tls("verify = false".into()),
    ] {
        let producer = Producer::connect(&cluster.config(&keys)).await.unwrap();
        producer.send(Outgoing::new("orders", vec![b'x'; 100_000])).await.unwrap();
    }
    seen.done.count(2).await;

    // The broker moves to another authority, for its own certificate and for its clients'.
    cluster.java_options += &format!(
        " -Dtls.server.certPath={} -Dtls.server.keyPath={} -Dtls.server.trustCertPath={}",
        next_server.0,
        next_server.1,
        cluster.write("next-ca.pem", &next_ca.pem()),
    );
    cluster.signal("broker-a", harness::Signal::SIGKILL);
    cluster.broker("broker-a", 10, &[]);
    let until_problem = async |words: &str| {
        let status = until_status(&app, |it| it.problems.iter().any(|it| it.contains(words))).await;
        assert!(status.live && !status.ready, "{status:?}");
    };
    until_problem("UnknownIssuer").await;
    cluster.write("app/ca.pem", &format!("\u{feff}{}", read(&both).replace('\n', "\r\n")));
    until_problem("alert").await;
    cluster.write("app/client.pem", &read(&next_client.0));
    let is_half_done = |warning: &String| warning.contains("does not fit `cert_file`");
    until_status(&app, |it| it.groups[0].warnings.iter().any(is_half_done)).await;
    cluster.write("app/client.key", &read(&next_client.1));
    until_status(&app, |it| it.ready && it.groups[0].warnings.is_empty()).await;
    let producer = Producer::connect(&cluster.config(&own_files)).await.unwrap();
    producer.send(Outgoing::new("orders", "rotated")).await.unwrap();
    seen.done.find("a message after the rotation", |it| it.body == "rotated").await;
    stop(app).await;
}
