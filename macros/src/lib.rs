//! The `#[consumer]` attribute and `handlers![..]`. Use them through `rocketmq-actors`, which
//! re-exports both.

mod attribute;
mod declare;
mod expand;
mod list;
mod signature;

use proc_macro::TokenStream;

/// Makes an `async fn`, or a method that takes `&self` or `self: Arc<Self>`, a message handler, to be
/// listed in [`handlers!`].
///
/// | Key | Meaning |
/// |---|---|
/// | `topic = "orders"` | The topic to consume. Required. It may also be a constant, or a list such as `["orders", REFUNDS]`. |
/// | `tag = "created \|\| paid"` | The tags to take. The default, `"*"`, takes every message. |
/// | `sql = "region = 'eu' AND total > 100"` | An SQL92 condition on the properties, which a message must meet too. |
/// | `timeout = "30s"` | How long a call may run before it is cancelled and retried. |
/// | `retry(attempts = 5, backoff = "1s", max_backoff = "1m")` | How many deliveries a message gets, and the delay that doubles between them. |
/// | `breaker(failure_rate = 0.9, min_calls = 20, patience = "15m")` | When the circuit breaker opens, and for how long it spends no attempts. `breaker = false` turns it off. |
/// | `on_undecodable = "retry"` | What happens if an argument cannot be made: `"dead_letter"`, or in an ordered group `"retry"`, is the default. |
/// | `batch(size = 500, bytes = "4MiB", wait = "200ms")` | When a `Batch` argument is full. |
///
/// The configuration file can override each of them under `[handlers.<name of the function>]`.
///
/// Each argument implements `FromMessage` or `AsyncFromMessage`, except that a batch handler takes
/// one `Batch<T>` and any number of `State<T>` and `Extension<T>`. The function returns `()`,
/// `Outcome` or, for a batch, `Vec<Outcome>`, or a `Result` of one of these whose error is `Display`.
///
/// A test can call the function and await it, as if it had no attribute.
#[proc_macro_attribute]
pub fn consumer(attribute: TokenStream, item: TokenStream) -> TokenStream {
    expand::consumer(attribute.into(), item.into()).into()
}

/// Lists functions marked [`#[consumer]`](macro@consumer) as a `Vec<Handler>`, for `App::handlers`.
///
/// Each entry is a name, a path, or a method of a service that is in an `Arc`:
/// `handlers![bill, refunds::refund, ledger.book]`. An entry may have a `#[cfg(..)]`.
#[proc_macro]
pub fn handlers(paths: TokenStream) -> TokenStream {
    list::handlers(paths.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}
