//! Closures, methods and extractors.

use std::sync::Arc;
use std::time::Duration;

use harness::Journal;
use prost::Message as _;
use rocketmq_actors::testing::TestKit;
use rocketmq_actors::{
    App, AsyncFromMessage, Batch, Config, Handler, Json, Message, Outcome, Outgoing, Protobuf,
    Rejection, RequiredStates, State, States, consumer, handlers,
};
use tokio::time::sleep;

const ORDERS: &str = "orders";
const BOTH: &[&str] = &[ORDERS, "refunds"];
const PAID: &str = "paid";
const ALL: &str = "groups.g.handlers = ['*']";

fn app(settings: &str, handlers: impl IntoIterator<Item = Handler>) -> App {
    App::new(Config::from_toml(settings).unwrap()).handlers(handlers)
}

async fn settle(kit: &TestKit, messages: impl IntoIterator<Item = Outgoing>) {
    for message in messages {
        kit.publish(message).await;
    }
    kit.settled().await;
}

fn sorted(journal: &Journal<String>) -> Vec<String> {
    let mut all = journal.all();
    all.sort();
    all
}

struct Shop {
    topic: String,
    notes: Journal<String>,
}

impl Shop {
    #[consumer(topic = BOTH, tag = PAID)]
    async fn bill(&self, message: Message, State(currency): State<char>) {
        self.notes.push(format!("bill {} in {currency}", message.topic()));
    }

