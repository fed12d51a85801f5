//! Values that middleware passes to a handler.

use std::any::type_name;

use super::{FromMessage, Rejection, States};
use crate::Message;

/// A handler argument: a clone of the `T` that middleware has given to
/// [`Next::insert`](crate::middleware::Next::insert).
///
/// Without one the call fails, and is retried. In a test, write `Extension(value)`.
///
/// ```
/// use rocketmq_actors::middleware::Next;
/// use rocketmq_actors::{Extension, Message, Outcome, consumer};
///
/// #[derive(Clone)]
/// struct Tenant(String);
///
/// async fn find_tenant(message: Message, mut next: Next) -> Outcome {
///     next.insert(Tenant(message.property("tenant").unwrap_or("default").to_owned()));
///     next.run().await
/// }
///
/// #[consumer(topic = "orders")]
/// async fn bill(Extension(Tenant(name)): Extension<Tenant>) {
///     println!("billing {name:?}");
/// }
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Extension<T>(pub T);

impl<T: Clone + 'static> Extension<T> {
    /// `adder` is the method that adds middleware which could supply it, and `more` ends the error.
    pub(super) fn find(states: &States, adder: &str, more: &str) -> Result<Self, Rejection> {
        states.get().cloned().map_err(|_| {
            let name = type_name::<T>();
            Rejection::retry(format_args!(
                "no middleware has supplied a `{name}`; add one with `{adder}` that calls \
                 `next.insert::<{name}>(..)` before `next.run()`{more}"
            ))
        })
    }
}

impl<T: Clone + Send + Sync + 'static> FromMessage for Extension<T> {
    fn from_message(_: &Message, states: &States) -> Result<Self, Rejection> {
        Self::find(states, "App::middleware", "")
    }
}

deref_to_inner!(Extension);
