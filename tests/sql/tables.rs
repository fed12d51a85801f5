//! Creating the tables, and the mistakes that are found at start.

use std::time::Duration;

use harness::{Fixture, start, stop, unique};
use rocketmq_actors::{App, Batch, Handler, Message};
use rocketmq_actors_sqlx::{Database, SetupError, Tx};
use sqlx::pool::PoolOptions;
use sqlx::{MySql, Postgres, Sqlite};

use crate::books::{Books, Kind, app, booking, pool};

on_each_database!(the_printed_schema_serves_and_other_tables_are_refused);

async fn the_printed_schema_serves_and_other_tables_are_refused<DB: Kind>() {
    let books = Books::<DB>::create().await;
    let open =
        || Database::builder(books.pool()).table_prefix("1_order").create_tables(false).build();
    let error = open().await.unwrap_err();
    assert!(matches!(error, SetupError::MissingTable { .. }), "{error}");
    assert!(error.to_string().contains("Database::schema"), "{error}");

    books.query(&Database::<DB>::schema("1_order").unwrap()).await;
    open().await.unwrap();
    let quoted = |name| {
        if DB::NAME == "MySQL" {
            format!("`1_order_{name}`")
        } else {
            format!("\"1_order_{name}\"")
        }
    };
    books.query(&format!("ALTER TABLE {} DROP COLUMN last_error", quoted("outbox"))).await;
    let error = open().await.unwrap_err();
    assert!(matches!(error, SetupError::WrongTable { .. }), "{error}");
    books.query(&format!("DROP TABLE {}", quoted("inbox"))).await;
    let error = open().await.unwrap_err().to_string();
    assert!(error.contains(&format!("{} is missing", quoted("inbox"))), "{error}");

    books.query(&format!("INSERT INTO {} VALUES (2)", quoted("schema"))).await;
    let error = Database::builder(books.pool()).table_prefix("1_order").build().await.unwrap_err();
    assert!(matches!(error, SetupError::LaterVersion { found: 2, known: 1, .. }), "{error}");
}

/// `account` is how SQL names a user.
async fn each_missing_right_is_named<DB: Kind>(account: fn(&str) -> String) {
    let (fixture, books, user) =
        (Fixture::new(1).await, Books::<DB>::create().await, unique("user"));
    let (url, account) = (books.url.replace("test@", &format!("{user}@")), account(&user));
    books.query(&format!("CREATE USER {account}")).await;
    books.query(&format!("GRANT ALL ON booked TO {account}")).await;
    if DB::NAME == "PostgreSQL" {
        books.query(&format!("GRANT ALL ON booked_place_seq TO {account}")).await;
    }
    let open = || Database::new(pool::<DB>(&url, PoolOptions::new()));
    let error = open().await.unwrap_err();
    assert!(matches!(error, SetupError::Denied { .. }), "{error}");

    books.database().await;
    let rights = [
        ("schema", "SELECT"),
        ("inbox", "SELECT"),
        ("inbox", "INSERT"),
        ("inbox", "DELETE"),
        ("outbox", "SELECT"),
        ("outbox", "INSERT"),
        ("outbox", "UPDATE"),
        ("outbox", "DELETE"),
    ];
    for (table, right) in rights {
        let error = open().await.unwrap_err().to_string();
        let grant = error.split_once("`GRANT ").unwrap_or_else(|| panic!("{error}")).1;
        assert!(grant.contains(right) && grant.contains(&format!("rmqa_{table}")), "{error}");
        books.query(&format!("GRANT {right} ON rmqa_{table} TO {account}")).await;
    }

    // Those rights are enough.
    let database = open().await.unwrap();
    let member = start(database.attach(app(&fixture, booking::<DB>(), ""))).await;
    let message = rocketmq_actors::Outgoing::new(&fixture.topic, "7");
    database.transaction(async |mut tx| tx.publish(message).await).await.unwrap();
    books.until_count("booked", 1).await;
    books.until_count("rmqa_outbox", 0).await;
    stop(member).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run tests/real-databases"]
async fn each_right_that_postgres_denies_is_named() {
    each_missing_right_is_named::<Postgres>(str::to_owned).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run tests/real-databases"]
async fn the_inboxs_function_is_checked_at_start_and_made_again() {
    let (books, user) = (Books::<Postgres>::create().await, unique("user"));
    books.database().await;
    books.query("DROP FUNCTION rmqa_inbox_note").await;
    let error = Database::builder(books.pool()).create_tables(false).build().await.unwrap_err();
    assert!(error.to_string().contains("its function \"rmqa_inbox_note\", is missing"), "{error}");

    books.database().await;
    books.query(&format!("CREATE USER {user}")).await;
    books.query(&format!("GRANT ALL ON ALL TABLES IN SCHEMA public TO {user}")).await;
    books.query("REVOKE EXECUTE ON FUNCTION rmqa_inbox_note FROM PUBLIC").await;
    let url = books.url.replace("test@", &format!("{user}@"));
    let open = || Database::new(pool::<Postgres>(&url, PoolOptions::new()));
    let error = open().await.unwrap_err().to_string();
    books.query(&error.split('`').nth(1).unwrap().replace("<account>", &user)).await;
    open().await.unwrap();
}

#[tokio::test]
#[ignore = "needs MariaDB: run tests/real-databases"]
async fn each_right_that_mariadb_denies_is_named() {
    each_missing_right_is_named::<MySql>(|user| format!("'{user}'@'%'")).await;
}

#[tokio::test]
async fn bad_settings_and_a_read_only_file_are_refused() {
    let books = Books::<Sqlite>::create().await;
    for prefix in ["", "a\"; DROP TABLE booked; --", "shop.rmqa", "Rmqa", &"x".repeat(49)] {
        let error = Database::builder(books.pool()).table_prefix(prefix).build().await.unwrap_err();
        assert!(error.to_string().contains("small ASCII letters"), "{error}");
    }
    let error =
        Database::builder(books.pool()).retention(Duration::ZERO).build().await.unwrap_err();
    assert!(error.to_string().contains("fileReservedTime"), "{error}");
    books.database().await;
    let read_only = pool::<Sqlite>(&books.url.replace("mode=rwc", "mode=ro"), PoolOptions::new());
    let error = Database::new(read_only).await.unwrap_err().to_string();
    assert!(error.contains("open the database for writing"), "{error}");
}

#[tokio::test]
async fn a_transaction_that_cannot_be_given_is_an_error_at_start() {
    let (fixture, books) = (Fixture::new(1).await, Books::<Sqlite>::create().await);
    let database = books.database().await;
    let with = |handler| database.attach(app(&fixture, handler, ""));
    let cases: [(App, &str); 7] = [
        (app(&fixture, booking::<Sqlite>(), "").state(database.clone()), "`Database::attach`"),
        (with(booking::<Postgres>()), "takes `Tx<Postgres>`; give the app that database"),
        (
            with(Handler::from_fn("book", async |_: Tx<Sqlite>, _: Tx<Sqlite>| ())),
            "two transactions",
        ),
        (with(Handler::from_fn("book", async |_: Batch<Tx<Sqlite>>| ())), "inside its `Batch`"),
        (database.attach(with(booking::<Sqlite>())), "two databases"),
        (with(booking::<Sqlite>()).inbox_key("bok", |_| Some(1)), "\"book\""),
        (
            with(Handler::from_fn("book", async |_: Message| ())).inbox_key("book", |_| Some(1)),
            "has no inbox",
        ),
    ];
    for (app, words) in cases {
        let error = app.start().await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
