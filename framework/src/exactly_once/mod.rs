//! What a crate builds on to give handlers an inbox and an outbox in a database.
//!
//! Programs do not need this module. They use such a crate: `rocketmq-actors-sqlx`.

mod identity;
mod inbox;
mod outbox;

pub use self::identity::{Identity, IdentityKind};
pub use self::inbox::{Begun, Inbox, InboxArgument};
pub use self::outbox::Outbox;
pub use crate::client::{OutboxMessage, OutboxSender, SendLimits};
