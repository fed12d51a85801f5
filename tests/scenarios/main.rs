//! The framework's promises, checked from outside. Each module is a theme.
//!
//! They run on the embedded broker, or on the cluster that `RMQA_TEST_NAME_SERVER` names.

mod allocation;
mod batches;
mod beside_java;
mod broadcasting;
mod connections;
mod decoding;
mod flow;
mod flow_control;
mod handover;
mod java;
mod metrics;
mod middleware;
mod offset_file;
mod offset_store;
mod offsets;
mod ordering;
mod peers;
mod producing;
mod resets;
mod retries;
mod routing;
mod same_as_java;
mod scaling;
mod starting;
mod stopping;
