use rocketmq_actors::{Batch, consumer};

#[consumer(topic = "orders.eu")]
async fn bad_topic() {}

#[consumer(topic = ["orders", "refunds.eu"])]
async fn bad_topic_in_list() {}

#[consumer(topic = "orders", tag = "created | paid")]
async fn single_bar() {}

#[consumer(topic = "orders", tag = "order*")]
async fn wildcard() {}

#[consumer(topic = "orders", timeout = "soon")]
async fn bad_duration() {}

#[consumer(topic = "orders", timeout = 30)]
async fn bare_number() {}

#[consumer(topic = "orders", timeout = "0s")]
async fn zero_timeout() {}

#[consumer(topic = "orders", retry = 5)]
async fn not_a_list() {}

#[consumer(topic = "orders", retry(attempts = 0))]
async fn no_attempts() {}

#[consumer(topic = "orders", retry(backoff = "1m", max_backoff = "1s"))]
async fn cap_below_start() {}

#[consumer(topic = "orders", batch(bytes = "lots"))]
async fn bad_size(_: Batch<String>) {}

#[consumer(topic = "orders", sql = "region == 'eu'")]
async fn sql_as_in_rust() {}

#[consumer(topic = "orders", tag = "sql:(n > 1)")]
async fn condition_as_tag() {}

#[consumer(topic = "${shop.topic}")]
async fn topic_placeholder() {}

#[consumer(topic = "orders", tag = "${shop.tag}")]
async fn tag_placeholder() {}

#[consumer(topic = "orders", sql = "region = '${shop.region}'")]
async fn sql_placeholder() {}

#[consumer(topic = "orders", breaker(failure_rate = 90))]
async fn rate_in_percent() {}

#[consumer(topic = "orders", breaker = "off")]
async fn breaker_as_text() {}

#[consumer(topic = "orders", on_undecodable = "dead-letter")]
async fn misspelt_choice() {}

fn main() {}
