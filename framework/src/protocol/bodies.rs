//! The JSON bodies of requests and responses. Read and write them with [`json`](super::json).

mod membership;
mod offsets;
pub(crate) mod queues;
mod route;
mod running;

pub(crate) use membership::*;
pub(crate) use offsets::*;
pub(crate) use route::*;
pub(crate) use running::*;
