//! The numbers of the requests that operators send.

pub const ALL_TOPIC_CONFIGS: i32 = 21;
pub const UPDATE_BROKER_CONFIG: i32 = 25;
pub const DELETE_GROUP: i32 = 207;
pub const DELETE_TOPIC: i32 = 215;
/// To the name server.
pub const DELETE_ROUTE: i32 = 216;
/// 5.x only.
pub const TOPIC_CONFIG: i32 = 351;
