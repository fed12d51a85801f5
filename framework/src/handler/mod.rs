//! Handlers: their arguments, their return values, and the one type that holds any of them.

mod batch;
pub(crate) mod declaration;
mod erased;
mod extract;
pub(crate) mod returns;
mod state;
#[cfg(test)]
mod tests;

pub use batch::Batch;
pub use erased::Handler;
pub use extract::{FromMessage, Json, Rejection};
pub use state::{RequiredStates, State, States};
