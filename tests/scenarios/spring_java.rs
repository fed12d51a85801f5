//! Messages from rocketmq-spring.

use std::time::{Duration, SystemTime};

use harness::{Fixture, Gate, Journal, Process, start, stop};
use rocketmq_actors::{App, Json, Message, State, consumer, handlers};

#[derive(Debug, Clone, PartialEq, serde::Deserialize)]
struct Payment {
    account: String,
    step: u32,
}

#[derive(Clone, Default)]
struct Seen {
    texts: Journal<String>,
    payments: Journal<(Payment, Message, SystemTime)>,
    account_a: Gate,
}

#[consumer(topic = "unset", tag = "text")]
async fn text(body: String, seen: State<Seen>) {
    seen.texts.push(body);
}

#[consumer(topic = "unset", tag = "plain || ordered || delayed")]
async fn pay(Json(payment): Json<Payment>, message: Message, seen: State<Seen>) {
    if payment.account == "a" {
        seen.account_a.pass().await;
    }
    seen.payments.push((payment, message, SystemTime::now()));
}

#[tokio::test]
#[ignore = "needs Java and Apache's broker: run tests/real-broker"]
async fn plain_ordered_and_delayed_messages_of_a_template_are_handled() {
    // The four accounts share two queues, so only a key from the body lets one pass another.
    let (fixture, seen) = (Fixture::new(2).await, Seen::default());
    let config = fixture.config("group = { handlers = ['text', 'pay'], order = 'key' }");
    let app = (App::new(config).state(seen.clone()).handlers(handlers![text, pay]))
        .order_key(&fixture.group, |message| Some(message.json::<Payment>().ok()?.account));
    let app = start(app).await;
    assert!(Process::spring(&fixture.name_server, &fixture.topic).exit().await.success());
    seen.payments.count(17).await;
    seen.account_a.open();
    let all = seen.payments.count(22).await;
    assert_eq!(seen.texts.count(1).await, ["订单 1"]);
    stop(app).await;

    let of = |account: &str| Vec::from_iter(all.iter().filter(|it| it.0.account == account));
    for account in ["a", "b", "c", "d"] {
        assert_eq!(Vec::from_iter(of(account).iter().map(|it| it.0.step)), [0, 1, 2, 3, 4]);
        assert_eq!(of(account)[0].1.property("__SHARDINGKEY"), None);
    }
    assert_eq!(of("a")[0].1.queue(), of("c")[0].1.queue());
    let (payment, message, _) = of("zoë")[0];
    assert_eq!((payment.step, message.property("tenant")), (7, Some("acme")));
    assert_eq!(Vec::from_iter(message.keys()), ["order-7"]);
    let (_, message, handled) = of("late")[0];
    assert!(*handled >= message.born_at() + Duration::from_secs(1));
}
