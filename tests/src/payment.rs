//! The messages of the `bookkeeper` program.

use rocketmq_actors::Outgoing;
use serde::{Deserialize, Serialize};

/// A payment, and also the event which says that it was booked.
///
/// The three lowest bits of its account choose its way, so eight accounts cover every combination.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Payment {
    /// No other payment has it.
    pub number: u32,
    /// The order key.
    pub account: u32,
    /// What it adds to the account's balance.
    pub amount: i64,
}

impl Payment {
    /// The message for the first group. Its tag names the handler.
    pub fn request(&self, topic: &str) -> Outgoing {
        self.message(topic).tag(self.booker())
    }

    /// The message for the second group. Its tag names the handler.
    pub fn event(&self, topic: &str) -> Outgoing {
        self.message(topic).tag(if self.account & 2 == 0 { "audit" } else { "audit_batch" })
    }

    /// The name of the first group's handler that takes it.
    pub fn booker(&self) -> &'static str {
        if self.account & 1 == 0 { "book" } else { "book_batch" }
    }

    /// Its `inbox_key`. Without one, the inbox knows each stored copy by its place.
    pub fn business_key(&self) -> Option<String> {
        (self.account & 4 != 0).then(|| self.number.to_string())
    }

    fn message(&self, topic: &str) -> Outgoing {
        Outgoing::json(topic, self).expect("plain numbers").order_key(self.account.to_string())
    }
}
