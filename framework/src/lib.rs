//! A consumer framework for Apache RocketMQ.

mod client;

pub use client::{
    Admin, AdminError, Compression, ConnectError, Outgoing, Producer, Receipt, RequestError,
    SendError,
};

mod config;

#[cfg(feature = "embedded")]
pub mod embedded;

mod flow;

mod handler;

mod message;

mod outcome;

mod protocol;

mod queue;

pub use config::{Config, ConfigError};

pub use bytes::Bytes;
pub use handler::{Batch, FromMessage, Handler, Json, Rejection, RequiredStates, State, States};
pub use rocketmq_actors_macros::{consumer, handlers};

pub use message::{Message, MessageBuilder};

pub use outcome::Outcome;

pub use queue::MessageQueue;

/// Any error that can cross threads.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What the macros' output names. It is no part of the public API.
#[doc(hidden)]
pub mod __private {
    pub use crate::handler::declaration::{Consumer, Declaration};
    pub use crate::handler::returns::{for_batch, for_message};
}

// The macros' output names this crate, in its own tests too.
#[cfg(test)]
extern crate self as rocketmq_actors;
