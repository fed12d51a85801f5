//! Errors that no retry can fix.

use std::cell::Cell;
use std::error::Error;
use std::fmt::{self, Display};

use crate::error_text::shortened;
use crate::outcome::Verdict;
use crate::{BoxError, Outcome};

thread_local! {
    /// A handler's error is only `Display`. So a `Permanent` inside it, however it is wrapped, makes
    /// itself known while the error is written out.
    static WAS_WRITTEN: Cell<bool> = const { Cell::new(false) };
}

/// An error that dead-letters its message at once, as [`Outcome::dead_letter`] does.
///
/// It works inside any error whose text includes its own: a [`BoxError`], an `anyhow::Error`, or a
/// variant of your enum that shows its source. Once it is turned into a `String`, it is an
/// ordinary error.
///
/// ```
/// use rocketmq_actors::{BoxError, Permanent, ResultExt, consumer};
///
/// #[consumer(topic = "payments")]
/// async fn book(body: String) -> Result<(), BoxError> {
///     let cents: u64 = body.parse().permanent()?;
///     if cents == 0 {
///         return Err(Permanent::new("the amount is zero").into());
///     }
///     std::fs::write("ledger", body)?; // This error is retried.
///     Ok(())
/// }
/// # fn main() {}
/// ```
#[derive(Debug)]
pub struct Permanent(BoxError);

impl Permanent {
    /// Marks an error, or a text, as permanent.
    pub fn new(error: impl Into<BoxError>) -> Self {
        Self(error.into())
    }

    pub(crate) fn inner(&self) -> &(dyn Error + 'static) {
        &*self.0
    }

    /// The error that was marked.
    pub fn into_inner(self) -> BoxError {
        self.0
    }
}

impl Display for Permanent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        WAS_WRITTEN.set(true);
        self.0.fmt(f)
    }
}

impl Error for Permanent {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.0.source()
    }
}

/// Adds [`permanent`](Self::permanent) to a `Result`.
pub trait ResultExt<T> {
    /// Marks the error as [`Permanent`], so that `?` dead-letters the message at once.
    ///
    /// # Errors
    ///
    /// If `self` is an error.
    fn permanent(self) -> Result<T, Permanent>;
}

impl<T, E: Into<BoxError>> ResultExt<T> for Result<T, E> {
    fn permanent(self) -> Result<T, Permanent> {
        self.map_err(Permanent::new)
    }
}

/// The verdict on a call that has returned `error`.
pub(crate) fn verdict_of(error: &dyn Display) -> Verdict {
    WAS_WRITTEN.set(false);
    // With `#`, anyhow and eyre add the chain of causes.
    let text = shortened(format_args!("{error:#}"));
    if WAS_WRITTEN.get() {
        Verdict::Returned(Outcome::DeadLetter(text))
    } else {
        Verdict::Failed(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("cannot book: {0}")]
    struct Own(#[from] Permanent);

    #[test]
    fn a_permanent_error_counts_inside_any_wrapper_and_only_for_its_own_call() {
        let dead = |text: &str| Verdict::Returned(Outcome::dead_letter(text));
        let error = || Err::<(), _>("zero").permanent().unwrap_err();
        assert_eq!(verdict_of(&BoxError::from(error())), dead("zero"));
        assert_eq!(verdict_of(&std::io::Error::other(error())), dead("zero"));
        assert_eq!(verdict_of(&Own::from(error())), dead("cannot book: zero"));
        assert_eq!(verdict_of(&error().to_string()), Verdict::Failed("zero".into()));
    }
}
