//! Handler arguments that are made from a message.

use std::fmt::Display;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{RequiredStates, States};
use crate::Message;
use crate::error_text::{shortened, shortened_to};
use crate::outcome::Verdict;

/// An extractor: a type that a handler can take as an argument, alone or in a
/// [`Batch`](crate::Batch).
///
/// ```
/// use rocketmq_actors::{FromMessage, Message, Rejection, States};
///
/// struct Tenant(u32);
///
/// impl FromMessage for Tenant {
///     fn from_message(message: &Message, _: &States) -> Result<Self, Rejection> {
///         let id = message.property("tenant").ok_or_else(|| Rejection::undecodable("no tenant"))?;
///         id.parse().map(Tenant).map_err(Rejection::undecodable)
///     }
/// }
/// ```
pub trait FromMessage: Sized {
    /// Makes the argument. It runs on the handler's task just before the call, and must not block.
    ///
    /// # Errors
    ///
    /// A [`Rejection`] keeps this message, and no other, from the handler.
    fn from_message(message: &Message, states: &States) -> Result<Self, Rejection>;

    /// Names the state types that [`from_message`](Self::from_message) reads, so that a missing one
    /// is an error at start.
    fn require_states(_required: &mut RequiredStates) {}
}

/// An extractor that may wait, for example for a database or a schema registry.
///
/// Its time counts against the handler's timeout. In a [`Batch`](crate::Batch), it runs for all
/// the messages at once.
///
/// ```
/// use rocketmq_actors::{AsyncFromMessage, Message, Rejection, States};
///
/// struct Customer(String);
///
/// impl AsyncFromMessage for Customer {
///     async fn from_message(message: &Message, _: &States) -> Result<Self, Rejection> {
///         let id = message.keys().next().ok_or_else(|| Rejection::undecodable("no key"))?;
///         find_name(id).await.map(Customer).map_err(Rejection::retry)
///     }
/// }
/// # async fn find_name(id: &str) -> std::io::Result<String> { Ok(id.to_owned()) }
/// ```
pub trait AsyncFromMessage: Sized + Send {
    /// Makes the argument.
    ///
    /// # Errors
    ///
    /// A [`Rejection`] keeps this message, and no other, from the handler.
    fn from_message(
        message: &Message,
        states: &States,
    ) -> impl Future<Output = Result<Self, Rejection>> + Send;

    /// As [`FromMessage::require_states`].
    fn require_states(_required: &mut RequiredStates) {}
}

/// Why an extractor refused a message, and whether another delivery could succeed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Rejection {
    cause: String,
    retry: bool,
}

impl Rejection {
    /// The message itself is at fault, so the handler's `on_undecodable` decides what follows.
    pub fn undecodable(cause: impl Display) -> Self {
        Self { cause: short_cause(cause), retry: false }
    }

    /// The fault may pass, so the message is retried as if the handler had returned an error.
    pub fn retry(cause: impl Display) -> Self {
        Self { cause: short_cause(cause), retry: true }
    }

    /// Whether this is a [`Rejection::retry`].
    pub fn is_retry(&self) -> bool {
        self.retry
    }

    /// The verdict on a message that could not be made into a `T`.
    pub(super) fn into_verdict<T>(self) -> Verdict {
        let name = without_paths(std::any::type_name::<T>());
        let reason = shortened(format_args!("cannot extract {name}: {}", self.cause));
        if self.retry { Verdict::Failed(reason) } else { Verdict::Undecodable(reason) }
    }
}

/// A decoder may quote the whole body, between what it found and what it expected.
fn short_cause(cause: impl Display) -> String {
    shortened_to(400, format_args!("{cause:#}"))
}

/// Shortens `a::Json<b::Order>` to `Json<Order>`, as the handler's signature has it.
pub(super) fn without_paths(type_name: &str) -> String {
    type_name
        .split_inclusive(|c: char| !(c.is_alphanumeric() || c == '_' || c == ':'))
        .filter_map(|path| path.rsplit("::").next())
        .collect()
}

impl FromMessage for Message {
    #[inline]
    fn from_message(message: &Message, _: &States) -> Result<Self, Rejection> {
        Ok(message.clone())
    }
}

/// The body, without a copy.
impl FromMessage for Bytes {
    fn from_message(message: &Message, _: &States) -> Result<Self, Rejection> {
        Ok(message.body_bytes())
    }
}

/// The body as text. A body that is not UTF-8 is undecodable.
impl FromMessage for String {
    fn from_message(message: &Message, _: &States) -> Result<Self, Rejection> {
        text(message.body()).map(str::to_owned)
    }
}

fn text(body: &[u8]) -> Result<&str, Rejection> {
    str::from_utf8(body).map_err(|error| {
        let place = error.valid_up_to();
        Rejection::undecodable(format_args!(
            "the body is not UTF-8 at byte {place}; send it as UTF-8"
        ))
    })
}

/// A handler argument: the body, parsed as JSON. A body that is not a `T` is undecodable.
///
/// In a test, write `Json(value)`.
///
/// ```
/// use rocketmq_actors::{Json, consumer};
///
/// #[derive(serde::Deserialize)]
/// struct Order {
///     id: u64,
/// }
///
/// #[consumer(topic = "orders")]
/// async fn bill(Json(order): Json<Order>) {
///     println!("billing order {}", order.id);
/// }
/// # fn main() {}
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Json<T>(pub T);

impl<T: DeserializeOwned> FromMessage for Json<T> {
    fn from_message(message: &Message, _: &States) -> Result<Self, Rejection> {
        message.json().map(Self)
    }
}

impl Message {
    /// The body as [`Json<T>`] decodes it, for filters, middleware and order keys.
    ///
    /// # Errors
    ///
    /// If the body is not a `T`.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Rejection> {
        // Windows tools and .NET writers put a byte order mark in front.
        let json = self.body().strip_prefix("\u{feff}".as_bytes()).unwrap_or(self.body());
        // One check of the whole text is faster than the parser's check of each string.
        match str::from_utf8(json) {
            Ok(json) => serde_json::from_str(json).map_err(Rejection::undecodable),
            // The bad bytes may be in a field that `T` does not read.
            Err(_) => serde_json::from_slice(json).map_err(|error| {
                text(self.body()).err().unwrap_or_else(|| Rejection::undecodable(error))
            }),
        }
    }
}

deref_to_inner!(Json);

macro_rules! extract_tuple {
    ($($part:ident),+) => {
        /// Several views of one message, as in `Batch<(Message, Json<T>)>`.
        impl<$($part: FromMessage),+> FromMessage for ($($part,)+) {
            fn from_message(message: &Message, states: &States) -> Result<Self, Rejection> {
                Ok(($($part::from_message(message, states)?,)+))
            }

            fn require_states(required: &mut RequiredStates) {
                $($part::require_states(required);)+
            }
        }
    };
}

extract_tuple!(A, B);
extract_tuple!(A, B, C);
extract_tuple!(A, B, C, D);
