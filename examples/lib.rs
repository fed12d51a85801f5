//! What the examples share.

/// Compiles and runs the code in the manual.
#[cfg(doctest)]
#[doc = include_str!("../docs/handlers.md")]
struct HandlersPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/producer.md")]
struct ProducerPage;
