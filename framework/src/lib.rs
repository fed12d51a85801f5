//! A consumer framework for Apache RocketMQ.

mod client;

mod config;

mod message;

mod outcome;

mod protocol;

mod queue;

pub use message::{Message, MessageBuilder};

pub use outcome::Outcome;

pub use queue::MessageQueue;

/// Any error that can cross threads.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
