//! Handlers: their arguments, their return values, and the one type that holds any of them.

mod batch;
mod callbacks;
pub(crate) mod declaration;
mod erased;
mod extract;
mod inflate;
mod meters;
mod permanent;
mod pool;
pub(crate) mod returns;
mod shared;
mod state;
mod stream_reader;
#[cfg(test)]
mod tests;
mod time_slice;
mod turn;
mod worker;

pub use batch::Batch;
pub(crate) use callbacks::{CallbackList, Callbacks, QueueOwnership};
pub use callbacks::{DeadLetter, QueueChange};
pub use erased::Handler;
pub use extract::{FromMessage, Json, Rejection};
pub(crate) use inflate::BodyMemory;
pub use permanent::{Permanent, ResultExt};
pub(crate) use pool::Pool;
pub(crate) use shared::Observer;
pub use state::{RequiredStates, State, States};
pub(crate) use stream_reader::StreamReader;
pub(crate) use turn::Turn;
