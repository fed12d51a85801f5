//! Creates the tables, and checks at start that they can be used.

use crate::backend::{Backend, Cause, Dialect, Statement};
use crate::store::{Names, Store};
use crate::{SetupError, inbox};

pub const DEFAULT_PREFIX: &str = "rmqa";
const VERSION: i64 = 1;
/// PostgreSQL cuts a name at 63 bytes.
const LONGEST_PREFIX: usize = 48;
/// Of PostgreSQL's advisory lock. It spells `rmqa`.
const CREATION_LOCK: i64 = 0x726D_7161;

const INBOX_COLUMNS: &str = "message_key, handler, expires_ms";
const OUTBOX_COLUMNS: &str = "message_id, topic, headers, body, size, lane, created_ms, claimed_by, \
                              claimed_until_ms, is_held, is_set_aside, failures, retry_ms, last_error";

pub fn names(prefix: &str, dialect: Dialect) -> Result<Names, SetupError> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    if (1..=LONGEST_PREFIX).contains(&prefix.len()) && prefix.chars().all(is_allowed) {
        return Ok(Names { prefix: prefix.to_owned(), dialect });
    }
    Err(SetupError::Invalid(format!(
        "the table prefix {prefix:?} cannot be used; give 1 to {LONGEST_PREFIX} small ASCII letters, \
         digits and `_`. The connection's settings choose the schema"
    )))
}

pub fn sql(names: &Names) -> String {
    let sql = match names.dialect {
        Dialect::MySql => include_str!("../schema/mysql.sql"),
        Dialect::Postgres => include_str!("../schema/postgres.sql"),
        Dialect::Sqlite => include_str!("../schema/sqlite.sql"),
    };
    sql.replace("rmqa_", &names.plain(""))
}

/// Tables that exist are left alone, so an account that may not create any can still start.
pub async fn prepare<DB: Backend>(store: &Store<DB>, may_create: bool) -> Result<(), SetupError> {
    match check(store).await {
        Err(SetupError::MissingTable { .. }) if may_create => {}
        checked => return checked,
    }
    create(store).await.map_err(|source| match Cause::of::<DB>(&source) {
        Some(Cause::Denied) => {
            let fix = "cannot create the tables of the inbox and the outbox; run the SQL of \
                       `Database::schema` with an account that may, or grant CREATE to this one";
            SetupError::Denied { fix: fix.to_owned(), source }
        }
        Some(Cause::WrongColumns) => {
            let table = format!("{} or {}", store.names.inbox(), store.names.outbox());
            SetupError::WrongTable { table, source }
        }
        _ => source.into(),
    })?;
    check(store).await
}

async fn create<DB: Backend>(store: &Store<DB>) -> sqlx::Result<()> {
    let sql = match (DB::DIALECT, sql(&store.names)) {
        // There each CREATE commits. The version comes last, so a crash midway is made up for.
        (Dialect::MySql, sql) => {
            return DB::run_script(&mut *store.connections.pool.acquire().await?, sql)
                .await
                .map(drop);
        }
        // Of two processes that create a table at once, one would fail. The second must then see it.
        (Dialect::Postgres, sql) => format!(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
             SELECT pg_advisory_xact_lock({CREATION_LOCK}); {sql}"
        ),
        (Dialect::Sqlite, sql) => sql,
    };
    let mut transaction = store.connections.begin_patiently().await?;
    DB::run_script(&mut transaction, sql).await?;
    transaction.commit().await
}

async fn check<DB: Backend>(store: &Store<DB>) -> Result<(), SetupError> {
    let table = store.names.quoted("schema");
    let found = store.connections.run(Statement::new(format!("SELECT max(version) FROM {table}")));
    let found = found.await.map_err(|error| explain::<DB>(error, &table, "SELECT"))?;
    match found.rows.first().map(|row| DB::integer(row, 0)).transpose()?.flatten() {
        None => return Err(SetupError::MissingTable { table: format!("{table}, or its row,") }),
        Some(found) if found > VERSION => {
            return Err(SetupError::LaterVersion { table, found, known: VERSION });
        }
        Some(_) => {}
    }
    let (inbox, outbox) = (store.names.inbox(), store.names.outbox());
    // These touch no row, and need the same rights as those that do.
    let on_any = |table: &str, columns: &str| {
        vec![
            format!("INSERT INTO {table} ({columns}) SELECT {columns} FROM {table} WHERE 1 = 0"),
            format!("DELETE FROM {table} WHERE 1 = 0"),
        ]
    };
    let update = vec![format!("UPDATE {outbox} SET is_held = 0 WHERE 1 = 0")];
    for (table, rights, statements) in [
        (&inbox, "SELECT, INSERT, DELETE", on_any(&inbox, INBOX_COLUMNS)),
        (
            &outbox,
            "SELECT, INSERT, UPDATE, DELETE",
            [on_any(&outbox, OUTBOX_COLUMNS), update].concat(),
        ),
    ] {
        for sql in statements {
            match store.connections.run(Statement::new(sql)).await {
                // The statement was accepted, and only another process is writing.
                Err(error) if Cause::of::<DB>(&error) == Some(Cause::Busy) => return Ok(()),
                result => drop(result.map_err(|error| explain::<DB>(error, table, rights))?),
            }
        }
    }
    if DB::DIALECT == Dialect::Postgres { check_function(store).await } else { Ok(()) }
}

async fn check_function<DB: Backend>(store: &Store<DB>) -> Result<(), SetupError> {
    let (inbox, function) = (store.names.inbox(), store.names.inbox_function());
    let called = store.connections.run(inbox::function_call(store, String::new(), &[])).await;
    called.map(drop).map_err(|source| match Cause::of::<DB>(&source) {
        Some(Cause::MissingTable) => {
            SetupError::MissingTable { table: format!("{inbox}, or its function {function},") }
        }
        Some(Cause::Denied) => {
            let grant = format!("GRANT EXECUTE ON FUNCTION {function} TO <account>");
            SetupError::Denied { fix: format!("cannot write the inbox; run `{grant}`"), source }
        }
        _ => source.into(),
    })
}

fn explain<DB: Backend>(source: sqlx::Error, table: &str, rights: &str) -> SetupError {
    let table = table.to_owned();
    match Cause::of::<DB>(&source) {
        Some(Cause::MissingTable) => SetupError::MissingTable { table },
        Some(Cause::WrongColumns) => SetupError::WrongTable { table, source },
        Some(Cause::Denied) => {
            let fix = match DB::DIALECT {
                Dialect::Sqlite => "open the database for writing".to_owned(),
                _ => format!(
                    "check that it exists, that the server takes writes, and run \
                     `GRANT {rights} ON {table} TO <account>`"
                ),
            };
            SetupError::Denied { fix: format!("cannot use the table {table}; {fix}"), source }
        }
        _ => source.into(),
    }
}
