//! Code that runs around handlers: [`Middleware`] around each message, [`BatchMiddleware`] around
//! a whole batch, and the ready-made [`Deduplicate`].

mod batch;
mod chain;
mod deduplicate;
mod epilogue;
mod failure;
mod gather;
mod single;
#[cfg(feature = "tower")]
pub mod tower;
mod visit;

use std::fmt::Display;

pub use self::batch::{BatchMiddleware, BatchNext};
pub(crate) use self::chain::{Chain, Layer};
pub use self::deduplicate::{Deduplicate, RecentKeys, SeenStore};
pub use self::failure::Failure;
pub(crate) use self::single::SpareVisit;
pub use self::single::{Middleware, Next};
use crate::Outcome;

/// What a function that is middleware returns: a `T`, or a `Result` of one whose error is
/// `Display + Send + Sync`.
///
/// The error counts as a handler's does. `()` is left out, since a stray semicolon after `run`
/// would finish every message that has failed.
#[diagnostic::on_unimplemented(
    message = "middleware cannot return `{Self}`",
    note = "return what `next.run().await` gives, or a `Result` of that"
)]
pub trait MiddlewareReturn<T> {
    #[doc(hidden)]
    const CAN_FAIL: bool;

    #[doc(hidden)]
    fn into_result(self) -> Result<T, Failure>;
}

macro_rules! middleware_returns {
    ($($value:ty),+) => {$(
        impl MiddlewareReturn<$value> for $value {
            const CAN_FAIL: bool = false;

            fn into_result(self) -> Result<$value, Failure> {
                Ok(self)
            }
        }

        impl<T: MiddlewareReturn<$value>, E: Display + Send + Sync + 'static> MiddlewareReturn<$value> for Result<T, E> {
            const CAN_FAIL: bool = true;

            fn into_result(self) -> Result<$value, Failure> {
                self.map_err(Failure::keeping)?.into_result()
            }
        }
    )+};
}

middleware_returns!(Outcome, Vec<Outcome>);
