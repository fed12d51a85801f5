//! A PostgreSQL server of the test's own, on loopback.

use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

/// PostgreSQL refuses to run as root, which then runs it as `nobody`.
const NOBODY: u32 = 65_534;

/// Dropping it stops the server and deletes its data.
pub struct Postgres {
    folder: TempDir,
    port: u16,
}

impl Postgres {
    /// Creates an empty database, and starts its server.
    pub fn create() -> Self {
        let folder = tempfile::tempdir().unwrap();
        if folder.path().metadata().unwrap().uid() == 0 {
            chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let server = Self { folder, port };
        server.run(&["init", "-o", "--username=test --auth=trust --no-sync"]);
        server.start();
        server
    }

    /// The settings for a client.
    pub fn address(&self) -> String {
        format!("host=127.0.0.1 port={} user=test dbname=postgres", self.port)
    }

    /// Returns once it takes connections.
    pub fn start(&self) {
        let options = format!("-h 127.0.0.1 -p {} -k '' -c fsync=off", self.port);
        self.run(&["start", "--log=server.log", "-o", &options]);
    }

    /// Ends its connections, and returns once it has stopped.
    pub fn stop(&self) {
        self.run(&["stop", "--mode=fast"]);
    }

    fn run(&self, arguments: &[&str]) {
        let ran = self.pg_ctl().args(arguments).output().expect("PostgreSQL is installed");
        assert!(ran.status.success(), "pg_ctl {arguments:?}: {ran:?}");
    }

    fn pg_ctl(&self) -> Command {
        // Debian keeps the server's programs out of the path.
        let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let debian = versions.map(|it| it.path().join("bin/pg_ctl")).filter(|it| it.exists()).max();
        let mut command = Command::new(debian.unwrap_or_else(|| PathBuf::from("pg_ctl")));
        let owner = self.folder.path().metadata().unwrap().uid();
        std::os::unix::process::CommandExt::uid(&mut command, owner);
        command.current_dir(self.folder.path()).arg("--pgdata=data");
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        drop(self.pg_ctl().args(["stop", "--mode=immediate"]).output());
    }
}
