use rocketmq_actors::{Batch, Json, Message, State, consumer};

struct Order;
struct Db;

#[consumer(topic = "orders")]
async fn not_an_extractor(_: Message, _: Order) {}

#[consumer(topic = "orders")]
async fn element_not_an_extractor(_: Batch<Order>) {}

#[consumer(topic = "orders")]
async fn message_beside_batch(_: Batch<String>, _: Message) {}

#[consumer(topic = "orders")]
async fn state_not_clone(_: State<Db>) {}

#[consumer(topic = "orders")]
async fn json_not_deserialize(_: Json<Order>) {}

fn main() {}
