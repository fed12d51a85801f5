//! Handlers: their arguments, their return values, and the one type that holds any of them.

/// Lets an argument that wraps one value be used as that value.
macro_rules! deref_to_inner {
    ($wrapper:ident) => {
        impl<T> std::ops::Deref for $wrapper<T> {
            type Target = T;

            fn deref(&self) -> &T {
                &self.0
            }
        }

        impl<T> std::ops::DerefMut for $wrapper<T> {
            fn deref_mut(&mut self) -> &mut T {
                &mut self.0
            }
        }
    };
}

pub(crate) mod arguments;
mod batch;
pub(crate) mod declaration;
mod erased;
mod extension;
mod extract;
mod from_fn;
pub(crate) mod listing;
pub(crate) mod permanent;
#[cfg(feature = "protobuf")]
mod protobuf;
mod replying;
pub(crate) mod returns;
mod settings;
mod state;
#[cfg(test)]
mod tests;
mod transaction;

pub use batch::Batch;
pub use erased::Handler;
pub(crate) use erased::Input;
pub use extension::Extension;
pub use extract::{AsyncFromMessage, FromMessage, Json, Rejection};
pub use from_fn::HandlerFn;
pub use permanent::{Permanent, ResultExt};
#[cfg(feature = "protobuf")]
pub use protobuf::Protobuf;
pub(crate) use replying::PendingReply;
pub use settings::IntoTopics;
pub use state::{RequiredStates, State, States};
pub(crate) use transaction::HandlerInbox;
