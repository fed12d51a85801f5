//! Bodies in Protocol Buffers.

use super::{FromMessage, Rejection, States};
use crate::Message;

/// A handler argument: the body, decoded with prost. A body that is not a `T` is undecodable.
///
/// It needs the cargo feature `protobuf`. An empty body is a `T` whose fields all have their
/// defaults. In a test, write `Protobuf(value)`.
///
/// ```
/// use rocketmq_actors::{Protobuf, consumer};
///
/// #[derive(prost::Message)]
/// struct Order {
///     #[prost(uint64, tag = "1")]
///     id: u64,
/// }
///
/// #[consumer(topic = "orders")]
/// async fn bill(Protobuf(order): Protobuf<Order>) {
///     println!("billing order {}", order.id);
/// }
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Protobuf<T>(pub T);

impl<T: prost::Message + Default> FromMessage for Protobuf<T> {
    fn from_message(message: &Message, _: &States) -> Result<Self, Rejection> {
        // From a slice, so that a `Bytes` field that is kept does not keep the whole pull.
        T::decode(message.body()).map(Self).map_err(Rejection::undecodable)
    }
}

deref_to_inner!(Protobuf);