    #[consumer(topic = &self.topic, batch(size = 2))]
    async fn archive(self: Arc<Self>, lines: Batch<String>) -> std::io::Result<()> {
        self.notes.push(format!("archive {}", lines.len()));
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn methods_take_constants_lists_fields_overrides_and_reloads() {
    let shop = Arc::new(Shop { topic: "clicks".into(), notes: Journal::default() });
    let kit = TestKit::builder().queues(1).build();
    let settings = |size| format!("{ALL}\nhandlers.archive.batch.size = {size}");
    let member = app(&settings(3), handlers![shop.bill, shop.archive]).state('€');
    let member = kit.start(member).await.unwrap();
    let clicks = |count| vec![Outgoing::new("clicks", "x"); count];
    settle(&kit, BOTH.iter().map(|topic| Outgoing::new(*topic, "x").tag(PAID)).chain(clicks(3)))
        .await;

    let reloaded = member.handle().reconfigure(Config::from_toml(settings(4)).unwrap()).await;
    assert_eq!(reloaded.unwrap().applied, ["handlers.archive.batch"]);
    settle(&kit, clicks(4)).await;
    let expected = ["archive 3", "archive 4", "bill orders in €", "bill refunds in €"];
    assert_eq!(sorted(&shop.notes), expected);
}

#[tokio::test(start_paused = true)]
async fn closures_serve_ten_tenants_in_one_app_with_overrides_and_reloads() {
    let tenants = (0..10).map(|tenant| {
        let bill = async move |Json(id): Json<u64>| Err::<(), _>(format!("{tenant} refuses {id}"));
        let handler = Handler::from_fn(format!("orders-{tenant}"), bill);
        handler.topic(format!("t{tenant}")).retry_attempts(1).breaker(false)
    });
    let settings = |attempts| {
        Config::from_toml(format!(
            "groups.g.handlers = ['orders-*']
             handlers.orders-1.topic = ['one', 'uno']
             handlers.orders-2.retry.attempts = {attempts}
             handlers.orders-9.enabled = false"
        ))
    };
    let kit = TestKit::builder().queues(1).build();
    let member = kit.start(App::new(settings(2).unwrap()).handlers(tenants)).await.unwrap();
    let reloaded = member.handle().reconfigure(settings(3).unwrap()).await.unwrap();
    assert_eq!(
        (reloaded.applied, reloaded.need_restart.len()),
        (vec!["handlers.orders-2.retry".into()], 0)
    );
    settle(&kit, ["t0", "t1", "uno", "t2", "t9"].map(|topic| Outgoing::new(topic, "7"))).await;

    let mut errors = Vec::from_iter(kit.deliveries().into_iter().filter_map(|it| it.error));
    errors.sort();
    assert_eq!(errors, ["0 refuses 7", "1 refuses 7", "2 refuses 7", "2 refuses 7", "2 refuses 7"]);
}

#[tokio::test]
async fn mistakes_in_run_time_handlers_are_errors_at_start() {
    let named = |name: &str| Handler::from_fn(name, async || ()).topic(ORDERS);
    for (handlers, settings, cause) in [
        (vec![named("a"), named("a").topic("b")], ALL, "two handlers are called \"a\""),
        (vec![named("a").topic("eu.orders")], ALL, "topic of the handler \"a\": the topic name"),
        (vec![named("a").topic(["b", "b"])], ALL, "\"b\" is given twice"),
        (vec![named("a").tag("x | y")], ALL, "the tag of the handler \"a\""),
        (vec![named("a").sql("x == 1")], ALL, "the sql of the handler \"a\""),
        (vec![named("a").timeout(Duration::MAX)], ALL, "is out of range"),
        (vec![named("a").retry_attempts(0)], ALL, "0 is out of range"),
        (vec![named("a").breaker_failure_rate(f64::NAN)], ALL, "NaN is out of range"),
        (vec![named("a").batch_size(5)], ALL, "takes one message at a time"),
        (vec![named("a b")], ALL, "it contains ' '"),
        (vec![Handler::from_fn("a", async || ())], ALL, "handlers.a.topic: is missing"),
        (vec![named("a"), named("b").topic(BOTH)], ALL, "both take \"*\" on the topic \"orders\""),
        (vec![named("a")], "groups.g.handlers = ['a', 'b*']", "stands for no enabled handler"),
    ] {
        let error = TestKit::new().start(app(settings, handlers)).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

mod ledger {
    #[rocketmq_actors::consumer(topic = super::ORDERS)]
    pub async fn ledger() {}
}

#[test]
fn a_handler_may_share_its_name_with_a_module_or_a_crate() {
    use ledger::ledger;

    #[consumer(topic = [ORDERS, "refunds"])]
    async fn tokio() {
        tokio::task::yield_now().await;
    }
    let listed = handlers![ledger, ledger::ledger, tokio];
    assert_eq!(Vec::from_iter(listed.iter().map(Handler::name)), ["ledger", "ledger", "tokio"]);
}

/// Takes a second to look the body up.
struct Customer(String);

impl AsyncFromMessage for Customer {
    async fn from_message(message: &Message, states: &States) -> Result<Self, Rejection> {
        sleep(Duration::from_secs(1)).await;
        match (message.body(), message.attempt()) {
            (b"gone", _) => Err(Rejection::undecodable("no such customer")),
            (b"panic", 1) => panic!("on purpose"),
            (b"hang", 1) => std::future::pending().await,
            (name, _) => Ok(Self(format!("{} {}", states.get::<&str>()?, name.escape_ascii()))),
        }
    }

    fn require_states(required: &mut RequiredStates) {
        required.add::<&str>();
    }
}

#[tokio::test(start_paused = true)]
async fn async_extractors_stand_beside_others_and_run_for_a_whole_batch_at_once() {
    #[consumer(topic = ORDERS, timeout = "2s")]
    async fn single(_: Message, Customer(name): Customer, notes: State<Journal<String>>) {
        notes.push(name);
    }
    #[consumer(topic = ORDERS, timeout = "2s")]
    async fn batch(all: Batch<(String, Customer, Message)>, notes: State<Journal<String>>) {
        all.into_iter().for_each(|(_, Customer(name), _)| notes.push(name));
    }
    for (handler, last) in handlers![single, batch].into_iter().zip(["hang", "cy"]) {
        let (kit, notes) = (TestKit::new(), Journal::<String>::default());
        let lacking = || app(ALL, [handler.clone()]).state(notes.clone());
        let error = kit.start(lacking()).await.unwrap_err().to_string();
        assert!(error.contains("needs the state `&str`"), "{error}");
        kit.start(lacking().state("dear")).await.unwrap();
        settle(&kit, ["ann", "gone", "panic", last].map(|body| Outgoing::new(ORDERS, body))).await;
        assert_eq!(sorted(&notes), ["dear ann", &format!("dear {last}"), "dear panic"]);
        let letters = kit.dead_letters("g");
        assert!(letters[0].property("DEAD_LETTER_REASON").unwrap().ends_with("no such customer"));
    }
}

#[derive(Clone, prost::Message)]
struct Order {
    #[prost(uint64, tag = "1")]
    id: u64,
}

async fn answers(handler: Handler, bodies: Vec<Vec<u8>>) -> Vec<Outcome> {
    let kit = TestKit::builder().queues(1).build();
    kit.start(app(ALL, [handler.topic(ORDERS).breaker(false)])).await.unwrap();
    settle(&kit, bodies.into_iter().map(|body| Outgoing::new(ORDERS, body))).await;
    kit.deliveries().into_iter().map(|it| it.outcome).collect()
}

#[tokio::test(start_paused = true)]
async fn protobuf_is_decoded_or_refused_with_the_cause() {
    let echo = async |order: Protobuf<Order>| Outcome::dead_letter(order.id.to_string());
    let bodies = vec![Order { id: 7 }.encode_to_vec(), b"\x08\xff".to_vec()];
    let refusal = "cannot extract Protobuf<Order>: failed to decode Protobuf message: Order.id: invalid varint";
    assert_eq!(
        answers(Handler::from_fn("a", echo), bodies).await,
        ["7", refusal].map(Outcome::dead_letter)
    );
}

#[tokio::test(start_paused = true)]
async fn json_may_begin_with_a_byte_order_mark_and_must_be_utf_8() {
    let echo = async |Json(text): Json<String>| Outcome::dead_letter(text);
    let bodies: [&[u8]; 3] = [b"\xef\xbb\xbf\"ok\"", b"\xff\xfe\"\0\"\0", b"\"\xb6\xa9\""];
    let refusal = |place| {
        format!(
            "cannot extract Json<String>: the body is not UTF-8 at byte {place}; send it as UTF-8"
        )
    };
    assert_eq!(
        answers(Handler::from_fn("a", echo), bodies.map(Vec::from).into()).await,
        ["ok".to_owned(), refusal(0), refusal(1)].map(Outcome::dead_letter)
    );
}
