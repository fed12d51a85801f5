//! Typed settings, their validation and the environment's overrides.

mod plan;

pub(crate) use plan::*;
