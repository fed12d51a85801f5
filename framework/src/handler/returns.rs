//! What handlers may return, and the verdicts that it stands for. Users never name these.

use std::any::Any;
use std::fmt::Display;
use std::ops::Deref;
use std::sync::Arc;

use super::permanent::verdict_of;
use crate::outcome::{Verdict, Verdicts};
use crate::{Outcome, Reply};

/// A return type of a handler of single messages.
#[diagnostic::on_unimplemented(
    message = "a handler of single messages cannot return `{Self}`",
    label = "not an outcome",
    note = "return `()`, `Outcome`, `Reply`, or a `Result` of one of these whose error is `Display`",
    note = "`Vec<Outcome>` is for a handler that takes a `Batch<T>`"
)]
pub trait MessageReturn: Returned {
    /// Whether it can hold a [`Reply`].
    const REPLIES: bool = false;
}

/// A return type of a batch handler.
#[diagnostic::on_unimplemented(
    message = "a batch handler cannot return `{Self}`",
    label = "not an outcome",
    note = "return `()`, `Outcome`, `Vec<Outcome>`, or a `Result` of one of these whose error is \
            `Display`"
)]
pub trait BatchReturn: Returned {}

impl MessageReturn for () {}
impl MessageReturn for Outcome {}
impl MessageReturn for Reply {
    const REPLIES: bool = true;
}
impl<T: MessageReturn, E: Display + 'static> MessageReturn for Result<T, E> {
    const REPLIES: bool = T::REPLIES;
}

impl BatchReturn for () {}
impl BatchReturn for Outcome {}
impl BatchReturn for Vec<Outcome> {}
impl<T: BatchReturn, E: Display + 'static> BatchReturn for Result<T, E> {}

/// What either kind of handler returns.
pub trait Returned: 'static {
    /// What the value means for the call's messages. `None` if they are all simply done.
    fn decide(&self) -> Option<Decision>;

    /// The error in it.
    fn error(&self) -> Option<&dyn Any> {
        None
    }

    /// The reply in it.
    #[inline]
    fn reply(&self) -> Option<&Reply> {
        None
    }
}

/// Keeps the verdicts out of the public API.
pub struct Decision(Verdicts);

impl Returned for () {
    #[inline]
    fn decide(&self) -> Option<Decision> {
        None
    }
}

impl Returned for Outcome {
    #[inline]
    fn decide(&self) -> Option<Decision> {
        let verdict = || Verdict::from_outcome(self.clone());
        (!matches!(self, Self::Done)).then(|| Decision(Verdicts::All(verdict())))
    }
}

impl Returned for Reply {
    fn decide(&self) -> Option<Decision> {
        None
    }

    fn reply(&self) -> Option<&Reply> {
        Some(self)
    }
}

impl Returned for Vec<Outcome> {
    fn decide(&self) -> Option<Decision> {
        Some(Decision(Verdicts::Each(self.iter().cloned().map(Verdict::from_outcome).collect())))
    }
}

impl<T: Returned, E: Display + 'static> Returned for Result<T, E> {
    fn decide(&self) -> Option<Decision> {
        match self {
            Ok(value) => value.decide(),
            Err(error) => Some(Decision(Verdicts::All(verdict_of(error)))),
        }
    }

    fn error(&self) -> Option<&dyn Any> {
        self.as_ref().map_or_else(|error| Some(error as &dyn Any), T::error)
    }

    #[inline]
    fn reply(&self) -> Option<&Reply> {
        self.as_ref().ok()?.reply()
    }
}

/// A value that holds a handler's error, or `()` if that error cannot cross threads.
pub(crate) type KeptError = Arc<dyn Returned + Send + Sync>;

/// How a call has ended. A plain success is `None`, so that it passes each future in a register.
pub(crate) struct Answer(Option<Box<Parts>>);

struct Parts {
    verdicts: Verdicts,
    error: Option<KeptError>,
    reply: Option<Reply>,
}

impl Answer {
    pub const DONE: Self = Self(None);

    /// `error` is there if the function has returned one.
    pub fn new(verdicts: Verdicts, error: Option<KeptError>) -> Self {
        Self(Some(Box::new(Parts { verdicts, error, reply: None })))
    }

    /// The message is done, and this is to be sent for it.
    pub fn replying(reply: Reply) -> Self {
        let verdicts = Verdicts::All(Verdict::Returned(Outcome::Done));
        Self(Some(Box::new(Parts { verdicts, error: None, reply: Some(reply) })))
    }

    pub fn take_reply(&mut self) -> Option<Reply> {
        self.0.as_mut()?.reply.take()
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.0.is_none()
    }

    #[inline(always)]
    pub fn into_parts(self) -> (Verdicts, Option<KeptError>) {
        match self.0 {
            None => (Verdicts::All(Verdict::Returned(Outcome::Done)), None),
            Some(parts) => (parts.verdicts, parts.error),
        }
    }
}

impl From<Verdict> for Answer {
    fn from(verdict: Verdict) -> Self {
        Self::new(Verdicts::All(verdict), None)
    }
}

/// Proof that a handler may return `R`.
pub struct ReturnType<R> {
    answer: fn(R) -> Answer,
    pub(super) replies: bool,
}

impl<R> Clone for ReturnType<R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R> Copy for ReturnType<R> {}

/// Checks the return type of a handler of single messages.
pub fn for_message<R: MessageReturn>() -> ReturnType<R> {
    ReturnType { answer: |returned| answer(returned, |_| Arc::new(())), replies: R::REPLIES }
}

/// Checks the return type of a batch handler.
pub fn for_batch<R: BatchReturn>() -> ReturnType<R> {
    ReturnType { answer: |returned| answer(returned, |_| Arc::new(())), replies: false }
}

fn answer<R: Returned>(returned: R, keep: impl FnOnce(R) -> KeptError) -> Answer {
    let Some(Decision(verdicts)) = returned.decide() else {
        return returned.reply().cloned().map_or(Answer::DONE, Answer::replying);
    };
    Answer::new(verdicts, returned.error().is_some().then(|| keep(returned)))
}

impl<R> ReturnType<R> {
    pub(super) fn answer(&self, returned: R) -> Answer {
        (self.answer)(returned)
    }
}

impl<R: Returned + Send + Sync> ReturnType<R> {
    /// Keeps an error for middleware to look at.
    pub fn with_error(self) -> Self {
        Self { answer: |returned| answer(returned, |returned| Arc::new(returned)), ..self }
    }
}

/// Method lookup reaches this where `R` cannot cross threads, as with `Box<dyn Error>`.
pub struct OnlyText<R>(pub ReturnType<R>);

/// Lets macro output keep an error if its type allows that, and accept the handler either way.
pub struct WithError<R>(pub OnlyText<R>);

impl<R: Returned + Send + Sync> WithError<R> {
    /// With the error.
    pub fn best(&self) -> ReturnType<R> {
        self.0.0.with_error()
    }
}

impl<R> OnlyText<R> {
    /// Without the error.
    pub fn best(&self) -> ReturnType<R> {
        self.0
    }
}

impl<R> Deref for WithError<R> {
    type Target = OnlyText<R>;

    fn deref(&self) -> &OnlyText<R> {
        &self.0
    }
}
