//! The spans with the feature `otel`. Attributes bypass `tracing`, so that log lines stay short.

use std::collections::BTreeMap;
use std::sync::Arc;

use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry::trace::{Status, TraceContextExt};
use opentelemetry::{Context, StringValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::outcome::{Outcome, Verdict, Verdicts};
use crate::protocol::Namespace;
use crate::{Message, Receipt, SendError};

/// The span of one handler call: a child of its message's, or linked to those of its batch.
pub fn process(group: &str, handler: &str, messages: &[Message]) -> Span {
    let Some(first) = messages.first() else { return Span::none() };
    let span = tracing::info_span!(
        parent: None,
        "process",
        otel.name = format!("process {}", first.topic()),
        otel.kind = "consumer",
        group,
        handler,
        offset = first.offset(),
    );
    if span.is_disabled() {
        return span;
    }
    let context_of = |message| {
        TraceContextPropagator::new().extract_with_context(&Context::new(), &Carrier(message))
    };
    if let [only] = messages {
        // It fails only where no layer exports spans.
        let _ = span.set_parent(context_of(only));
        span.set_attribute("messaging.message.id", only.id().to_owned());
        span.set_attribute("messaging.message.body.size", only.body().len() as i64);
        span.set_attribute("messaging.destination.partition.id", only.queue().id().to_string());
        let keys: Vec<StringValue> = only.keys().map(|key| key.to_owned().into()).collect();
        if !keys.is_empty() {
            span.set_attribute("messaging.rocketmq.message.keys", Value::Array(keys.into()));
        }
        if let Some(tag) = only.tag() {
            span.set_attribute("messaging.rocketmq.message.tag", tag.to_owned());
        }
    } else {
        messages.iter().for_each(|it| span.add_link(context_of(it).span().span_context().clone()));
        span.set_attribute("messaging.batch.message_count", messages.len() as i64);
    }
    describe(&span, "process", first.topic(), first.namespace());
    set_server(&span, &first.store_host().to_string());
    span.set_attribute("messaging.consumer.group.name", first.without_namespace(group).to_owned());
    span
}

/// Marks the span of a call in which any message failed.
pub fn finish(span: &Span, verdicts: &Verdicts) {
    let kind = |verdict: &Verdict| match verdict.cause() {
        Verdict::Returned(Outcome::Done) | Verdict::Shed => None,
        Verdict::Returned(Outcome::DeadLetter(_)) => Some("dead_letter"),
        Verdict::Returned(_) => Some("retry"),
        Verdict::Failed(_) | Verdict::Delayed(..) => Some("error"),
        Verdict::Panicked(_) => Some("panic"),
        Verdict::TimedOut(_) => Some("timeout"),
        Verdict::Undecodable(_) | Verdict::Damaged(_) => Some("undecodable"),
        Verdict::Interrupted => Some("cancelled"),
    };
    if let Some(kind) = verdicts.as_slice().iter().find_map(kind) {
        span.set_attribute("error.type", kind);
        span.set_status(Status::error(kind));
    }
}

/// The span of one send, which the message's properties name from now on.
pub fn send(topic: &str, namespace: &Namespace, properties: &mut BTreeMap<String, String>) -> Span {
    let topic = namespace.unwrap(topic);
    let name = format!("send {}", topic.escape_debug());
    let span = tracing::info_span!("send", otel.name = name, otel.kind = "producer");
    describe(&span, "send", topic, namespace.name());
    span.in_scope(|| carry_on(properties));
    span
}

/// Adds how the send has ended. `master` gives the address of a broker.
pub fn finish_send(
    span: &Span,
    result: &Result<Receipt, SendError>,
    master: impl FnOnce(&str) -> Option<Arc<str>>,
) {
    if span.is_disabled() {
        return;
    }
    if let Ok(receipt) | Err(SendError::NotDurable(receipt)) = result {
        span.set_attribute("messaging.message.id", receipt.id().to_owned());
        span.set_attribute("messaging.destination.partition.id", receipt.queue().id().to_string());
        master(receipt.queue().broker()).inspect(|address| set_server(span, address));
    }
    let Err(error) = result else { return };
    error.request_error().and_then(|it| it.server()).inspect(|address| set_server(span, address));
    let kind = match error {
        SendError::Invalid(_) => "invalid",
        SendError::NoQueue(_) => "no_queue",
        SendError::NotDurable(_) => "not_durable",
        _ if error.is_timeout() => "timeout",
        _ if error.is_unreachable() => "unreachable",
        _ if error.is_denied() => "denied",
        _ if error.is_busy() => "busy",
        _ => "refused",
    };
    span.set_attribute("error.type", kind);
    span.set_status(Status::error(kind));
}

fn set_server(span: &Span, address: &str) {
    let Some((host, port)) = address.rsplit_once(':') else { return };
    span.set_attribute("server.address", host.trim_matches(['[', ']']).to_owned());
    port.parse::<i64>().into_iter().for_each(|port| span.set_attribute("server.port", port));
}

/// Names the current span in the properties, unless the user has named one.
pub fn carry_on(properties: &mut BTreeMap<String, String>) {
    if !properties.contains_key("traceparent") {
        let context = Span::current().context();
        let context = if context.has_active_span() { context } else { Context::current() };
        TraceContextPropagator::new().inject_context(&context, &mut Properties(properties));
    }
}

fn describe(span: &Span, operation: &'static str, topic: &str, namespace: Option<&str>) {
    span.set_attribute("messaging.rocketmq.namespace", namespace.unwrap_or_default().to_owned());
    span.set_attribute("messaging.system", "rocketmq");
    span.set_attribute("messaging.operation.name", operation);
    span.set_attribute("messaging.operation.type", operation);
    span.set_attribute("messaging.destination.name", topic.to_owned());
}

struct Carrier<'a>(&'a Message);

impl Extractor for Carrier<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.property(name)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.properties().map(|(name, _)| name).collect()
    }
}

struct Properties<'a>(&'a mut BTreeMap<String, String>);

impl Injector for Properties<'_> {
    fn set(&mut self, name: &str, value: String) {
        if !value.is_empty() {
            self.0.insert(name.to_owned(), value);
        }
    }
}
