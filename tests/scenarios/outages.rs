//! Handlers whose calls all fail, and the breaker.
