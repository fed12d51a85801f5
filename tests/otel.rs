//! Spans and trace context. It is a program of its own, since it needs the process's subscriber.

use harness::{Fixture, Journal, Recorder, stop};
use opentelemetry::trace::{SpanKind, Status, TracerProvider};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use rocketmq_actors::{Outcome, Outgoing, Producer};
use rocketmq_actors_sqlx::Database;
use tracing::Instrument;
use tracing_subscriber::prelude::*;

#[derive(Debug)]
struct Capture(Journal<SpanData>);

impl SpanExporter for Capture {
    async fn export(&self, spans: Vec<SpanData>) -> OTelSdkResult {
        spans.into_iter().for_each(|span| self.0.push(span));
        Ok(())
    }
}

fn attribute(span: &SpanData, name: &str) -> String {
    let found = span.attributes.iter().find(|it| it.key.as_str() == name);
    found.map(|it| it.value.to_string()).unwrap_or_default()
}

#[tokio::test]
async fn a_handlers_span_continues_the_senders_trace_and_a_batch_links_to_each() {
    let spans = Journal::default();
    let provider =
        SdkTracerProvider::builder().with_simple_exporter(Capture(spans.clone())).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    tracing_subscriber::registry().with(layer).init();

    let fixture = Fixture::new(1).await;
    let seen = Recorder::with(async |it| {
        if it.body == "flaky" && it.attempt == 1 { Outcome::Retry } else { Outcome::Done }
    });
    let settings = "group.handlers = ['record', 'record_batch']
        handlers.record = { tag = 'one', retry.backoff = '1s' }
        handlers.record_batch = { tag = 'many', batch = { size = 2, wait = '1h' } }";
    let (app, producer) = (fixture.start(&seen, settings).await, fixture.producer().await);
    let sending = async {
        producer.send_batch(vec![Outgoing::new(&fixture.topic, "x").tag("many"); 2]).await.unwrap();
        producer.send(Outgoing::new(&fixture.topic, "flaky").tag("one").key("7")).await.unwrap()
    };
    let receipt = sending.instrument(tracing::info_span!("checkout")).await;
    let is_call = |span: &SpanData| span.span_kind == SpanKind::Consumer;
    spans.until("three calls", |all| all.iter().filter(|span| is_call(span)).count() == 3).await;
    stop(app).await;

    let checkout = spans.find("checkout", |span| span.name == "checkout").await;
    let send = spans.find("the send", |span| span.span_kind == SpanKind::Producer).await;
    assert_eq!(
        (&*send.name, send.parent_span_id),
        (&*format!("send {}", fixture.topic), checkout.span_context.span_id())
    );
    let calls =
        spans.matching(|span| is_call(span) && span.parent_span_id == send.span_context.span_id());
    assert_eq!(
        Vec::from_iter(calls.iter().map(|it| it.status.clone())),
        [Status::error("retry"), Status::Unset]
    );
    assert_eq!(calls[1].name, format!("process {}", fixture.topic));
    for (name, value) in [
        ("messaging.system", "rocketmq"),
        ("messaging.operation.type", "process"),
        ("messaging.destination.name", &fixture.topic),
        ("messaging.consumer.group.name", &fixture.group),
        ("messaging.message.id", receipt.id()),
        ("messaging.rocketmq.message.tag", "one"),
    ] {
        assert_eq!(attribute(&calls[1], name), value);
    }
    for span in [&send, &calls[1]] {
        let server = ["server.address", "server.port"].map(|name| attribute(span, name)).join(":");
        assert_eq!(server, fixture.referee.servers[harness::BROKER_A]);
        assert!(span.attributes.iter().any(|it| it.key.as_str() == "messaging.rocketmq.namespace"));
    }
    let in_shop = Producer::connect(&fixture.config("client.namespace = 'shop'")).await.unwrap();
    in_shop.send(Outgoing::new("orders", "")).await.unwrap_err();
    let failed = spans.find("the failed send", |span| span.name == "send orders").await;
    let attributes =
        ["error.type", "messaging.rocketmq.namespace"].map(|it| attribute(&failed, it));
    assert_eq!(
        (attributes, failed.status),
        (["invalid".into(), "shop".into()], Status::error("invalid"))
    );
    let batch = spans
        .find("the batch", |span| attribute(span, "messaging.batch.message_count") == "2")
        .await;
    let linked = Vec::from_iter(batch.links.iter().map(|link| link.span_context.span_id()));
    assert_eq!(linked, [checkout.span_context.span_id(); 2]);
    an_outbox_carries_the_context_of_the_publish(&spans).await;
}

async fn an_outbox_carries_the_context_of_the_publish(spans: &Journal<SpanData>) {
    let fixture = Fixture::new(1).await;
    let pool = sqlx::SqlitePool::connect("sqlite::memory:").await.unwrap();
    let database = Database::new(pool).await.unwrap();
    let app = harness::start(database.attach(fixture.app(&Recorder::default(), ""))).await;
    let message = Outgoing::new(&fixture.topic, "x");
    let publishing = database.transaction(async |mut tx| tx.publish(message).await);
    let id = publishing.instrument(tracing::info_span!("route")).await.unwrap();
    let call = spans.find("its call", |it| attribute(it, "messaging.message.id") == id).await;
    stop(app).await;
    let route = spans.find("the route", |span| span.name == "route").await;
    assert_eq!(call.parent_span_id, route.span_context.span_id());
}
