//! Three `bookkeeper` processes, each a member of both groups.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;

use futures::future::select_all;
use harness::{Fixture, Process, Signal};
use serde::Deserialize;

use super::books::Books;

/// How many repeats the inbox has dropped, by the handler's name.
pub type Repeats = BTreeMap<String, usize>;

pub struct Members {
    pub kind: String,
    arguments: [String; 3],
    running: [Process; 3],
    /// Of the processes that have ended.
    repeats: Repeats,
}

impl Members {
    pub fn start(books: &Books, payments: &Fixture, events: &Fixture) -> Self {
        // Progress is stored seldom, so that a kill leaves much to repeat.
        let group = "order = 'key', start_from = 'first', concurrency = 8, commit_interval = '1s', \
                     rebalance_interval = '1s'";
        let mut settings = format!(
            "client = {{ heartbeat_interval = '1s', route_interval = '1s' }}
             group = {{ handlers = ['book', 'book_batch'], {group} }}
             groups.{} = {{ handlers = ['audit', 'audit_batch'], {group} }}\n",
            events.group
        );
        for (name, topic) in [("book", &payments.topic), ("audit", &events.topic)] {
            let keys =
                format!("topic = '{topic}', retry = {{ backoff = '100ms', max_backoff = '1s' }}");
            settings += &format!(
                "handlers.{name} = {{ tag = '{name}', {keys} }}
                 handlers.{name}_batch = {{ tag = '{name}_batch', batch.size = 10, {keys} }}\n"
            );
        }
        let arguments =
            [payments.settings(&settings).to_string(), books.url.clone(), events.topic.clone()];
        let running = std::array::from_fn(|_| Process::bookkeeper(&arguments));
        Self { kind: books.kind().to_owned(), arguments, running, repeats: Repeats::new() }
    }

    /// Waits until each member has written. A process may fail to start during a long fault.
    pub async fn until_all_work(&self) {
        for member in &self.running {
            member.events.find("a member's first write", |event| event == "write").await;
        }
    }

    /// Waits for the next member that prints `event`, and gives its index.
    pub async fn next_to(&self, event: &str) -> usize {
        let what = format!("a member on {} to {event}", self.kind);
        let waits = self.running.iter().map(|member| {
            let seen = member.events.size();
            Box::pin(
                member.events.until(&what, move |all| all[seen..].iter().any(|it| it == event)),
            )
        });
        select_all(waits).await.1
    }

    pub fn signal(&self, index: usize, signal: Signal) {
        self.running[index].signal(signal);
    }

    pub async fn kill_and_replace(&mut self, index: usize) {
        let status = self.end(index, Signal::SIGKILL).await;
        assert_eq!(status.signal(), Some(Signal::SIGKILL as i32), "{}: {status}", self.kind);
        self.running[index] = Process::bookkeeper(&self.arguments);
    }

    pub async fn stop(mut self) -> Repeats {
        for index in 0..self.running.len() {
            let status = self.end(index, Signal::SIGTERM).await;
            assert!(status.success(), "{}: {status}", self.kind);
        }
        self.repeats
    }

    async fn end(&mut self, index: usize, signal: Signal) -> std::process::ExitStatus {
        let member = &mut self.running[index];
        let status = member.stop(signal).await;
        assert_eq!(member.log.matching(|line| line.contains("panicked")), [""; 0]);
        if let Some(last) = member.events.matching(|event| event["repeats"].is_object()).pop() {
            for (handler, count) in Repeats::deserialize(&last["repeats"]).unwrap() {
                *self.repeats.entry(handler).or_default() += count;
            }
        }
        status
    }
}
