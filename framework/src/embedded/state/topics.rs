//! A topic's settings, and the names that a broker keeps for itself.

use crate::protocol::{DEFAULT_TOPIC, PERM_READ, PERM_WRITE, SCHEDULE_TOPIC};

/// Apache's broker has no such limit, but here a request's number must not size a reply unchecked.
pub const MAX_QUEUES: u32 = 1024;

const PERM_INHERIT: i32 = 1;

/// How many queues a topic has on one broker, and what clients may do with them.
#[derive(Debug, Clone, Copy)]
pub struct Topic {
    pub read_queues: u32,
    pub write_queues: u32,
    pub permissions: i32,
    /// Producers keep each key on one broker.
    pub is_ordered: bool,
    /// Its cleanup policy is `COMPACTION`. No compaction ever runs here.
    pub is_compacted: bool,
    /// Only a proxy checks it.
    pub message_type: Option<&'static str>,
}

impl Topic {
    /// The settings of [`DEFAULT_TOPIC`].
    pub const TEMPLATE: Self =
        Self { permissions: PERM_READ | PERM_WRITE | PERM_INHERIT, ..Self::open(8) };

    /// A topic that can be read and written.
    pub const fn open(queues: u32) -> Self {
        Self {
            read_queues: queues,
            write_queues: queues,
            permissions: PERM_READ | PERM_WRITE,
            is_ordered: false,
            is_compacted: false,
            message_type: None,
        }
    }

    /// The topic that a send creates from this one, if this one is a template.
    pub fn inherited(&self, wanted_queues: u32) -> Option<Self> {
        let permissions = self.permissions & !PERM_INHERIT;
        (permissions != self.permissions)
            .then(|| Self { permissions, ..Self::open(wanted_queues.min(self.write_queues)) })
    }

    pub fn is_readable(&self) -> bool {
        self.permissions & PERM_READ != 0
    }

    pub fn is_writable(&self) -> bool {
        self.permissions & PERM_WRITE != 0
    }

    /// How many queues may hold messages.
    pub fn queues(&self) -> u32 {
        self.read_queues.max(self.write_queues)
    }
}

/// Whether the name belongs to the broker, so that nobody may create or resize it.
pub fn is_system_topic(name: &str) -> bool {
    [DEFAULT_TOPIC, SCHEDULE_TOPIC].contains(&name) || name.starts_with("rmq_sys_")
}
