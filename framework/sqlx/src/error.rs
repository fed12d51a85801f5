//! Why a database cannot be used, or a message was not published.

use std::fmt;

/// Why a [`Database`](crate::Database) cannot be used. Its text gives the fix.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// A setting of the builder or of the connections is wrong.
    #[error("{0}")]
    Invalid(String),
    /// A table does not exist.
    #[error(
        "the table {table} is missing; run the SQL of `Database::schema` in a migration, or let \
         `Database::new` create it"
    )]
    #[non_exhaustive]
    MissingTable {
        /// Its name.
        table: String,
    },
    /// A later release has made or changed the tables.
    #[error(
        "{table} says that the tables have version {found}, and this release knows version \
         {known}; upgrade rocketmq-actors-sqlx"
    )]
    #[non_exhaustive]
    LaterVersion {
        /// The table that holds the version.
        table: String,
        /// That of the tables.
        found: i64,
        /// The latest that this release can use.
        known: i64,
    },
    /// The account lacks a right, or the database is read-only.
    #[error("{fix}: {source}")]
    #[non_exhaustive]
    Denied {
        /// What is needed.
        fix: String,
        /// What the database said.
        source: sqlx::Error,
    },
    /// A table has the name of one of ours, and other columns.
    #[error(
        "the table {table} is not as `Database::schema` makes it; mend it, or choose another \
         `table_prefix`: {source}"
    )]
    #[non_exhaustive]
    WrongTable {
        /// Its name.
        table: String,
        /// What the database said.
        source: sqlx::Error,
    },
    /// The database cannot be reached, or has failed in another way.
    #[error("cannot check the tables of the inbox and the outbox: {0}")]
    Database(#[from] sqlx::Error),
}

/// Why a message is not in the outbox.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// No broker would take it. Nothing was written, and the transaction can go on.
    #[error("cannot publish: {0}")]
    Invalid(String),
    /// The database has failed. Give the transaction up.
    #[error("cannot write the outbox: {0}")]
    Database(#[from] sqlx::Error),
}

/// For a handler that returns `sqlx::Result`.
impl From<PublishError> for sqlx::Error {
    fn from(error: PublishError) -> Self {
        match error {
            PublishError::Database(error) => error,
            invalid => Self::InvalidArgument(invalid.to_string()),
        }
    }
}

// `main` prints a returned error with `Debug`.
impl fmt::Debug for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Debug for PublishError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
