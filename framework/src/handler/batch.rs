//! Many messages in one call, with a verdict for each.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{slice, vec};

use futures::FutureExt;
use futures::future::join_all;

use super::arguments::Extractor;
use super::{Input, Rejection};
use crate::outcome::{Verdict, Verdicts};

/// A handler argument: many messages, each made into a `T` by [`FromMessage`](crate::FromMessage).
///
/// It derefs to `[T]` and iterates by value. The framework never passes an empty one, and leaves
/// out a message that `T` rejects. In a test, write `Batch::from([a, b])` or use `collect`.
///
/// ```
/// use rocketmq_actors::{Batch, Outcome, consumer};
///
/// #[consumer(topic = "clicks", batch(size = 500, wait = "200ms"))]
/// async fn archive(lines: Batch<String>) -> Vec<Outcome> {
///     let judge = |line: &String| match line.as_str() {
///         "" => Outcome::dead_letter("no text"),
///         _ => Outcome::Done,
///     };
///     lines.iter().map(judge).collect()
/// }
/// # fn main() {}
/// ```
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[serde(transparent)]
pub struct Batch<T>(Vec<T>);

impl<T> Batch<T> {
    /// The items, in order.
    pub fn into_vec(self) -> Vec<T> {
        self.0
    }
}

// No `DerefMut`: sorting in place would pair a `Vec<Outcome>` with the wrong messages.
impl<T> Deref for Batch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> AsRef<[T]> for Batch<T> {
    fn as_ref(&self) -> &[T] {
        &self.0
    }
}

impl<T> From<Vec<T>> for Batch<T> {
    fn from(items: Vec<T>) -> Self {
        Self(items)
    }
}

impl<T, const N: usize> From<[T; N]> for Batch<T> {
    fn from(items: [T; N]) -> Self {
        Self(items.into())
    }
}

impl<T> FromIterator<T> for Batch<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().collect())
    }
}

impl<T> IntoIterator for Batch<T> {
    type Item = T;
    type IntoIter = vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a, T> IntoIterator for &'a Batch<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

/// Remembers which messages were left out of a batch, to line the verdicts up again afterwards.
pub(super) struct Rejections {
    /// Positions among the call's messages, ascending.
    rejected: Vec<(usize, Verdict)>,
    accepted: usize,
}

impl Rejections {
    pub async fn extract<T>(element: &Extractor<T>, input: Input<'_>) -> (Batch<T>, Self) {
        let each =
            input.messages.iter().enumerate().map(|(index, it)| (it, input.states_of(index)));
        // A body that makes a decoder panic must not use up its neighbours' attempts.
        match element {
            Extractor::Immediate(extract) => {
                let attempt = |(it, states)| catch_unwind(AssertUnwindSafe(|| extract(it, states)));
                Self::sort(each.map(attempt), input.is_ordered)
            }
            Extractor::Awaited(extract) => {
                let attempts = Vec::from_iter(each.map(|(it, states)| {
                    AssertUnwindSafe(async move { extract(it, states).await }).catch_unwind()
                }));
                Self::sort(join_all(attempts).await.into_iter(), input.is_ordered)
            }
        }
    }

    fn sort<T>(
        attempts: impl ExactSizeIterator<Item = std::thread::Result<Result<T, Rejection>>>,
        is_ordered: bool,
    ) -> (Batch<T>, Self) {
        let count = attempts.len();
        let (mut items, mut rejected) = (Vec::with_capacity(count), Vec::new());
        for (position, attempt) in attempts.enumerate() {
            let verdict = match attempt {
                Ok(Ok(item)) => {
                    items.push(item);
                    continue;
                }
                Ok(Err(rejection)) => rejection.into_verdict::<T>(),
                Err(panic) => Verdict::from_panic(&*panic),
            };
            rejected.push((position, verdict));
            if is_ordered {
                let rest = position + 1..count;
                rejected.extend(rest.map(|position| (position, Verdict::Interrupted)));
                break;
            }
        }
        let accepted = items.len();
        (Batch(items), Self { rejected, accepted })
    }

    /// The positions of the batch's items among the call's messages.
    pub fn accepted(&self) -> Vec<usize> {
        let is_rejected =
            |position: &usize| self.rejected.binary_search_by_key(position, |it| it.0);
        (0..self.accepted + self.rejected.len()).filter(|it| is_rejected(it).is_err()).collect()
    }

    /// Takes each item out of `batch` for which there is a verdict already.
    pub fn leave_out<T>(&mut self, batch: &mut Batch<T>, verdicts: Vec<Option<Verdict>>) {
        let mut each = self.accepted().into_iter().zip(verdicts);
        batch.0.retain(|_| {
            let Some((position, Some(verdict))) = each.next() else { return true };
            self.rejected.push((position, verdict));
            false
        });
        self.rejected.sort_by_key(|(position, _)| *position);
        self.accepted = batch.len();
    }

    /// Turns verdicts on the batch's items into verdicts on the call's messages.
    pub fn line_up(self, returned: Verdicts) -> Verdicts {
        let returned = match returned {
            Verdicts::Each(each) if each.len() != self.accepted => {
                Verdicts::All(Verdict::Failed(format!(
                    "the handler returned {} outcomes for a batch of {}; return one for each \
                     message, in order",
                    each.len(),
                    self.accepted
                )))
            }
            returned => returned,
        };
        if self.rejected.is_empty() {
            return returned;
        }
        let mut returned = match returned {
            Verdicts::All(verdict) => vec![verdict; self.accepted],
            Verdicts::Each(each) => each,
        }
        .into_iter();
        let mut verdicts = Vec::with_capacity(self.accepted + self.rejected.len());
        for (position, verdict) in self.rejected {
            verdicts.extend(returned.by_ref().take(position - verdicts.len()));
            verdicts.push(verdict);
        }
        verdicts.extend(returned);
        Verdicts::Each(verdicts)
    }
}
