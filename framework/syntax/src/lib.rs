//! Names and filter expressions, shared by `rocketmq-actors` and its macros so that the compiler
//! and the configuration reader accept the same text.

mod tags;

pub use tags::TagExpression;
