//! PostgreSQL behind PgBouncer, which gives each transaction any of its sessions.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Stdio;

use harness::{Fixture, eventually, start, stop};
use rocketmq_actors::Outgoing;
use rocketmq_actors_sqlx::Database;
use sqlx::Postgres;
use sqlx::pool::PoolOptions;
use sqlx::postgres::PgConnectOptions;
use tempfile::NamedTempFile;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::books::{Books, app, booking, pool};

const PGBOUNCER: &str = "/usr/sbin/pgbouncer";
const NOBODY: u32 = 65534;

async fn output(command: &mut Command) -> String {
    String::from_utf8(command.output().await.unwrap().stdout).unwrap()
}

/// Starts one that does not track prepared statements, and gives its URL.
async fn pooler(url: &str) -> (Child, String) {
    let server: PgConnectOptions = url.parse().unwrap();
    let cluster = concat!(env!("CARGO_MANIFEST_DIR"), "/cluster");
    let port = output(Command::new(cluster).arg("free-port")).await.trim().to_owned();
    let version = output(Command::new(PGBOUNCER).arg("--version")).await;
    let can_track = version.split('.').nth(1).unwrap().parse::<u32>().unwrap() >= 21;
    let (name, file) = (server.get_database().unwrap(), NamedTempFile::new().unwrap());
    let settings = [
        "[databases]",
        &format!("{name} = host=127.0.0.1 port={} user=test", server.get_port()),
        "[pgbouncer]",
        "listen_addr = 127.0.0.1",
        &format!("listen_port = {port}"),
        "unix_socket_dir =",
        "auth_type = any",
        "pool_mode = transaction",
        "default_pool_size = 3",
        "ignore_startup_parameters = extra_float_digits",
        if can_track { "max_prepared_statements = 0" } else { "" },
    ];
    fs::write(&file, settings.join("\n")).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
    let mut command = Command::new(PGBOUNCER);
    // It refuses to run as root.
    if fs::metadata(&file).unwrap().uid() == 0 {
        command.uid(NOBODY);
    }
    let child = command.arg(file.path()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    let address = format!("127.0.0.1:{port}");
    eventually("the pooler", async || TcpStream::connect(&address).await.is_ok(), |it| *it).await;
    (child, format!("postgres://test@{address}/{name}"))
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer: run tests/real-databases"]
async fn a_pooler_that_mixes_up_prepared_statements_is_refused_until_they_are_off() {
    let (fixture, books) = (Fixture::new(4).await, Books::<Postgres>::create().await);
    let (_pooler, url) = pooler(&books.url).await;
    let open = |url: &str| Database::new(pool::<Postgres>(url, PoolOptions::new()));
    // The second meets the statement that the first has left.
    for _ in 0..2 {
        let error = open(&url).await.unwrap_err().to_string();
        assert!(error.contains("statement-cache-capacity=0"), "{error}");
    }

    let database = open(&format!("{url}?statement-cache-capacity=0")).await.unwrap();
    let member = start(database.attach(app(&fixture, booking::<Postgres>(), ""))).await;
    for number in 0..200 {
        let message = Outgoing::new(&fixture.topic, number.to_string());
        database.transaction(async |mut tx| tx.publish(message).await).await.unwrap();
    }
    books.until_count("booked", 200).await;
    stop(member).await;
    assert_eq!(books.sorted().await, Vec::from_iter(0..200));
    assert_eq!(fixture.metric("handler_failures_total", &[]).unwrap_or(0.0), 0.0);
}
