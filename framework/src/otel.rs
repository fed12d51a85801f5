//! Spans in OpenTelemetry's messaging conventions, and the W3C trace context in properties.

#[cfg(feature = "otel")]
mod spans;

use tracing::Level;
use tracing::level_filters::LevelFilter;

#[cfg(feature = "otel")]
pub(crate) use spans::{carry_on, finish, finish_send, process, send};
#[cfg(not(feature = "otel"))]
pub(crate) use without::{carry_on, finish, finish_send, process, send};

/// Whether [`process`] can give a span at all. One that is disabled is not free either, since
/// `tracing` evaluates its fields as soon as any crate turns on its feature `log`.
#[inline(always)]
pub(crate) fn may_trace_calls() -> bool {
    let level = if cfg!(feature = "otel") { Level::INFO } else { Level::DEBUG };
    level <= LevelFilter::current()
}

#[cfg(not(feature = "otel"))]
mod without {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use tracing::Span;

    use crate::outcome::Verdicts;
    use crate::protocol::Namespace;
    use crate::{Message, Receipt, SendError};

    /// At debug level, since an enabled span costs several times the dispatch itself.
    pub fn process(group: &str, handler: &str, messages: &[Message]) -> Span {
        let Some(first) = messages.first() else { return Span::none() };
        tracing::debug_span!(
            "process",
            group,
            handler,
            topic = first.topic(),
            broker = first.queue().broker(),
            queue = first.queue().id(),
            offset = first.offset(),
            messages = messages.len(),
        )
    }

    pub fn finish(_: &Span, _: &Verdicts) {}

    pub fn finish_send(
        _: &Span,
        _: &Result<Receipt, SendError>,
        _: impl FnOnce(&str) -> Option<Arc<str>>,
    ) {
    }

    pub fn send(_: &str, _: &Namespace, _: &mut BTreeMap<String, String>) -> Span {
        Span::none()
    }

    pub fn carry_on(_: &mut BTreeMap<String, String>) {}
}
