//! What differs among the databases, and one way to run a statement on any of them.

// Each database uses only a part of this.
#![cfg_attr(not(all(feature = "mysql", feature = "postgres", feature = "sqlite")), allow(unused))]

use futures::future::BoxFuture;

/// A database that can hold the inbox and the outbox: sqlx's `Postgres`, `MySql` or `Sqlite`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot hold the inbox and the outbox",
    note = "turn on the feature `postgres`, `mysql` or `sqlite` of rocketmq-actors-sqlx"
)]
pub trait Backend: Driver {}

/// It is public only as a bound, and no other crate can name it.
pub trait Driver: sqlx::Database {
    const DIALECT: Dialect;

    fn run(
        connection: &mut Self::Connection,
        statement: Statement,
    ) -> BoxFuture<'_, sqlx::Result<Rows<Self>>>;

    /// Runs statements that have no values, in one round trip.
    fn run_script(
        connection: &mut Self::Connection,
        sql: String,
    ) -> BoxFuture<'_, sqlx::Result<Vec<Self::Row>>>;

    fn integer(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>>;

    fn bytes(row: &Self::Row, column: usize) -> sqlx::Result<Vec<u8>>;

    fn text(row: &Self::Row, column: usize) -> sqlx::Result<String> {
        Ok(String::from_utf8_lossy(&Self::bytes(row, column)?).into_owned())
    }

    /// Of a column that is never NULL.
    fn number(row: &Self::Row, column: usize) -> sqlx::Result<i64> {
        Ok(Self::integer(row, column)?.unwrap_or_default())
    }

    /// The database's own code for the error. MySQL's SQLSTATE would say too little.
    fn code(error: &dyn sqlx::error::DatabaseError) -> Option<String> {
        error.code().map(Into::into)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    MySql,
    Postgres,
    Sqlite,
}

impl Dialect {
    /// The database's time in milliseconds, so that the clocks of the processes need not agree.
    pub fn now(self) -> &'static str {
        match self {
            Self::MySql => "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
            Self::Postgres => "(date_part('epoch', statement_timestamp()) * 1000)::bigint",
            Self::Sqlite => "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
        }
    }

    /// `name` must hold no quote.
    pub fn quoted(self, name: &str) -> String {
        if self == Self::MySql { format!("`{name}`") } else { format!("\"{name}\"") }
    }

    /// Follows a table's name. MySQL scans a small table even to find rows by their keys, and then
    /// waits for the rows of every open transaction.
    pub fn use_index(self, quoted: &str) -> String {
        if self == Self::MySql { format!("FORCE INDEX ({quoted})") } else { String::new() }
    }

    /// Begins a `DELETE` of rows that are found by their primary key.
    pub fn delete_by_key(self, table: &str) -> String {
        match self {
            Self::MySql => format!("DELETE {table} FROM {table} {}", self.use_index("PRIMARY")),
            Self::Postgres | Self::Sqlite => format!("DELETE FROM {table}"),
        }
    }
}

/// The errors that call for something other than another try.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// Or its function.
    MissingTable,
    WrongColumns,
    Denied,
    /// PostgreSQL does not know a setting, or does not take its value.
    RefusedSetting,
    /// PostgreSQL's session has a prepared statement of that name.
    StatementExists,
    /// Another connection holds SQLite's write lock.
    Busy,
    /// The transaction has ended or failed before its commit.
    RolledBack,
}

impl Cause {
    pub fn of<DB: Driver>(error: &sqlx::Error) -> Option<Self> {
        use Dialect::{MySql, Postgres, Sqlite};
        let error = error.as_database_error()?;
        let says = |words| error.message().contains(words);
        Some(match (DB::DIALECT, &*DB::code(error)?) {
            (Postgres, "42P01" | "42883") | (MySql, "1146") => Self::MissingTable,
            (Postgres, "42703" | "42P10") | (MySql, "1054" | "1176") => Self::WrongColumns,
            (Postgres, "42501" | "25006" | "3F000") => Self::Denied,
            (MySql, "1044" | "1142" | "1143" | "1290" | "1792") => Self::Denied,
            (Postgres, "42704" | "22023") => Self::RefusedSetting,
            (Postgres, "42P05") => Self::StatementExists,
            (Postgres, "25P02" | "25P01") | (MySql, "1305") => Self::RolledBack,
            (Sqlite, _) if says("no such table") => Self::MissingTable,
            (Sqlite, _) if says("column") => Self::WrongColumns,
            (Sqlite, _) if says("readonly") => Self::Denied,
            (Sqlite, _) if says("database is locked") => Self::Busy,
            (Sqlite, _) if says("no such savepoint") => Self::RolledBack,
            _ => return None,
        })
    }
}

