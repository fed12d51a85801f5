//! `rmqa dev`.

use std::net::Ipv4Addr;

use serde_json::json;

use super::output::Output;
use super::{Done, Usage};
use crate::BoxError;
use crate::embedded::{Cluster, ClusterError};

#[derive(clap::Args)]
pub(super) struct Dev {
    /// The name server's port on 127.0.0.1. With 0 it takes a free one
    #[arg(long, default_value_t = 9876)]
    port: u16,
    /// How many brokers to run
    #[arg(long, default_value_t = 1)]
    brokers: usize,
    /// A topic to create
    #[arg(long)]
    topic: Vec<String>,
    /// How many queues each of those has on each broker
    #[arg(long, default_value_t = 4)]
    queues: u32,
}

impl Dev {
    pub async fn run(&self, out: Output) -> Done {
        let explain = |error| match error {
            ClusterError::Invalid(text) => BoxError::from(Usage(text)),
            other => other.into(),
        };
        let builder = Cluster::builder().address((Ipv4Addr::LOCALHOST, self.port).into());
        let cluster = builder.brokers(self.brokers).start().await.map_err(explain)?;
        for topic in &self.topic {
            cluster.create_topic(topic, self.queues).map_err(explain)?;
        }
        let address = cluster.name_server();
        out.print(&json!({ "name_server": address }), |_| {
            format!(
                "An in-memory cluster is running. In another terminal:\n\n  \
                 export NAMESRV_ADDR={address}\n\nCtrl-C stops it and discards its messages."
            )
        })?;
        Ok(tokio::signal::ctrl_c().await?)
    }
}
