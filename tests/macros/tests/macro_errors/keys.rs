use rocketmq_actors::{Batch, consumer};

#[consumer]
async fn no_topic() {}

#[consumer("orders")]
async fn no_key() {}

#[consumer(topic = "orders" tag = "paid")]
async fn no_comma() {}

#[consumer(tpoic = "orders")]
async fn typo() {}

#[consumer(topic = "orders", retry(atempts = 5))]
async fn nested_typo() {}

#[consumer(topic = "orders", attempts = 5)]
async fn misplaced() {}

#[consumer(topic = "orders", retry(timeout = "5s"))]
async fn nested_too_deep() {}

#[consumer(topic = "orders", group = "billing")]
async fn belongs_in_the_file() {}

#[consumer(topic = "orders", tag = "created", tag = "paid")]
async fn repeated() {}

#[consumer(topic = "orders", batch(size = 1, size = 2))]
async fn nested_repeated(_: Batch<String>) {}

#[consumer(topic = "orders")]
#[consumer(topic = "refunds")]
async fn two_attributes() {}

fn main() {}
