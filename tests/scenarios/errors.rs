//! Errors that code can inspect.
