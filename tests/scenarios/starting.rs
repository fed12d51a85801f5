//! Mistakes are named at the start, and the app runs under any runtime.

use harness::{Fixture, Recorder, numbers, stop, within};
use rocketmq_actors::{App, Config, Message, State, consumer, handlers};
use tokio::net::{TcpListener, TcpSocket};

struct Database;

#[consumer(topic = "unset")]
async fn store(_: Message, _: State<std::sync::Arc<Database>>) {}

/// Checks that `app` does not start, and that the error holds all of `words`.
async fn assert_refused(app: App, words: &[&str]) {
    let Err(error) = within("the start", app.start()).await else { panic!("the app started") };
    let text = error.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "expected {words:?} in: {text}");
}

#[tokio::test]
async fn name_servers_that_refuse_or_stay_silent_are_named() {
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let [closed, silent] =
        [closed.local_addr(), silent.local_addr()].map(|a| a.unwrap().to_string());

    let settings =
        format!("client = {{ name_servers = ['{closed}', '{silent}'], request_timeout = '1s' }}");
    let app = Fixture::new(1).await.app(&Recorder::default(), &settings);
    assert_refused(app, &["name server", &closed, &silent]).await;
}

#[tokio::test]
async fn one_reachable_name_server_is_enough() {
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let list = [closed.local_addr().unwrap().to_string(), fixture.name_server.clone()];
    let app = fixture.start(&seen, &format!("client.name_servers = {list:?}")).await;

    fixture.publish([7]).await;
    assert_eq!(numbers(&seen.done.count(1).await), [7]);
    stop(app).await;
}

#[tokio::test]
async fn missing_state_is_named_before_any_connection() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let app = App::new(fixture.config("group.handlers = ['store']")).handlers(handlers![store]);
    assert_refused(app, &["store", "Database"]).await;
    assert!(relay.requests.all().is_empty());
}

#[tokio::test]
async fn an_unknown_handler_is_named_with_the_likely_one() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let app = fixture.app(&Recorder::default(), "group.handlers = ['record_bacth']");
    assert_refused(app, &["record_bacth", "record_batch", &fixture.group]).await;
    assert!(relay.requests.all().is_empty());
}

#[tokio::test]
async fn handlers_of_one_group_whose_tags_overlap_are_refused() {
    let settings = "
        group.handlers = ['record', 'record_other']
        handlers.record.tag = 'created || paid'
        handlers.record_other.tag = 'paid'";
    let app = Fixture::new(1).await.app(&Recorder::default(), settings);
    assert_refused(app, &["record_other", "paid"]).await;
}

#[test]
fn unknown_keys_and_wildcard_tags_are_refused_together() {
    let settings = "
        client.name_servers = ['127.0.0.1:9876']
        groups.billing = { handlers = ['bill'], concurency = 30 }
        handlers.bill.tag = 'order*'";
    let text = Config::from_toml(settings).expect_err("two mistakes").to_string();
    for words in ["groups.billing.concurency", "concurrency", "handlers.bill.tag", "order*"] {
        assert!(text.contains(words), "expected {words:?} in: {text}");
    }
}

#[test]
fn an_app_runs_under_actix_webs_main() {
    #[actix_web::main]
    async fn main() {
        let (fixture, seen) = (Fixture::new(2).await, Recorder::default());
        let app = fixture.start(&seen, "").await;
        fixture.publish(0..10).await;
        assert_eq!(numbers(&seen.done.count(10).await), Vec::from_iter(0..10));
        stop(app).await;
        assert_eq!(fixture.committed().await, [Some(5); 2]);
    }
    main();
}
