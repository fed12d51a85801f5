//! What an operator asks a member about single messages, and what the member answers.
//!
//! These travel as JSON between releases, so their names must not change.

use serde::{Deserialize, Serialize};

use crate::MessageQueue;

/// A member treats a question or an order of any other version as an older member would.
pub const VERSION: u32 = 1;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Query {
    pub version: u32,
    /// Asks for the first messages in memory that have this id or key.
    pub wanted: Option<Wanted>,
    pub places: Vec<Place>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wanted {
    Id(String),
    Key(String),
}

/// A stored message.
#[derive(Debug, Serialize, Deserialize)]
pub struct Place {
    pub queue: MessageQueue,
    pub offset: u64,
    /// Its first topic and its properties, from which a member tells its handler and its lane.
    pub outline: Option<(String, String)>,
}

/// The answer of a queue's owner about one message.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sighting {
    pub queue: MessageQueue,
    pub offset: u64,
    pub id: String,
    pub fate: Fate,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fate {
    pub state: State,
    /// The number of the retry that runs or is next. The first attempt is 0.
    pub retry: u32,
    /// The last failure, or the reason of a dead letter.
    pub error: Option<String>,
    pub due_in_millis: Option<u64>,
    /// The id of the earlier message that its key waits for.
    pub behind: Option<String>,
    /// It has been ordered to be skipped, and its dead letter is not stored yet.
    pub is_skipping: bool,
    /// What else may have become of a message that counts as done.
    pub unless: Vec<String>,
    /// Why the state is what it is.
    pub cause: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    NotReached,
    /// It waits only for a call to be allowed.
    InLine,
    Running,
    /// For a retry, in a member's memory.
    Waiting,
    WaitingOnBroker,
    /// No handler of its queue's owner takes it, but one of another member does.
    ForAnotherMember,
    /// Its dead letter waits until the breaker has decided.
    GivingUp,
    HandingBack,
    Done,
    FilteredOut,
    Dead,
    Replayed,
    #[default]
    #[serde(other)]
    Unknown,
}

/// What an operator tells one member to do with one message, or with its queue.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Order {
    pub version: u32,
    pub member: String,
    pub queue: MessageQueue,
    pub offset: u64,
    pub id: String,
    pub action: Action,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Dead-letter it, for this reason.
    Skip(String),
    Retry,
    /// Move the queue to the offset, whichever message is there.
    Reset,
}

impl Wanted {
    pub fn matches(&self, message: &crate::Message) -> bool {
        match self {
            Self::Id(id) => message.id() == id,
            Self::Key(key) => message.keys().any(|it| it == key),
        }
    }
}

impl From<State> for Fate {
    fn from(state: State) -> Self {
        Self { state, ..Self::default() }
    }
}

impl Fate {
    /// That of a message which was below the offset before anyone who can be asked saw it.
    pub fn passed() -> Self {
        let unless = vec!["a reset or `start_from` passed over it".to_owned()];
        Self { unless, ..State::Done.into() }
    }

    /// Only the first unfinished message of a key can be skipped. Progress is stored as the place
    /// where each key goes on, so a later one would be handled after all by the queue's next owner.
    pub fn allows(&self, action: &Action) -> bool {
        match (self.state, action) {
            _ if self.behind.is_some() => false,
            (State::Waiting, _) => true,
            (
                State::InLine | State::Running | State::ForAnotherMember | State::GivingUp,
                Action::Skip(_),
            ) => true,
            _ => false,
        }
    }
}
