//! Kills the service midway, starts it again, and finds each order and each event exactly once.

use std::time::Duration;

use rocketmq_actors::embedded::Cluster;
use rocketmq_actors::{Config, Outgoing, Producer};
use sqlx::sqlite::{SqliteConnectOptions, SqlitePool};
use tokio::process::Command;
use tokio::time::{interval, timeout};

const ORDERS: i64 = 2000;

/// How many orders there are, their sum, and the revenue.
type Books = (i64, i64, i64);

async fn read(pool: &SqlitePool) -> sqlx::Result<Books> {
    let query = "SELECT count(*), sum(cents), (SELECT sum(cents) FROM revenue) FROM orders";
    sqlx::query_as(query).fetch_one(pool).await
}

/// Runs the service until the revenue has reached `cents`, and kills it.
async fn kill_at(service: &mut Command, pool: &SqlitePool, cents: i64) -> Books {
    let mut child = service.kill_on_drop(true).spawn().unwrap();
    let mut ticks = interval(Duration::from_millis(20));
    let reached = async {
        // At first the tables are missing.
        while !read(pool).await.is_ok_and(|(.., revenue)| revenue >= cents) {
            ticks.tick().await;
        }
    };
    timeout(Duration::from_secs(60), reached).await.expect("the revenue within a minute");
    child.kill().await.unwrap();
    read(pool).await.unwrap()
}

#[tokio::test]
async fn a_kill_midway_leaves_each_order_in_the_book_exactly_once() {
    let cluster = Cluster::start().await.unwrap();
    cluster.create_topic("example_book_orders", 4).unwrap();
    cluster.create_topic("example_book_booked", 4).unwrap();
    let config = Config::from_toml("").unwrap().with_name_servers([cluster.name_server()]);
    let orders = (1..=ORDERS).map(|id| format!(r#"{{"id":{id},"shop":"north","cents":{id}}}"#));
    let orders = orders.map(|order| Outgoing::new("example_book_orders", order));
    Producer::connect(&config).await.unwrap().send_batch(orders).await.unwrap();

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("orders.db");
    let service = |rate| {
        let mut service = Command::new(env!("CARGO_BIN_EXE_order_book"));
        service.arg(&path).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/order_book"));
        service.env("NAMESRV_ADDR", cluster.name_server());
        // Under the same id, the successor need not wait for the dead member's locks.
        service.env("RMQA__CLIENT__ID", "order-book");
        // So the kill is sure to come before the commit, and all that was stored comes again.
        service.env("RMQA__GROUPS__EXAMPLE_ORDER_BOOK__COMMIT_INTERVAL", "1h");
        service.env("RMQA__GROUPS__EXAMPLE_ORDER_BOOK_REPORTS__COMMIT_INTERVAL", "1h");
        service.env("RMQA__HANDLERS__BOOK__RATE_LIMIT", rate);
        service
    };
    let file = SqliteConnectOptions::new().filename(&path).create_if_missing(true);
    let pool = SqlitePool::connect_with(file.pragma("journal_mode", "wal")).await.unwrap();

    let (orders, cents, revenue) = kill_at(&mut service("100/s"), &pool, 1).await;
    assert!(orders < ORDERS && revenue <= cents, "{orders}, {cents}, {revenue}");

    let sum = ORDERS * (ORDERS + 1) / 2;
    assert_eq!(kill_at(&mut service("100000/s"), &pool, sum).await, (ORDERS, sum, sum));
}
