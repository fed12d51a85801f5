//! Timers, transactions and replies under faults, on the test kit's paused clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use harness::Journal;
use rocketmq_actors::middleware::Next;
use rocketmq_actors::testing::{Fault, TestKit, code};
use rocketmq_actors::{
    App, Config, Handler, Message, Outcome, Outgoing, Reply, Resolution, SendError, TransactionEnd,
    TransactionalProducer,
};
use tokio::time::{Instant, sleep};

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

fn order(body: &str) -> Outgoing {
    Outgoing::new("orders", body)
}

async fn start(kit: &TestKit, handler: Handler, change: impl FnOnce(App) -> App) {
    let config = Config::from_toml("groups.billing.handlers = ['bill']").unwrap();
    kit.start(change(App::new(config).handlers([handler.topic("orders")]))).await.unwrap();
}

/// A kit with a consumer, and a producer whose check gives `resolution` and notes each id.
async fn checkout(resolution: Resolution) -> (TestKit, TransactionalProducer, Journal<String>) {
    let (kit, asked) = (TestKit::new(), Journal::default());
    start(&kit, Handler::from_fn("bill", async || ()), |app| app).await;
    let journal = asked.clone();
    let check = async move |message: Message| {
        journal.push(message.id().to_owned());
        if message.body() == b"hangs" && journal.size() == 1 {
            std::future::pending::<()>().await;
        }
        Ok(resolution)
    };
    let producer = kit.producer().await.transactional("checkout", ["orders"], check).await;
    (kit, producer.unwrap(), asked)
}

/// Applies `fault` to the first request with this code, and counts them all.
fn fail_first(kit: &TestKit, code: i32, fault: Fault) -> Arc<AtomicUsize> {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    kit.intercept(move |request| {
        match request.code() == code && counter.fetch_add(1, Relaxed) == 0 {
            true => fault.clone(),
            false => Fault::None,
        }
    });
    count
}

