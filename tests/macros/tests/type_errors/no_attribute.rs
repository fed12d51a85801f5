async fn bill() {}

fn main() {
    let _ = rocketmq_actors::handlers![bill];
}
