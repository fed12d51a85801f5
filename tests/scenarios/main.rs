//! The framework's promises, checked from outside. Each module is a theme.
//!
//! They run on the embedded broker, or on the cluster that `RMQA_TEST_NAME_SERVER` names.

mod batches;
mod connections;
mod decoding;
mod flow;
mod java;
mod metrics;
mod offsets;
mod peers;
mod producing;
mod retries;
mod routing;
mod starting;
mod stopping;
