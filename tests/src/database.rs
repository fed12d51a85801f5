//! A PostgreSQL or MariaDB server of the test's own, which `tests/database` runs on loopback.

use std::process::Command;

use tempfile::TempDir;

/// Dropping it ends the server and deletes its data. All its methods block.
pub struct DatabaseServer {
    folder: TempDir,
    url: String,
}

impl DatabaseServer {
    /// Starts PostgreSQL on an empty database, with these `key=value` settings.
    pub fn postgres(settings: &[&str]) -> Self {
        Self::up("postgres", settings)
    }

    /// Starts MariaDB on an empty database, with these `key=value` settings.
    pub fn mariadb(settings: &[&str]) -> Self {
        Self::up("mariadb", settings)
    }

    fn up(kind: &str, settings: &[&str]) -> Self {
        let mut server = Self { folder: tempfile::tempdir().unwrap(), url: String::new() };
        server.url = server.run("up", &[&[kind], settings].concat());
        server
    }

    /// The sqlx URL of an account with all rights.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Starts it again on its data, and returns once it takes connections.
    pub fn start(&self) {
        self.run("start", &[]);
    }

    /// Ends its connections, and returns once it has shut down.
    pub fn stop(&self) {
        self.run("stop", &[]);
    }

    /// Kills all its processes, as in a crash.
    pub fn kill(&self) {
        self.run("kill", &[]);
    }

    fn run(&self, command: &str, arguments: &[&str]) -> String {
        let mut launcher = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/database"));
        let ran = launcher.arg(command).arg(self.folder.path()).args(arguments).output().unwrap();
        assert!(ran.status.success() || std::thread::panicking(), "{command}: {ran:?}");
        String::from_utf8_lossy(&ran.stdout).trim().to_owned()
    }
}

impl Drop for DatabaseServer {
    fn drop(&mut self) {
        self.run("down", &[]);
    }
}
