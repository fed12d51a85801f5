//! Extractors of either kind behind one type, and lists of them. Users never name these.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::transaction::{CallTransaction, RequiredInbox};
use super::{AsyncFromMessage, Extension, FromMessage, Rejection, RequiredStates, State, States};
use crate::Message;
use crate::exactly_once::InboxArgument;
use crate::outcome::Verdict;

/// A type that a handler can take. `Kind` only keeps the implementations apart.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a handler's argument",
    label = "not an extractor",
    note = "take `Json<T>`, `String` or `Bytes` for the body, `Message` for all of it, `State<T>` \
            for a value given to `App::state`, or `Batch<T>` (by that name) for many messages",
    note = "`Json<T>` needs `T: Deserialize`, and `State<T>` and `Extension<T>` need `T: Clone`",
    note = "take each by value, or implement `FromMessage` or `AsyncFromMessage` for your own type"
)]
pub trait Argument<Kind>: Sized + Send + 'static {
    /// Also notes the states that it reads.
    fn extractor(required: &mut RequiredStates) -> Extractor<Self>;
}

/// The kind of a [`FromMessage`].
pub struct Immediate;

/// The kind of an [`AsyncFromMessage`].
pub struct Awaited;

/// The kind of an [`InboxArgument`].
pub struct InTransaction;

#[diagnostic::do_not_recommend]
impl<T: FromMessage + Send + 'static> Argument<Immediate> for T {
    fn extractor(required: &mut RequiredStates) -> Extractor<T> {
        T::require_states(required);
        Extractor::Immediate(T::from_message)
    }
}

#[diagnostic::do_not_recommend]
impl<T: AsyncFromMessage + 'static> Argument<Awaited> for T {
    fn extractor(required: &mut RequiredStates) -> Extractor<T> {
        T::require_states(required);
        Extractor::Awaited(Box::new(|message, states| T::from_message(message, states).boxed()))
    }
}

#[diagnostic::do_not_recommend]
impl<T: InboxArgument> Argument<InTransaction> for T {
    fn extractor(required: &mut RequiredStates) -> Extractor<T> {
        required.inboxes.push(RequiredInbox::of::<T>());
        Extractor::Immediate(CallTransaction::take)
    }
}

/// A tuple with a part that waits. Its first such part decides which implementation applies.
macro_rules! awaited_tuple {
    ([$($before:ident)*] $first:ident [$($after:ident $kind:ident)*]) => {
        #[diagnostic::do_not_recommend]
        impl<$($before,)* $first, $($after, $kind,)*> Argument<(Awaited, $($kind,)*)>
            for ($($before,)* $first, $($after,)*)
        where
            $($before: FromMessage + Send + 'static,)*
            $first: AsyncFromMessage + 'static,
            $($after: Argument<$kind>,)*
        {
            fn extractor(required: &mut RequiredStates) -> Extractor<Self> {
                $($before::require_states(required);)*
                $first::require_states(required);
                let rest = Arc::new(($($after::extractor(required),)*));
                Extractor::Awaited(Box::new(move |message, states| {
                    let rest = rest.clone();
                    Box::pin(async move {
                        #[allow(non_snake_case, reason = "each extractor is named after its type")]
                        let ($($after,)*) = &*rest;
                        Ok((
                            $($before::from_message(message, states)?,)*
                            $first::from_message(message, states).await?,
                            $($after.attempt(message, states).await?,)*
                        ))
                    })
                }))
            }
        }
    };
}

awaited_tuple!([] A [B KB]);
awaited_tuple!([A] B []);
awaited_tuple!([] A [B KB C KC]);
awaited_tuple!([A] B [C KC]);
awaited_tuple!([A B] C []);
awaited_tuple!([] A [B KB C KC D KD]);
awaited_tuple!([A] B [C KC D KD]);
awaited_tuple!([A B] C [D KD]);
awaited_tuple!([A B C] D []);

/// An argument that is the same for every message of a batch.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be an argument beside a `Batch`",
    label = "only `State<T>`, `Extension<T>` and `Tx<DB>` can",
    note = "what belongs to each message goes inside the batch, as in `Batch<(Message, Json<T>)>`"
)]
pub trait BesideBatch: Sized + Send + 'static {
    /// Also notes the states that it reads.
    fn beside_batch(required: &mut RequiredStates) -> Extractor<Self>;
}

