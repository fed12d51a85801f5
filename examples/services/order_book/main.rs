//! How do I get each order into my database exactly once, when delivery is at least once? Take a
//! `Tx`. Neither handler here is idempotent: the inbox drops their repeats, and the outbox sends an
//! event only for an order that was committed.
//!
//! Run it with `cargo run --bin order_book -p rocketmq-actors-services`.
//!
//! Given a database's path, it runs as a service on
//! `./consumers.toml` instead. `kill.rs` kills that midway, and counts.

use std::path::Path;

use rocketmq_actors::{App, Batch, BoxError, Config, Json, Outgoing, State, consumer, handlers};
use rocketmq_actors_examples::{Progress, Stage};
use rocketmq_actors_sqlx::{Database, Tx};
use serde::{Deserialize, Serialize};
use sqlx::Sqlite;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePool};

const ORDERS: &str = "example_book_orders";
const BOOKED: &str = "example_book_booked";

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS orders (id INTEGER, shop TEXT, cents INTEGER);
    CREATE TABLE IF NOT EXISTS revenue (shop TEXT PRIMARY KEY, cents INTEGER);";
const ADD_ORDER: &str = "INSERT INTO orders VALUES (?, ?, ?)";
const ADD_REVENUE: &str = "INSERT INTO revenue VALUES (?, ?)
    ON CONFLICT (shop) DO UPDATE SET cents = cents + excluded.cents";

#[derive(Serialize, Deserialize)]
struct Order {
    id: i64,
    shop: String,
    cents: i64,
}

// An error rolls back the rows and the events, and the whole batch is retried.
#[consumer(topic = ORDERS, batch(size = 100, wait = "200ms"))]
async fn book(orders: Batch<Json<Order>>, mut tx: Tx<Sqlite>) -> Result<(), BoxError> {
    for Json(order) in orders {
        let add = sqlx::query(ADD_ORDER).bind(order.id).bind(&order.shop).bind(order.cents);
        add.execute(&mut *tx).await?;
        tx.publish(Outgoing::json(BOOKED, &order)?.order_key(&order.shop)).await?;
    }
    Ok(())
}

// Usually this would be another service, with a database of its own.
#[consumer(topic = BOOKED, batch(size = 100, wait = "200ms"))]
async fn report(
    orders: Batch<Json<Order>>,
    mut tx: Tx<Sqlite>,
    State(progress): State<Progress>,
) -> sqlx::Result<()> {
    for Json(Order { shop, cents, .. }) in &orders {
        sqlx::query(ADD_REVENUE).bind(shop).bind(cents).execute(&mut *tx).await?;
    }
    progress.add(orders.len());
    Ok(())
}

async fn open(path: impl AsRef<Path>) -> Result<Database<Sqlite>, BoxError> {
    let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
    let pool = SqlitePool::connect_with(options.journal_mode(SqliteJournalMode::Wal)).await?;
    sqlx::raw_sql(TABLES).execute(&pool).await?;
    Ok(Database::new(pool).await?)
}

fn app(config: Config, database: &Database<Sqlite>, progress: Progress) -> App {
    let app = App::new(config).state(progress).handlers(handlers![book, report]);
    // With the order's id, the inbox also drops an order that its shop has sent twice.
    database.attach(app.inbox_key("book", |message| Some(message.json::<Order>().ok()?.id)))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let Some(path) = std::env::args_os().nth(1) else { return demonstrate().await };
    let config = Config::load("consumers.toml")?;
    Ok(app(config, &open(path).await?, Progress::default()).run().await?)
}

/// Sends 300 orders twice.
async fn demonstrate() -> Result<(), BoxError> {
    let stage = Stage::set(include_str!("consumers.toml"), &[ORDERS, BOOKED]).await?;
    let (folder, progress) = (tempfile::tempdir()?, Progress::default());
    let database = open(folder.path().join("orders.db")).await?;
    let app = app(stage.config.clone(), &database, progress.clone()).start().await?;

    let orders = (0..300).flat_map(|id| [id, id]);
    let orders =
        orders.map(|id| Outgoing::json(ORDERS, &Order { id, shop: "north".into(), cents: 100 }));
    stage.producer.send_batch(orders.collect::<Result<Vec<_>, _>>()?).await?;
    progress.reach(300).await?;
    app.shutdown().await?;

    let sum = sqlx::query_scalar("SELECT sum(cents) FROM revenue").fetch_one(database.pool());
    let cents: i64 = sum.await?;
    println!("300 orders of 100 cents, each sent twice, make {cents} cents");
    Ok(())
}
