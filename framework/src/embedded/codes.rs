//! The numbers of the operators' requests that this crate's client never sends.

pub const UPDATE_BROKER_CONFIG: i32 = 25;
pub const DELETE_GROUP: i32 = 207;
pub const DELETE_TOPIC: i32 = 215;
/// To the name server.
pub const DELETE_ROUTE: i32 = 216;
