//! Fetches the list of name servers from the URL that the user has given.

use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};
use ureq::Agent;

use super::Client;
use super::error::{Failure, RequestError};
use crate::config::{Discovery, parse_name_servers};

/// The pause between fetches while the URL or every name server fails.
const URGENT: Duration = Duration::from_secs(2);
const LONGEST_REPLY: u64 = 64 * 1024;

impl Client {
    /// Fetches the list, and keeps it fresh. A failure counts only without `name_servers`.
    pub(super) async fn start_discovery(&self) -> Result<(), RequestError> {
        let Some(discovery) = self.plan().discovery.clone() else { return Ok(()) };
        match self.discover(&discovery).await {
            Err(error) if self.name_servers().is_empty() => return Err(error),
            Err(error) => tracing::warn!(%error, "starting with `client.name_servers`"),
            Ok(()) => {}
        }
        self.spawn(self.weak().keep_discovering(discovery));
        Ok(())
    }

    async fn keep_discovering(self, discovery: Discovery) {
        let (mut fetched, mut was_failing) = (Instant::now(), false);
        loop {
            sleep(URGENT.min(discovery.interval)).await;
            let is_lost = self.state().name_servers_lost.is_some();
            if is_lost || fetched.elapsed() >= discovery.interval {
                let failure = self.discover(&discovery).await.err();
                if let Some(error) = failure.as_ref().filter(|_| !was_failing) {
                    tracing::warn!(%error, "going on with the last known name servers");
                }
                (fetched, was_failing) = (Instant::now(), failure.is_some());
            }
        }
    }

    async fn discover(&self, discovery: &Discovery) -> Result<(), RequestError> {
        let (url, patience) = (discovery.url.clone(), self.plan().request_timeout);
        let fetched = spawn_blocking(move || fetch(url.expose(), patience)).await;
        let servers = (fetched.map_err(|error| error.to_string()).flatten())
            .map_err(|cause| RequestError::new(Failure::Discovery(cause)))?;
        if *self.name_servers() != servers {
            tracing::info!(?servers, "found the name servers");
            self.state().name_servers = servers.into();
        }
        Ok(())
    }
}

fn fetch(url: &str, patience: Duration) -> Result<Vec<String>, String> {
    // Like the name servers themselves, their list is reached without a proxy.
    let config = Agent::config_builder().timeout_global(Some(patience)).proxy(None);
    #[cfg(feature = "tls")]
    let config = config.tls_config(system_trust());
    let reply = Agent::from(config.build()).get(url).call();
    let text = reply.and_then(|reply| {
        reply.into_body().into_with_config().limit(LONGEST_REPLY).read_to_string()
    });
    let text = text.map_err(|error| match error {
        // It would quote the URL, which may hold a secret.
        ureq::Error::BadUri(_) => "it is not a valid URL".to_owned(),
        other => other.to_string(),
    })?;
    let first = text.trim_start_matches('\u{feff}').trim().lines().next().unwrap_or_default();
    parse_name_servers(first)
        .map_err(|_| "its first line is not a list such as `a:9876;b:9876`".to_owned())
}

#[cfg(feature = "tls")]
fn system_trust() -> ureq::tls::TlsConfig {
    use ureq::tls::{Certificate, TlsConfig};
    let found = rustls_native_certs::load_native_certs().certs;
    let roots = found.iter().map(|der| Certificate::from_der(der).to_owned());
    let config = TlsConfig::builder().root_certs(roots.into());
    config.unversioned_rustls_crypto_provider(crate::config::Tls::provider()).build()
}
