//! How do I serve many tenants in one app? They come from the service's own YAML file, and each
//! gets two methods as its handlers. One middleware gives a call its span, tenant and timeout.
//!
//! Run it with `cargo run --example tenants -p rocketmq-actors-services`.

use std::sync::Arc;
use std::time::Duration;

use rocketmq_actors::middleware::Next;
use rocketmq_actors::{App, BoxError, Config, Extension, Json, Message, Outgoing};
use rocketmq_actors::{consumer, handlers};
use rocketmq_actors_examples::{Progress, Stage};
use tracing::{Instrument, info_span};

#[derive(serde::Deserialize)]
struct Settings {
    tenants: Vec<Tenant>,
    rocketmq: Config,
}

#[derive(Clone, serde::Deserialize)]
struct Tenant {
    name: String,
    topic: String,
    timeout_ms: u64,
}

struct Billing {
    progress: Progress,
}

impl Billing {
    #[consumer(topic = "orders", tag = "paid")]
    async fn bill(&self, Json(order): Json<u64>, tenant: Extension<Tenant>, message: Message) {
        if message.attempt() == 1 {
            // The bank is slow at first, and too slow for one of the tenants.
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        println!("{} bills order {order} at attempt {}", tenant.name, message.attempt());
        self.progress.add(1);
    }

    #[consumer(topic = "orders", tag = "cancelled")]
    async fn refund(&self, Json(order): Json<u64>, tenant: Extension<Tenant>) {
        println!("{} refunds order {order}", tenant.name);
        self.progress.add(1);
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let file =
        config::File::with_name(concat!(env!("CARGO_MANIFEST_DIR"), "/tenants/service.yaml"));
    let Settings { tenants, rocketmq } =
        config::Config::builder().add_source(file).build()?.try_deserialize()?;
    let topics = Vec::from_iter(tenants.iter().map(|tenant| tenant.topic.clone()));
    let stage = Stage::with(rocketmq, &topics).await?;

    let billing = Arc::new(Billing { progress: Progress::default() });
    let mut app = App::new(stage.config.clone());
    for tenant in &tenants {
        app = app.handlers(handlers![billing.bill, billing.refund].into_iter().map(|handler| {
            let name = format!("{}-{}", handler.name(), tenant.name);
            handler.named(name).topic(&tenant.topic)
        }));
    }
    let app = app.middleware(move |message: Message, mut next: Next| {
        let tenant = tenants.iter().find(|tenant| tenant.topic == message.topic()).cloned();
        async move {
            let tenant = tenant.ok_or("no tenant has this topic")?;
            let span = info_span!("tenant", name = tenant.name);
            let timeout = Duration::from_millis(tenant.timeout_ms);
            next.insert(tenant);
            Ok::<_, BoxError>(tokio::time::timeout(timeout, next.run()).instrument(span).await?)
        }
    });
    let app = app.start().await?;

    for topic in &topics {
        stage.producer.send(Outgoing::json(topic, &1)?.tag("paid")).await?;
        stage.producer.send(Outgoing::json(topic, &2)?.tag("cancelled")).await?;
    }
    billing.progress.reach(2 * topics.len()).await?;
    Ok(app.shutdown().await?)
}
