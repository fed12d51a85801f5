//! How do I consume inside an axum service, with health and metrics beside my own routes?
//!
//! Run it with `cargo run --example in_axum -p rocketmq-actors-services`.

mod visit;

use axum::Router;
use axum::routing::get;
use rocketmq_actors::{App, BoxError, Outgoing, State, consumer, handlers, http};
use rocketmq_actors_examples::{Progress, Stage};
use tokio::net::TcpListener;

const SETTINGS: &str = r#"groups.example_axum_mailer.handlers = ["welcome"]"#;

#[consumer(topic = "example_signups")]
async fn welcome(user: String, State(progress): State<Progress>) {
    println!("welcome, {user:?}");
    progress.add(1);
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let stage = Stage::set(SETTINGS, &["example_signups"]).await?;
    let progress = Progress::default();
    // Before the app starts, since it binds its metrics then.
    http::install_recorder();
    let app = App::new(stage.config.clone()).state(progress.clone()).handlers(handlers![welcome]);
    let app = app.start().await?;

    let routes = Router::new().route("/", get(async || "the shop")).merge(http::router(&app));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;

    // A service would wait for SIGTERM instead.
    let show = async {
        stage.producer.send(Outgoing::new("example_signups", "user-1")).await?;
        progress.reach(1).await?;
        let pages = [("/", "shop"), ("/readyz", "ok"), ("/metrics", "duration_seconds_count")];
        visit::visit(address, &pages).await
    };
    tokio::select! {
        served = axum::serve(listener, routes) => served?,
        shown = show => shown?,
    }
    // Without this, the process could end before the drain has committed.
    Ok(app.shutdown().await?)
}
