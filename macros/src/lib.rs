//! The `#[consumer]` attribute.
