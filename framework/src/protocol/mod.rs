//! RocketMQ's remoting protocol, without IO: frames, request bodies and stored messages.

pub(crate) mod properties;
mod record;

pub(crate) use record::{Part, Record, offset_id};
