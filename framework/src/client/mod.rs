//! Connections, routes, heartbeats and requests.

mod environment;

pub(crate) use environment::{Environment, Io};
