//! What the examples share: a cluster to run on, and a way to know when to stop.

use std::time::Duration;

use rocketmq_actors::embedded::Cluster;
use rocketmq_actors::{Admin, BoxError, Config, Producer};
use tokio::sync::watch;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// The cluster that `NAMESRV_ADDR` names, or else an embedded one that lives as long as this does.
pub struct Stage {
    /// The example's settings, pointed at the cluster.
    pub config: Config,
    /// Sends to the cluster.
    pub producer: Producer,
    embedded: Option<Cluster>,
}

impl Stage {
    /// Reads `settings` and creates `topics`. `RUST_LOG=info` shows the framework's log.
    pub async fn set(settings: &str, topics: &[&str]) -> Result<Self, BoxError> {
        Self::with(Config::from_toml_and_env(settings)?, topics).await
    }

    /// Like [`set`](Self::set), with settings that are read already.
    pub async fn with(mut config: Config, topics: &[impl AsRef<str>]) -> Result<Self, BoxError> {
        let shown = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty());
        let filter: Targets = shown.as_deref().unwrap_or("off").parse()?;
        let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        tracing_subscriber::registry().with(log).with(filter).init();

        let mut embedded = None;
        match std::env::var("NAMESRV_ADDR") {
            Ok(address) => println!("Using the cluster at {address:?}.\n"),
            Err(_) => {
                println!("Using an embedded broker. Set NAMESRV_ADDR to use a real one.\n");
                let cluster = embedded.insert(Cluster::start().await?);
                config = config.with_name_servers([cluster.name_server()]);
            }
        }
        let admin = Admin::connect(&config).await?;
        for topic in topics {
            admin.create_topic(topic.as_ref(), 4).await?;
        }
        Ok(Self { producer: Producer::connect(&config).await?, config, embedded })
    }

    /// Other settings, pointed at the same cluster.
    pub fn config_from(&self, settings: &str) -> Result<Config, BoxError> {
        let config = Config::from_toml(settings)?;
        Ok(match &self.embedded {
            Some(cluster) => config.with_name_servers([cluster.name_server()]),
            None => config,
        })
    }
}

/// Counts what the handlers have dealt with. A real service runs until it is told to stop.
#[derive(Clone, Default)]
pub struct Progress(watch::Sender<usize>);

impl Progress {
    /// Counts this many more.
    pub fn add(&self, count: usize) {
        self.0.send_modify(|total| *total += count);
    }

    /// Waits for the count, but no longer than a minute.
    pub async fn reach(&self, count: usize) -> Result<(), BoxError> {
        let mut changes = self.0.subscribe();
        let reached = changes.wait_for(|total| *total >= count);
        let reached = tokio::time::timeout(Duration::from_secs(60), reached).await;
        reached.map_err(|_| "messages are missing after a minute; RUST_LOG=info shows why")??;
        Ok(())
    }
}
