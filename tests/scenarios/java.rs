//! Messages cross between Apache's Java client and the framework.

use harness::{BROKER_A, Fixture, Journal, Signal, start, stop};
use rocketmq_actors::{
    App, Batch, Compression, Json, Message, Outcome, Outgoing, State, consumer, handlers,
};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
struct Order {
    id: usize,
}

#[derive(Deserialize)]
struct Click {
    page: usize,
}

#[derive(Clone, Default)]
struct Db {
    billed: Journal<usize>,
    archived: Journal<usize>,
}

#[consumer(topic = "orders", tag = "created || paid", retry(attempts = 5, backoff = "1s"))]
async fn bill(Json(order): Json<Order>, State(db): State<Db>) -> std::io::Result<()> {
    db.billed.push(order.id);
    Ok(())
}

#[consumer(topic = "orders", tag = "cancelled")]
async fn refund(message: Message) -> Outcome {
    Outcome::dead_letter(format!("no refund for {:?}", Vec::from_iter(message.keys())))
}

#[consumer(topic = "clicks", batch(size = 500, wait = "200ms"))]
async fn archive(clicks: Batch<Json<Click>>, State(db): State<Db>) -> std::io::Result<()> {
    clicks.iter().for_each(|click| db.archived.push(click.page));
    Ok(())
}

async fn produce(fixture: &Fixture, options: &str) {
    let mut producer = fixture.java("produce", &Vec::from_iter(options.split(' ')));
    assert!(producer.exit().await.success());
}

fn sorted(mut numbers: Vec<usize>) -> Vec<usize> {
    numbers.sort_unstable();
    numbers
}

#[tokio::test]
#[ignore = "needs Java and Apache's broker: run tests/real-broker"]
async fn annotated_handlers_take_what_the_java_producer_sent_in_every_form() {
    let orders = Fixture::new(2).await;
    let clicks = orders.other_group().other_topic(&[BROKER_A], 2).await;
    let config = orders.config(&format!(
        "group.handlers = ['bill', 'refund']
         groups.{}.handlers = ['archive']
         handlers.archive.topic = '{}'",
        clicks.group, clicks.topic
    ));
    let db = Db::default();
    let app = App::new(config).state(db.clone()).handlers(handlers![bill, refund, archive]);
    let app = start(app).await;

    let forms = ["--compression zlib", "--compression lz4", "--compression zstd", "--batch 3"];
    for form in forms {
        let each = r#"--count 3 --body {"id":{n}} --size 9000 --tag created,paid,cancelled"#;
        produce(&orders, &format!("{each} --keys 1 {form}")).await;
    }
    produce(&clicks, r#"--count 1000 --body {"page":{n}} --batch 100 --quiet"#).await;

    orders.until_committed(12).await;
    clicks.until_committed(1000).await;
    stop(app).await;
    let stored = orders.until_stored(12).await;
    let flags = Vec::from_iter(stored.iter().step_by(3).map(|message| message.flags & 0x701));
    assert_eq!(flags, [0x301, 0x101, 0x201, 0], "the forms that Java stored");
    assert_eq!(sorted(db.billed.all()), [[0; 4], [1; 4]].concat());
    assert_eq!(sorted(db.archived.all()), Vec::from_iter(0..1000));
    let letters = orders.dead_letters(4).await;
    let reasons =
        Vec::from_iter(letters.iter().map(|letter| letter.property("DEAD_LETTER_REASON")));
    assert_eq!(reasons, [r#"no refund for ["key-0"]"#; 4]);
}

#[tokio::test]
#[ignore = "needs Java and Apache's broker: run tests/real-broker"]
async fn the_java_consumer_reads_what_the_producer_sent_in_every_form() {
    let fixture = Fixture::new(2).await;
    let body = "订单".repeat(1000);
    let message = Outgoing::new(&fixture.topic, body.as_str()).tag("paid").key("a").key("b");
    let message = message.property("region", "eu");
    let producer = fixture.producer().await;
    let mut receipts = producer.send_batch(vec![message.clone(); 4]).await.unwrap();
    for codec in [Compression::Zlib, Compression::Lz4, Compression::Zstd, Compression::None] {
        receipts.push(producer.clone().compression(codec).send(message.clone()).await.unwrap());
    }

    let mut consumer = fixture.java("consume", &["--tags", "paid"]);
    for receipt in receipts {
        let is_it = |event: &Value| event["event"] == "delivery" && event["id"] == receipt.id();
        let got = consumer.events.find(receipt.id(), is_it).await;
        assert_eq!(
            json!([
                got["body"],
                got["tag"],
                got["keys"],
                got["properties"]["region"],
                got["offset"]
            ]),
            json!([body, "paid", ["a", "b"], "eu", receipt.offset()])
        );
    }
    assert!(consumer.stop(Signal::SIGTERM).await.success());
}
