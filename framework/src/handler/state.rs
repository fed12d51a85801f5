//! Values that an app shares with its handlers, found by type.

use std::any::{Any, TypeId, type_name};
use std::fmt;
use std::sync::Arc;

use super::transaction::RequiredInbox;
use super::{FromMessage, Rejection};
use crate::Message;

/// A handler argument: a clone of the `T` that was given to [`App::state`](crate::App::state).
///
/// It is cloned for every call, so wrap a large value in an [`Arc`]. An app does not start while a
/// handler lacks its state. In a test, write `State(value)`.
///
/// ```
/// use std::sync::Arc;
/// use std::sync::atomic::{AtomicUsize, Ordering};
///
/// use rocketmq_actors::{App, Message, State, consumer, handlers};
///
/// #[consumer(topic = "orders")]
/// async fn weigh(message: Message, State(bytes): State<Arc<AtomicUsize>>) {
///     bytes.fetch_add(message.body().len(), Ordering::Relaxed);
/// }
///
/// # fn add(app: App) -> App {
/// app.state(Arc::new(AtomicUsize::new(0))).handlers(handlers![weigh])
/// # }
/// # fn main() {}
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct State<T>(pub T);

impl<T: Clone + Send + Sync + 'static> FromMessage for State<T> {
    fn from_message(_: &Message, states: &States) -> Result<Self, Rejection> {
        states.get().cloned().map(Self)
    }

    fn require_states(required: &mut RequiredStates) {
        required.add::<T>();
    }
}

deref_to_inner!(State);

/// An app's shared values, at most one of each type, as an extractor sees them.
#[derive(Clone, Default)]
pub struct States(Vec<(StateType, Arc<dyn Any + Send + Sync>)>);

impl States {
    /// Adds `value`, in place of any other of its type. It is for testing an extractor.
    #[must_use]
    pub fn with<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.insert(value);
        self
    }

    /// The value of type `T`.
    ///
    /// # Errors
    ///
    /// If there is none, a [`Rejection::retry`], since the message is not at fault. Name `T` in
    /// [`FromMessage::require_states`] to find that out at start instead.
    pub fn get<T: 'static>(&self) -> Result<&T, Rejection> {
        self.find(TypeId::of::<T>()).and_then(|value| value.downcast_ref()).ok_or_else(|| {
            let name = type_name::<T>();
            Rejection::retry(format_args!("the app has no `{name}`; add one with `App::state`"))
        })
    }

    /// Adds `value`, in place of any other of its type.
    pub(crate) fn insert<T: Send + Sync + 'static>(&mut self, value: T) {
        self.insert_shared(Arc::new(value));
    }

    pub(crate) fn insert_shared<T: Send + Sync + 'static>(&mut self, value: Arc<T>) {
        let added = StateType::of::<T>();
        self.0.retain(|(held, _)| held.id != added.id);
        self.0.push((added, value));
    }

    /// Another handle to the value of type `T`.
    pub(crate) fn shared<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        let (_, value) = self.0.iter().find(|(held, _)| held.id == TypeId::of::<T>())?;
        value.clone().downcast().ok()
    }

    fn find(&self, id: TypeId) -> Option<&(dyn Any + Send + Sync)> {
        self.0.iter().find(|(held, _)| held.id == id).map(|(_, value)| &**value)
    }
}

impl fmt::Debug for States {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.iter().map(|(held, _)| held.name)).finish()
    }
}

/// The state types that a handler's arguments read. See [`FromMessage::require_states`].
#[derive(Debug, Clone, Default)]
pub struct RequiredStates {
    types: Vec<StateType>,
    /// One for each argument that is a transaction.
    pub(super) inboxes: Vec<RequiredInbox>,
}

impl RequiredStates {
    /// Keeps the app from starting unless it holds a `T`.
    pub fn add<T: Send + Sync + 'static>(&mut self) {
        let added = StateType::of::<T>();
        if self.types.iter().all(|required| required.id != added.id) {
            self.types.push(added);
        }
    }

    pub(super) fn missing_from(&self, states: &States) -> Vec<&'static str> {
        let missing = self.types.iter().filter(|required| states.find(required.id).is_none());
        missing.map(|required| required.name).collect()
    }
}

#[derive(Debug, Clone, Copy)]
struct StateType {
    id: TypeId,
    name: &'static str,
}

impl StateType {
    fn of<T: 'static>() -> Self {
        Self { id: TypeId::of::<T>(), name: type_name::<T>() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_holds_its_latest_value() {
        let states = States::default().with(1_u8).with("text").with(2_u8);
        assert_eq!(states.get::<u8>(), Ok(&2));
        assert_eq!(states.get::<&str>(), Ok(&"text"));
        assert_eq!(format!("{states:?}"), r#"{"&str", "u8"}"#);
    }

    #[test]
    fn a_value_in_an_arc_is_a_type_of_its_own() {
        let states = States::default().with(Arc::new(1_u8));
        assert!(states.get::<Arc<u8>>().is_ok());
        assert!(states.get::<u8>().unwrap_err().is_retry());
    }
}