#[tokio::test(start_paused = true)]
async fn timers_and_recalls_follow_the_paused_clock() {
    let kit = TestKit::new();
    start(&kit, Handler::from_fn("bill", async || ()), |app| app).await;
    sleep(HOUR).await;
    let (began, time) = (Instant::now(), kit.now() + 2 * HOUR);
    let kept = kit.publish(order("kept").deliver_at(time)).await;
    let recalled = kit.publish(order("recalled").delay(HOUR)).await;
    sleep(HOUR - MINUTE).await;
    kit.producer().await.recall(&recalled).await.unwrap();
    kit.until(|deliveries| !deliveries.is_empty()).await;
    assert!((2 * HOUR..2 * HOUR + MINUTE).contains(&began.elapsed()));
    kit.settled().await;
    assert_eq!((kit.outcomes(kept.id()).len(), kit.deliveries().len()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn an_end_is_sent_once_and_delivers_once_whether_it_or_its_answer_is_lost() {
    for (fault, checks) in [(Fault::Drop, 1), (Fault::DropReply, 0)] {
        let (kit, producer, asked) = checkout(Resolution::Commit).await;
        let ends = fail_first(&kit, code::END_TRANSACTION, fault);
        let transaction = producer.begin(order("x")).await.unwrap();
        assert_eq!(transaction.commit().await, TransactionEnd::LeftToCheck);
        kit.settled().await;
        assert_eq!((asked.size(), ends.load(Relaxed)), (checks, 1 + checks));
        assert_eq!(kit.deliveries().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_half_message_that_a_second_try_has_doubled_is_delivered_once() {
    let (kit, producer, asked) = checkout(Resolution::Commit).await;
    let sends = fail_first(&kit, code::SEND, Fault::DropReply);
    producer.begin(order("x")).await.unwrap().commit().await;
    kit.settled().await;
    assert_eq!((sends.load(Relaxed), asked.size(), kit.deliveries().len()), (2, 0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_transaction_outlives_its_brokers_restart_and_a_check_that_hangs() {
    let (kit, producer, asked) = checkout(Resolution::Commit).await;
    let transaction = producer.begin(order("hangs")).await.unwrap();
    kit.restart_broker("broker-a");
    assert_eq!(transaction.commit().await, TransactionEnd::LeftToCheck);
    kit.settled().await;
    assert_eq!((asked.size(), kit.deliveries().len()), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_was_down_at_the_start_gets_its_checks_answered() {
    let kit = TestKit::builder().brokers(2).queues(1).build();
    kit.create_topic("orders", 1);
    kit.stop_broker("broker-b");
    let check = async |_| Ok(Resolution::Commit);
    let producer = kit.producer().await.transactional("checkout", ["orders"], check).await.unwrap();
    kit.restart_broker("broker-b");
    sleep(MINUTE).await;
    for _ in 0..2 {
        drop(producer.begin(order("x")).await.unwrap());
    }
    sleep(MINUTE).await;
    let messages = kit.messages("orders");
    let brokers = Vec::from_iter(messages.iter().map(|it| it.queue().broker()));
    assert_eq!(brokers, ["broker-a", "broker-b"]);
}

#[tokio::test(start_paused = true)]
async fn a_broker_gives_up_after_fifteen_checks_but_work_that_takes_longer_still_commits() {
    let (kit, producer, asked) = checkout(Resolution::Unknown).await;
    drop(producer.begin(order("dropped")).await.unwrap());
    let slow = producer.begin(order("slow")).await.unwrap();
    kit.settled().await;
    assert_eq!((asked.size(), kit.messages("TRANS_CHECK_MAX_TIME_TOPIC").len()), (15, 2));
    assert_eq!(slow.commit().await, TransactionEnd::Confirmed);
    assert_eq!(Vec::from_iter(kit.messages("orders").iter().map(Message::body)), [b"slow"]);
}

#[tokio::test(start_paused = true)]
async fn a_transaction_that_could_not_keep_its_promise_does_not_begin() {
    let (kit, producer, _) = checkout(Resolution::Commit).await;
    let own_id = || order("x").property("UNIQ_KEY", "7");
    let open = producer.begin(own_id()).await.unwrap();
    for (message, words) in [
        (order("x").delay(MINUTE), "cannot be delayed"),
        (order("x").delay_level(1), "cannot be delayed"),
        (Outgoing::new("other", "x"), "`Producer::transactional`"),
        (own_id(), "still open"),
    ] {
        let error = producer.begin(message).await.unwrap_err();
        assert!(matches!(&error, SendError::Invalid(text) if text.contains(words)), "{error}");
    }
    open.rollback().await;
    let plain = kit.producer().await;
    for (group, topics) in [("checkout", &["orders"][..]), ("a b", &["orders"]), ("other", &[])] {
        let joined = plain.transactional(group, topics, async |_| Ok(Resolution::Commit)).await;
        assert!(matches!(joined, Err(SendError::Invalid(_))), "{joined:?}");
    }
    kit.settled().await;
    assert!(kit.deliveries().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_reply_waits_for_the_outermost_middleware() {
    let kit = TestKit::new();
    let attempt = async |message: Message| Reply::json(&message.attempt());
    let commit_fails_once = async |message: Message, next: Next| match next.run().await {
        _ if message.attempt() == 1 => Outcome::Retry,
        outcome => outcome,
    };
    let inner = async |_: Message, mut next: Next| {
        next.insert(7);
        next.run().await
    };
    let layers = |app: App| app.middleware(commit_fails_once).middleware(inner);
    start(&kit, Handler::from_fn("bill", attempt), layers).await;
    let reply = kit.producer().await.request(order("x"), MINUTE).await.unwrap();
    assert_eq!(reply.json::<u32>().unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_reply_is_tried_again_beyond_the_handlers_timeout_and_never_repeats_its_work() {
    let kit = TestKit::new();
    let handler = Handler::from_fn("bill", async || Reply::new("paid"));
    start(&kit, handler.timeout(Duration::from_secs(1)), |app| app).await;
    let producer = kit.producer().await;
    let tries = fail_first(&kit, code::SEND_REPLY, Fault::Drop);
    assert_eq!(producer.request(order("x"), MINUTE).await.unwrap().body(), b"paid");
    assert_eq!(tries.load(Relaxed), 2);

    kit.restart_broker("broker-a");
    sleep(MINUTE).await;
    assert_eq!(producer.request(order("x"), MINUTE).await.unwrap().body(), b"paid");

    kit.intercept(|it| if it.code() == code::SEND_REPLY { Fault::Drop } else { Fault::None });
    let error = producer.request(order("x"), MINUTE).await.unwrap_err();
    let SendError::NoReply { receipt: Some(receipt), .. } = error else { panic!("{error}") };
    kit.settled().await;
    assert_eq!(kit.outcomes(receipt.id()), [Outcome::Done]);
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_send_can_run_in_a_task_of_its_own() {
    let kit = TestKit::new();
    start(&kit, Handler::from_fn("bill", async || Reply::new("paid")), |app| app).await;
    let producer = kit.producer().await;
    let task = tokio::spawn(async move {
        let check = async |_| Ok(Resolution::Unknown);
        let checkout = producer.transactional("checkout", ["orders"], check).await.unwrap();
        checkout.begin(order("x")).await.unwrap().commit().await;
        producer.recall(&producer.send(order("x").delay(HOUR)).await.unwrap()).await.unwrap();
        producer.request(order("x"), MINUTE).await.unwrap()
    });
    assert_eq!(task.await.unwrap().body(), b"paid");
    kit.settled().await;
    assert_eq!(kit.deliveries().len(), 2);
}
