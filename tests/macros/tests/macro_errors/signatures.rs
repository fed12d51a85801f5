use rocketmq_actors::{Batch, Json, Message, State, consumer};

#[consumer(topic = "orders")]
fn not_async(_: Message) {}

#[consumer(topic = "orders")]
async unsafe fn not_safe(_: Message) {}

#[consumer(topic = "orders")]
async fn generic<T>(_: Json<T>) {}

#[consumer(topic = "orders")]
async fn impl_trait(_: State<impl Clone>) {}

#[consumer(topic = "orders")]
async fn reference(_: &Message) {}

#[consumer(topic = "orders")]
async fn reference_in_batch<'a>(_: Batch<(Message, &'a str)>) {}

#[consumer(topic = "orders", batch(size = 10))]
async fn batch_without_argument(_: Vec<Message>) {}

#[consumer(topic = "orders")]
async fn two_batches(_: Batch<Message>, _: Batch<String>) {}

#[consumer(topic = "orders")]
struct Billing;

impl Billing {
    #[consumer(topic = "orders")]
    async fn exclusive(&mut self, _: Message) {}

    #[consumer(topic = "orders")]
    async fn consuming(self, _: Message) {}
}

fn main() {
    // A refused function causes no second error here.
    let _ = rocketmq_actors::handlers![not_async, generic, reference];
}
