use std::rc::Rc;

#[rocketmq_actors::consumer(topic = "orders")]
async fn bill(body: String) {
    let body = Rc::new(body);
    std::future::ready(()).await;
    drop(body);
}

fn main() {}
