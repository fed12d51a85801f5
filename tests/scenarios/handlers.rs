//! Closures, methods and extractors.
