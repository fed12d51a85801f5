//! Scenarios that each start an Apache cluster of their own, of the version `RMQA_TEST_VERSION`.

mod access;
mod crash;
mod permissions;
mod replica;
mod retries;
mod tls;
mod version_5;
