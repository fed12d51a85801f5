#[rocketmq_actors::consumer(topic = "orders")]
async fn bill() {}

fn main() {
    let _ = rocketmq_actors::handlers![bill()];
    let _ = rocketmq_actors::handlers!["bill"];
}
