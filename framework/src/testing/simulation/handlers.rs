//! Handlers that work, fail, panic and hang, and tell the judge.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

use super::judge::Judge;
use crate::{Batch, Message, Outcome, State, consumer};

#[derive(Clone)]
pub struct Desk {
    pub judge: Arc<Mutex<Judge>>,
    pub member: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Conduct {
    Succeed,
    Fail,
    GiveUp,
    Panic,
    Hang,
}

#[consumer(topic = "topic")]
pub async fn one(message: Message, State(desk): State<Desk>) -> Outcome {
    desk.handle("one", &[message]).await.remove(0)
}

#[consumer(topic = "topic", batch(size = 7, wait = "30ms"))]
pub async fn many(batch: Batch<Message>, State(desk): State<Desk>) -> Vec<Outcome> {
    desk.handle("many", &batch).await
}

#[consumer(topic = "added")]
pub async fn one_added(message: Message, State(desk): State<Desk>) -> Outcome {
    desk.handle("one_added", &[message]).await.remove(0)
}

#[consumer(topic = "added", batch(size = 7, wait = "30ms"))]
pub async fn many_added(batch: Batch<Message>, State(desk): State<Desk>) -> Vec<Outcome> {
    desk.handle("many_added", &batch).await
}

#[consumer(topic = "topic")]
pub async fn slow(message: Message, State(desk): State<Desk>) -> Outcome {
    desk.handle("slow", &[message]).await.remove(0)
}

/// Tells the judge when a call is over, also if it is dropped.
struct Call<'a>(&'a Desk, usize);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.0.judge.lock().call_ended(self.1);
    }
}

impl Desk {
    async fn handle(&self, handler: &'static str, messages: &[Message]) -> Vec<Outcome> {
        let (number, work, conducts) =
            self.judge.lock().call_began(&self.member, handler, messages);
        let _call = Call(self, number);
        sleep(if conducts.contains(&Conduct::Hang) { Duration::from_secs(3600) } else { work })
            .await;
        if conducts.contains(&Conduct::Panic) {
            // Unlike `panic!`, it prints nothing.
            std::panic::resume_unwind(Box::new("the handler's own"));
        }
        self.judge.lock().call_returns(&self.member, messages, &conducts)
    }
}