/// A value that is bound to a `?`.
pub enum Value {
    Integer(i64),
    Text(String),
    Bytes(Vec<u8>),
    /// Only PostgreSQL has arrays.
    ByteArrays(Vec<Vec<u8>>),
}

impl From<i64> for Value {
    fn from(value: i64) -> Self {
        Self::Integer(value)
    }
}

impl From<String> for Value {
    fn from(value: String) -> Self {
        Self::Text(value)
    }
}

impl From<Vec<u8>> for Value {
    fn from(value: Vec<u8>) -> Self {
        Self::Bytes(value)
    }
}

pub struct Statement {
    sql: String,
    values: Vec<Value>,
    is_kept: bool,
}

impl Statement {
    /// `sql` is made only of constants and quoted names, and has a `?` for each value.
    ///
    /// It is planned at each run: an outbox is empty at one time, and huge at another.
    pub fn new(sql: String) -> Self {
        Self { sql, values: Vec::new(), is_kept: false }
    }

    /// Keeps it prepared, if its text is always the same and so is its best plan.
    pub fn kept(self, is_kept: bool) -> Self {
        Self { is_kept, ..self }
    }

    pub fn bind(self, value: impl Into<Value>) -> Self {
        self.bind_all([value])
    }

    pub fn bind_all(mut self, values: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        self.values.extend(values.into_iter().map(Into::into));
        self
    }
}

/// `part`, `count` times, with commas between.
pub fn repeated(part: &str, count: usize) -> String {
    vec![part; count].join(", ")
}

pub struct Rows<DB: sqlx::Database> {
    pub rows: Vec<DB::Row>,
    pub affected: u64,
}

macro_rules! driver {
    ($database:ident, |$query:ident, $arrays:ident| $bind_arrays:expr $(, $more:item)?) => {
        impl Backend for sqlx::$database {}

        impl Driver for sqlx::$database {
            const DIALECT: Dialect = Dialect::$database;

            fn run(
                connection: &mut Self::Connection,
                Statement { sql, values, is_kept }: Statement,
            ) -> BoxFuture<'_, sqlx::Result<Rows<Self>>> {
                use futures::TryStreamExt;
                use sqlx::{AssertSqlSafe, Either, Executor};

                let sql = if Self::DIALECT == Dialect::Postgres { numbered(&sql) } else { sql };
                let query = sqlx::query::<Self>(AssertSqlSafe(sql)).persistent(is_kept);
                let query = values.into_iter().fold(query, |$query, value| match value {
                    Value::Integer(value) => $query.bind(value),
                    Value::Text(value) => $query.bind(value),
                    Value::Bytes(value) => $query.bind(value),
                    Value::ByteArrays($arrays) => $bind_arrays,
                });
                Box::pin(async move {
                    let mut all = Rows { rows: Vec::new(), affected: 0 };
                    let mut results = connection.fetch_many(query);
                    while let Some(result) = results.try_next().await? {
                        match result {
                            Either::Left(done) => all.affected += done.rows_affected(),
                            Either::Right(row) => all.rows.push(row),
                        }
                    }
                    Ok(all)
                })
            }

            fn run_script(
                connection: &mut Self::Connection,
                sql: String,
            ) -> BoxFuture<'_, sqlx::Result<Vec<Self::Row>>> {
                sqlx::Executor::fetch_all(connection, sqlx::AssertSqlSafe(sql))
            }

            fn integer(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>> {
                sqlx::Row::try_get_unchecked(row, column)
            }

            fn bytes(row: &Self::Row, column: usize) -> sqlx::Result<Vec<u8>> {
                sqlx::Row::try_get_unchecked(row, column)
            }

            $($more)?
        }
    };
}

#[cfg(feature = "postgres")]
driver!(Postgres, |query, arrays| query.bind(arrays));

#[cfg(feature = "sqlite")]
driver!(Sqlite, |query, _arrays| query);

#[cfg(feature = "mysql")]
driver!(
    MySql,
    |query, _arrays| query,
    fn code(error: &dyn sqlx::error::DatabaseError) -> Option<String> {
        Some(error.try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>()?.number().to_string())
    }
);

/// With `$1`, `$2` and so on in place of each `?`.
fn numbered(sql: &str) -> String {
    let mut parts = sql.split('?');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.zip(1..).fold(first, |sql, (part, number): (_, u32)| sql + &format!("${number}") + part)
}
