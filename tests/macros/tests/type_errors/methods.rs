use std::rc::Rc;
use std::sync::Arc;

use rocketmq_actors::{Message, consumer, handlers};

struct Order;
struct Billing;

impl Billing {
    #[consumer(topic = "orders")]
    async fn bill(&self, _: Message) {}

    #[consumer(topic = "orders")]
    async fn not_an_extractor(&self, _: Order) {}

    #[consumer(topic = Order)]
    async fn not_a_topic(&self) {}

    async fn unmarked(&self) {}
}

struct Local(Rc<u8>);

impl Local {
    #[consumer(topic = "orders")]
    async fn not_shared(&self) {}
}

fn main() {
    let (plain, shared) = (Billing, Arc::new(Billing));
    let _ = handlers![plain.bill];
    let _ = handlers![shared.unmarked];
    let _ = handlers![Billing::bill];
}
