//! Compiles and runs the code in the manual.

#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;

    #[doc = include_str!("../../docs/allocation.md")]
    struct Allocation;

    #[doc = include_str!("../../docs/configuration.md")]
    struct Configuration;

    #[doc = include_str!("../../docs/embedded-broker.md")]
    struct EmbeddedBroker;

    #[doc = include_str!("../../docs/errors.md")]
    struct Errors;

    #[doc = include_str!("../../docs/filters.md")]
    struct Filters;

    #[doc = include_str!("../../docs/getting-started.md")]
    struct GettingStarted;

    #[doc = include_str!("../../docs/handlers.md")]
    struct Handlers;

    #[doc = include_str!("../../docs/middleware.md")]
    struct Middleware;

    #[doc = include_str!("../../docs/offsets.md")]
    struct Offsets;

    #[doc = include_str!("../../docs/ordering.md")]
    struct Ordering;

    #[doc = include_str!("../../docs/producer.md")]
    struct Producer;

    #[doc = include_str!("../../docs/pull-mode.md")]
    struct PullMode;

    #[doc = include_str!("../../docs/replies.md")]
    struct Replies;

    #[doc = include_str!("../../docs/testing.md")]
    struct Testing;

    #[doc = include_str!("../../docs/timers.md")]
    struct Timers;

    #[doc = include_str!("../../docs/transactions.md")]
    struct Transactions;
}

#[test]
fn every_page_with_rust_code_is_compiled() {
    for page in std::fs::read_dir("../../docs").unwrap().map(|entry| entry.unwrap().path()) {
        let has_code =
            page.is_file() && std::fs::read_to_string(&page).unwrap().contains("```rust");
        let name = format!("docs/{}", page.file_name().unwrap().display());
        let sources = [include_str!("lib.rs"), include_str!("../../framework/sqlx/src/lib.rs")];
        assert!(!has_code || sources.concat().contains(&name), "add {name} to `manual`");
    }
}
