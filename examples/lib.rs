//! What the examples share: a cluster to run on.

use rocketmq_actors::embedded::Cluster;
use rocketmq_actors::{Admin, BoxError, Config, Producer};
use tracing_subscriber::EnvFilter;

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
        let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "off".into());
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();

        let mut config = Config::from_toml(settings)?;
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
            admin.create_topic(topic, 4).await?;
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

/// Compiles and runs the code in the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;

    #[doc = include_str!("../docs/allocation.md")]
    struct Allocation;

    #[doc = include_str!("../docs/filters.md")]
    struct Filters;

    #[doc = include_str!("../docs/pull-mode.md")]
    struct PullMode;

    #[doc = include_str!("../docs/handlers.md")]
    struct Handlers;

    #[doc = include_str!("../docs/middleware.md")]
    struct Middleware;

    #[doc = include_str!("../docs/offsets.md")]
    struct Offsets;

    #[doc = include_str!("../docs/producer.md")]
    struct Producer;

    #[doc = include_str!("../docs/testing.md")]
    struct Testing;
}
