//! The framework's promises, checked from outside. Each module is a theme.
//!
//! They run on the embedded broker, or on the cluster that `RMQA_TEST_NAME_SERVER` names.

mod producing;
