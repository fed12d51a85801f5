//! Runs users' code on their own runtime: each group's pool of workers, and the callbacks.

mod callbacks;
mod inflate;
mod meters;
mod pool;
mod replies;
mod shared;
mod stream_reader;
mod time_slice;
mod turn;
mod worker;

pub(crate) use callbacks::{CallbackList, Callbacks, QueueOwnership};
pub use callbacks::{DeadLetter, QueueChange};
pub(crate) use inflate::BodyMemory;
pub(crate) use pool::Pool;
pub(crate) use shared::Observer;
pub(crate) use stream_reader::StreamReader;
pub(crate) use turn::Turn;