impl<T: Clone + Send + Sync + 'static> BesideBatch for State<T> {
    fn beside_batch(required: &mut RequiredStates) -> Extractor<Self> {
        <Self as Argument<Immediate>>::extractor(required)
    }
}

#[diagnostic::do_not_recommend]
impl<T: InboxArgument> BesideBatch for T {
    fn beside_batch(required: &mut RequiredStates) -> Extractor<Self> {
        <Self as Argument<InTransaction>>::extractor(required)
    }
}

impl<T: Clone + Send + Sync + 'static> BesideBatch for Extension<T> {
    fn beside_batch(_: &mut RequiredStates) -> Extractor<Self> {
        const MORE: &str = ". If each message has its own, take it inside the `Batch`";
        Extractor::Immediate(|_, states| Self::find(states, "App::batch_middleware", MORE))
    }
}

type Waiting<T> =
    dyn for<'a> Fn(&'a Message, &'a States) -> BoxFuture<'a, Result<T, Rejection>> + Send + Sync;

/// How to make a `T`.
pub enum Extractor<T> {
    /// Without a future, which would cost an allocation.
    Immediate(fn(&Message, &States) -> Result<T, Rejection>),
    /// It may wait.
    Awaited(Box<Waiting<T>>),
}

impl<T> Extractor<T> {
    pub(super) async fn attempt(&self, message: &Message, states: &States) -> Result<T, Rejection> {
        match self {
            Self::Immediate(extract) => extract(message, states),
            Self::Awaited(extract) => extract(message, states).await,
        }
    }
}

/// The verdict on a message that an argument has refused.
pub struct Rejected(pub(super) Verdict);

fn reject<T>(rejection: Rejection) -> Rejected {
    Rejected(rejection.into_verdict::<T>())
}

/// A function's extractors in their order, as nested pairs: `(first, (second, ()))`.
pub trait Extractors: Send + Sync + 'static {
    /// The arguments, nested in the same way.
    type Values: Send;

    /// Whether any of them may wait.
    fn may_wait(&self) -> bool;

    /// Like [`extract`](Self::extract) where none may wait, without the cost of a future for each.
    fn extract_now(&self, message: &Message, states: &States) -> Result<Self::Values, Rejected>;

    /// Stops at the first that refuses.
    fn extract(
        &self,
        message: &Message,
        states: &States,
    ) -> impl Future<Output = Result<Self::Values, Rejected>> + Send;
}

impl Extractors for () {
    type Values = ();

    #[inline]
    fn may_wait(&self) -> bool {
        false
    }

    #[inline]
    fn extract_now(&self, _: &Message, _: &States) -> Result<(), Rejected> {
        Ok(())
    }

    async fn extract(&self, _: &Message, _: &States) -> Result<(), Rejected> {
        Ok(())
    }
}

impl<T: Send + 'static, Rest: Extractors> Extractors for (Extractor<T>, Rest) {
    type Values = (T, Rest::Values);

    fn may_wait(&self) -> bool {
        matches!(self.0, Extractor::Awaited(_)) || self.1.may_wait()
    }

    fn extract_now(&self, message: &Message, states: &States) -> Result<Self::Values, Rejected> {
        let Extractor::Immediate(extract) = self.0 else { unreachable!("none of them may wait") };
        Ok((extract(message, states).map_err(reject::<T>)?, self.1.extract_now(message, states)?))
    }

    async fn extract(&self, message: &Message, states: &States) -> Result<Self::Values, Rejected> {
        let first = self.0.attempt(message, states).await.map_err(reject::<T>)?;
        Ok((first, self.1.extract(message, states).await?))
    }
}
