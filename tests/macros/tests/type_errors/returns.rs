use rocketmq_actors::{Batch, Outcome, consumer};

struct Opaque;

#[consumer(topic = "orders")]
async fn not_an_outcome() -> bool {
    true
}

#[consumer(topic = "orders")]
async fn outcomes_without_batch() -> Vec<Outcome> {
    Vec::new()
}

#[consumer(topic = "orders")]
async fn batch_count(batch: Batch<String>) -> Result<usize, String> {
    Ok(batch.len())
}

#[consumer(topic = "orders")]
async fn error_not_display() -> Result<(), Opaque> {
    Err(Opaque)
}

fn main() {}
