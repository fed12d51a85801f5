//! RocketMQ's remoting protocol, without IO: frames, request bodies and stored messages.

// Only the embedded broker uses the server's half of the protocol.
#![cfg_attr(not(feature = "embedded"), allow(dead_code))]

pub(crate) mod batch;
mod bodies;
mod codes;
pub(crate) mod compression;
mod frame;
pub(crate) mod json;
mod names;
mod namespace;
pub(crate) mod pop;
pub(crate) mod properties;
mod reader;
mod record;
pub(crate) mod signature;
pub(crate) mod stored;
#[cfg(test)]
pub(crate) mod tests;

pub(crate) use bodies::*;
pub(crate) use codes::{grpc_status, pull_flag, request, response, sys_flag};
pub(crate) use frame::{Frame, MAX_FRAME, frame_length};
pub(crate) use names::*;
pub(crate) use namespace::Namespace;
pub(crate) use reader::Reader;
#[cfg(feature = "embedded")]
pub(crate) use record::offset_id;
pub(crate) use record::{Part, Record};

/// Bytes from a peer that do not follow the protocol. Text quoted from them is escaped.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct DecodeError(String);

impl DecodeError {
    #[cold]
    pub(crate) fn new(problem: impl std::fmt::Display) -> Self {
        Self(problem.to_string())
    }
}
