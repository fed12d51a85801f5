//! A PostgreSQL server that lives as long as the benchmark.

use anyhow::Result;
use tempfile::TempDir;
use tokio::process::Command;

use crate::broker::{output, script};

pub struct Server {
    pub url: String,
    folder: TempDir,
}

impl Server {
    pub async fn start() -> Result<Self> {
        eprintln!("Starting PostgreSQL");
        let folder = TempDir::with_prefix("postgres-benchmark-")?;
        // It exists before the start, so that an interrupted start is cleaned up too.
        let mut server = Self { url: String::new(), folder };
        let mut up = Command::new(script("database"));
        server.url = output(up.arg("up").arg(server.folder.path()).arg("postgres")).await?;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let folder = self.folder.path();
        let down = std::process::Command::new(script("database")).arg("down").arg(folder).status();
        if !down.is_ok_and(|status| status.success()) {
            eprintln!("The database in {} could not be stopped", folder.display());
            self.folder.disable_cleanup(true);
        }
    }
}
