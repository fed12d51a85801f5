//! The tables that the handlers write, as the test reads them with a connection of its own.

use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection, SqliteConnection};

/// Three for each of the ways that a [`harness::Payment`] can take.
pub const ACCOUNTS: u32 = 24;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Account {
    pub balance: i64,
    /// The numbers of its payments, in the order of their commits.
    pub history: Vec<u32>,
}

pub struct Books {
    pub url: String,
}

impl Books {
    pub async fn create(url: &str) -> Self {
        let books = Self { url: url.to_owned() };
        if books.kind() == "sqlite" {
            books.query("PRAGMA journal_mode = WAL".into()).await;
        }
        let rows = Vec::from_iter((0..ACCOUNTS).map(|it| format!("({it}, 0, '')"))).join(", ");
        for table in ["booked", "audited"] {
            let columns = "account integer PRIMARY KEY, balance bigint, history text";
            books.query(format!("CREATE TABLE {table} ({columns})")).await;
            books.query(format!("INSERT INTO {table} VALUES {rows}")).await;
        }
        books
    }

    /// The scheme of its URL.
    pub fn kind(&self) -> &str {
        self.url.split_once(':').unwrap().0
    }

    pub async fn accounts(&self, table: &str) -> Vec<Account> {
        let select = format!("SELECT CONCAT(balance, history) FROM {table} ORDER BY account");
        let parse = |row: &String| {
            let mut words = row.split(' ');
            let balance = words.next().unwrap().parse().unwrap();
            Account { balance, history: words.map(|it| it.parse().unwrap()).collect() }
        };
        self.query(select).await.iter().map(parse).collect()
    }

    pub async fn outbox_rows(&self) -> usize {
        self.query("SELECT 'row' FROM rmqa_outbox".into()).await.len()
    }

    /// Gives the first column, which must be text.
    async fn query(&self, sql: String) -> Vec<String> {
        macro_rules! on {
            ($connection:ty) => {{
                let mut connection = <$connection>::connect(&self.url).await.unwrap();
                let rows =
                    sqlx::query_scalar(AssertSqlSafe(&*sql)).fetch_all(&mut connection).await;
                connection.close().await.unwrap();
                rows.expect(&sql)
            }};
        }
        match self.kind() {
            "postgres" => on!(PgConnection),
            "mysql" => on!(MySqlConnection),
            _ => on!(SqliteConnection),
        }
    }
}
