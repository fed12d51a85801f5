//! Settings inside a service's own file.
