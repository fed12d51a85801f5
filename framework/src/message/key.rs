//! The key by which a message is kept in order.

use std::borrow::Cow;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::Message;
use crate::protocol::properties;

/// Where a group that is ordered by key finds that key.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum OrderKey {
    /// If it is `KEYS`, the first of them counts.
    Property(String),
    Computed(KeyFunction),
}

type Compute = dyn Fn(&Message) -> Option<String> + Send + Sync;

/// What the user has given to `App::order_key` or `App::inbox_key`.
#[derive(Clone)]
pub(crate) struct KeyFunction(pub Arc<Compute>);

impl OrderKey {
    #[inline(always)]
    pub fn of<'a>(&self, message: &'a Message) -> Option<Cow<'a, str>> {
        match self {
            Self::Property(name) if name == properties::KEYS => {
                message.keys().next().map(Cow::from)
            }
            Self::Property(name) => message.property(name).map(Cow::from),
            Self::Computed(function) => function.call(message).map(Cow::from),
        }
    }

    /// The property's name.
    pub fn property(&self) -> Option<&str> {
        if let Self::Property(name) = self { Some(name) } else { None }
    }
}

impl KeyFunction {
    pub fn new<K: ToString>(key: impl Fn(&Message) -> Option<K> + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |message| key(message).map(|key| key.to_string())))
    }

    fn call(&self, message: &Message) -> Option<String> {
        // A function that reads the body inflates it in this clone, and not in the buffer's.
        let message = message.has_body().then(|| message.clone())?;
        catch_unwind(AssertUnwindSafe(|| self.0(&message))).ok()?
    }
}

impl PartialEq for KeyFunction {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for KeyFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("KeyFunction")
    }
}
