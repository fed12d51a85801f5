//! Health, status and metrics over HTTP. It changes nothing, and shows no bodies or secrets.
//!
//! It needs the cargo feature `http`.
//!
//! Set `app.http` in the file to have the app serve it, or mount [`router`] in your own service.
//!
//! ```no_run
//! # async fn example(app: rocketmq_actors::App) -> Result<(), rocketmq_actors::BoxError> {
//! rocketmq_actors::http::install_recorder();
//! let handle = app.start().await?;
//! let routes = rocketmq_actors::http::router(&handle);
//! let service: axum::Router = axum::Router::new().nest("/consumer", routes);
//! # Ok(()) }
//! ```

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::OnceLock;
use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use super::{AppHandle, StartError};
use crate::Status;

const BUCKETS: [f64; 13] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 900.0];
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A process has one recorder. `None` if that is someone else's.
static RECORDER: OnceLock<Option<PrometheusHandle>> = OnceLock::new();

/// Installs the process's [`metrics`] recorder, whose series [`router`] serves. Call it before the
/// app starts; `app.http` does so by itself.
///
/// It returns false if the process has another recorder. Use [`router_with_metrics`] then.
pub fn install_recorder() -> bool {
    RECORDER
        .get_or_init(|| {
            let durations = Matcher::Prefix("rocketmq_".to_owned());
            let builder = PrometheusBuilder::new().set_buckets_for_metric(durations, &BUCKETS);
            let recorder = builder.and_then(PrometheusBuilder::install_recorder).ok()?;
            // Samples pile up until they are folded into their buckets, scraped or not.
            let kept = recorder.clone();
            std::thread::spawn(move || {
                loop {
                    std::thread::sleep(UPKEEP_INTERVAL);
                    kept.run_upkeep();
                }
            });
            Some(recorder)
        })
        .is_some()
}

/// `GET` routes for `/livez`, `/readyz`, `/status` and `/metrics`. They keep no app running.
pub fn router<S: Clone + Send + Sync + 'static>(handle: &AppHandle) -> Router<S> {
    routes(handle, || Some(RECORDER.get()?.as_ref()?.render()))
}

/// Like [`router`], with `/metrics` from a recorder of your own, in Prometheus' text format.
pub fn router_with_metrics<S: Clone + Send + Sync + 'static>(
    handle: &AppHandle,
    render: impl Fn() -> String + Clone + Send + Sync + 'static,
) -> Router<S> {
    routes(handle, move || Some(render()))
}

fn routes<S: Clone + Send + Sync + 'static>(
    handle: &AppHandle,
    render: impl Fn() -> Option<String> + Clone + Send + Sync + 'static,
) -> Router<S> {
    let with_status = |respond: fn(Status) -> Response| {
        let handle = handle.observer();
        get(move || async move { respond(handle.status().await) })
    };
    let metrics = move || async move {
        match tokio::task::spawn_blocking(render).await {
            Ok(Some(text)) => {
                ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response()
            }
            _ => (StatusCode::NOT_FOUND, "no recorder: see `http::install_recorder`\n")
                .into_response(),
        }
    };
    Router::new()
        .route("/livez", with_status(|status| verdict(status.live, &status)))
        .route("/readyz", with_status(|status| verdict(status.ready, &status)))
        .route("/status", with_status(|status| Json(status).into_response()))
        .route("/metrics", get(metrics))
}

fn verdict(healthy: bool, status: &Status) -> Response {
    let (code, mut text) = if healthy {
        (StatusCode::OK, "ok\n".to_owned())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, status.problems.join("\n") + "\n")
    };
    let of_groups = status.groups.iter().flat_map(|group| {
        group.warnings.iter().map(|warning| format!("group {}: {warning}", group.name))
    });
    text.extend(
        status.warnings.iter().cloned().chain(of_groups).map(|it| format!("warning: {it}\n")),
    );
    (code, text).into_response()
}

/// The server of `app.http`, bound before the app starts so that a taken port stops the start.
pub(super) struct Server {
    listener: TcpListener,
    address: SocketAddr,
}

impl Server {
    pub fn bind(address: SocketAddr) -> Result<Self, StartError> {
        if !install_recorder() {
            tracing::warn!("the process has a metrics recorder of its own, so /metrics is empty");
        }
        let bound = TcpListener::bind(address).and_then(|listener| {
            listener.set_nonblocking(true)?;
            Ok(Self { address: listener.local_addr()?, listener })
        });
        bound.map_err(|error| {
            let text =
                format!("cannot listen on {address} ({error}); give `app.http` another address");
            StartError::System(io::Error::new(error.kind(), text))
        })
    }

    /// It runs on the actors' thread, so that it answers while handlers block theirs.
    pub fn serve_for(mut handle: AppHandle, server: Self) -> AppHandle {
        let Self { listener, address } = server;
        let router = router(&handle);
        drop(handle.ask(async move |_| {
            tracing::info!(%address, "serving health, status and metrics");
            let served =
                async { axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await };
            if let Err::<(), io::Error>(error) = served.await {
                tracing::error!(%error, "cannot serve HTTP");
            }
            Ok(())
        }));
        handle.http_address = Some(address);
        handle
    }
}
