//! Order keys that code computes.
