//! How do I consume inside an actix-web service, with health and metrics beside my own routes?
//!
//! Run it with `cargo run --example in_actix_web -p rocketmq-actors-services`.

mod visit;

use actix_web::web::Data;
use actix_web::{HttpResponse, HttpServer, get};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use rocketmq_actors::{App, AppHandle, BoxError, Outgoing, State, consumer, handlers};
use rocketmq_actors_examples::{Progress, Stage};

const SETTINGS: &str = r#"groups.example_actix_mailer.handlers = ["welcome"]"#;

// Handlers run on the runtime that starts the app, which under actix-web has one thread.
// `App::runtime` gives them another.
#[consumer(topic = "example_signups")]
async fn welcome(user: String, State(progress): State<Progress>) {
    println!("welcome, {user:?}");
    progress.add(1);
}

#[get("/readyz")]
async fn readiness(app: Data<AppHandle>) -> HttpResponse {
    let status = app.status().await;
    if status.ready {
        return HttpResponse::Ok().body("ok");
    }
    HttpResponse::ServiceUnavailable().body(status.problems.join("\n"))
}

#[get("/metrics")]
async fn scrape(recorder: Data<PrometheusHandle>) -> String {
    recorder.render()
}

#[actix_web::main]
async fn main() -> Result<(), BoxError> {
    let stage = Stage::set(SETTINGS, &["example_signups"]).await?;
    let progress = Progress::default();
    // Before the app starts, since it binds its metrics then. It keeps samples until a scrape.
    let recorder = Data::new(PrometheusBuilder::new().install_recorder()?);
    let app = App::new(stage.config.clone()).state(progress.clone()).handlers(handlers![welcome]);
    let app = app.start().await?;

    let handle = Data::new(app.clone());
    let server = HttpServer::new(move || {
        let site = actix_web::App::new().app_data(handle.clone()).app_data(recorder.clone());
        site.service(readiness).service(scrape)
    });
    let server = server.bind("127.0.0.1:0")?;
    let address = server.addrs()[0];

    // A service would only await the server, which ends at SIGTERM.
    let show = async {
        stage.producer.send(Outgoing::new("example_signups", "user-1")).await?;
        progress.reach(1).await?;
        visit::visit(address, &[("/readyz", "ok"), ("/metrics", "duration_seconds_count")]).await
    };
    tokio::select! {
        served = server.run() => served?,
        shown = show => shown?,
    }
    // Without this, the process could end before the drain has committed.
    Ok(app.shutdown().await?)
}
