//! The framework's promises, checked from outside. Each module is a theme.
//!
//! They run on the embedded broker, or on the cluster that `RMQA_TEST_NAME_SERVER` names.

mod allocation;
mod batches;
mod beside_java;
mod broadcasting;
mod command;
mod connecting;
mod connections;
mod control;
mod decoding;
mod discovery;
mod filters;
mod flow;
mod flow_control;
mod handover;
mod health;
mod http;
mod java;
mod kit;
mod lost_logs;
mod metrics;
mod middleware;
mod name_servers;
mod offset_file;
mod offset_store;
mod offsets;
mod old_brokers;
mod on_call;
mod ordering;
mod peers;
mod producing;
mod pulling;
mod reload;
mod resets;
mod retries;
mod retry_copies;
mod routing;
mod same_as_java;
mod scaling;
mod sql_like_the_broker;
mod starting;
mod stopping;
mod streams;
mod subscriptions;
mod tools;
