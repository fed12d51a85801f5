//! What handlers may return, and the verdicts that it stands for. Only macro output names these.

use std::fmt::Display;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::permanent::verdict_of;
use crate::Outcome;
use crate::outcome::{Verdict, Verdicts};

/// A return type of a handler of single messages.
#[diagnostic::on_unimplemented(
    message = "a handler of single messages cannot return `{Self}`",
    label = "not an outcome",
    note = "return `()`, `Outcome`, or a `Result` of either whose error is `Display`",
    note = "`Vec<Outcome>` is for a handler that takes a `Batch<T>`"
)]
pub trait MessageReturn {
    /// What the value means for the message.
    fn decide(self) -> Decision;
}

/// A return type of a batch handler.
#[diagnostic::on_unimplemented(
    message = "a batch handler cannot return `{Self}`",
    label = "not an outcome",
    note = "return `()`, `Outcome`, `Vec<Outcome>`, or a `Result` of one of these whose error is \
            `Display`"
)]
pub trait BatchReturn {
    /// What the value means for the batch's messages.
    fn decide(self) -> Decision;
}

/// Keeps the verdicts out of the public API.
pub struct Decision(Verdicts);

macro_rules! same_for_every_message {
    ($kind:ident) => {
        impl $kind for () {
            fn decide(self) -> Decision {
                $kind::decide(Outcome::Done)
            }
        }

        impl $kind for Outcome {
            fn decide(self) -> Decision {
                Decision(Verdicts::All(Verdict::from_outcome(self)))
            }
        }

        impl<T: $kind, E: Display> $kind for Result<T, E> {
            fn decide(self) -> Decision {
                match self {
                    Ok(value) => value.decide(),
                    Err(error) => Decision(Verdicts::All(verdict_of(&error))),
                }
            }
        }
    };
}

same_for_every_message!(MessageReturn);
same_for_every_message!(BatchReturn);

impl BatchReturn for Vec<Outcome> {
    fn decide(self) -> Decision {
        Decision(Verdicts::Each(self.into_iter().map(Verdict::from_outcome).collect()))
    }
}

/// Proof that a handler may return `R`.
pub struct ReturnType<R>(fn(R) -> Decision);

/// Checks the return type of a handler of single messages.
pub fn for_message<R: MessageReturn>() -> ReturnType<R> {
    ReturnType(R::decide)
}

/// Checks the return type of a batch handler.
pub fn for_batch<R: BatchReturn>() -> ReturnType<R> {
    ReturnType(R::decide)
}

/// A call of a handler, not yet polled.
pub struct Running(pub(super) BoxFuture<'static, Verdicts>);

impl<R: 'static> ReturnType<R> {
    /// Boxes the handler's future. The compiler quotes the line of the `Send` bound to the user.
    pub fn run<F>(&self, future: F) -> Running
    where
        F: Future<Output = R> + 'static,
        F: Send, // Use a `Send` type (`Arc`, tokio's `Mutex`), or end its scope before the await.
    {
        let decide = self.0;
        Running(Box::pin(future.map(move |returned| decide(returned).0)))
    }
}
