//! Fills the full inbox with the rows that long use would have left in it.

use anyhow::{Result, ensure};
use sqlx::{AssertSqlSafe, PgPool};

use super::Options;
use super::inbox::Inbox;

/// Building an index afterwards is many times faster than keeping it up to date. Each row has the
/// statement that drops one, and the statement that builds it again as the crate had declared it.
const INDEXES: &str = "
    SELECT coalesce('ALTER TABLE full_inbox DROP CONSTRAINT ' || quote_ident(conname),
                    'DROP INDEX ' || indexrelid::regclass),
           coalesce('ALTER TABLE full_inbox ADD CONSTRAINT ' || quote_ident(conname) || ' '
                        || pg_get_constraintdef(pg_constraint.oid),
                    pg_get_indexdef(indexrelid))
    FROM pg_index LEFT JOIN pg_constraint ON conindid = indexrelid
    WHERE indrelid = 'full_inbox'::regclass";

/// Even rows have random keys under the prefix $2. Odd rows have rising offsets under 48 prefixes,
/// which are spread over the whole index. All expire in the order of their writing, from an hour
/// from now, so none is removed during the run.
const ROWS: &str = "
    INSERT INTO full_inbox (message_key, handler, expires_ms)
    SELECT CASE WHEN n % 2 = 0 THEN $2 || convert_to(hash, 'UTF8')
                ELSE substr(sha256(int8send(n / 2 % 48)), 1, 4) || int8send(n / 96)
           END || decode(hash, 'hex'),
           'full/full',
           (SELECT extract(epoch FROM now() + '1 hour')::bigint * 1000) + n
    FROM (SELECT n, md5(n::text) AS hash FROM (SELECT generate_series(1, $1) AS n) AS numbers
          OFFSET 0) AS hashes";

/// It follows the warming round, whose rows show whether the full inbox is used and with what prefix.
pub async fn fill(pool: &PgPool, options: &Options) -> Result<()> {
    let is_used = sqlx::query_scalar("SELECT to_regclass('full_inbox') IS NOT NULL");
    if is_used.fetch_one(pool).await? {
        eprintln!("Writing {} rows to the full inbox", options.inbox_rows);
        let has_random_keys = options.inboxes.contains(&Inbox::Random);
        let prefix = if has_random_keys { random_prefix(pool).await? } else { vec![0x80; 4] };
        insert(pool, options.inbox_rows, prefix).await?;
    }
    for statement in ["VACUUM ANALYZE", "CHECKPOINT"] {
        sqlx::raw_sql(statement).execute(pool).await?;
    }
    Ok(())
}

async fn random_prefix(pool: &PgPool) -> Result<Vec<u8>> {
    let prefixes = "SELECT DISTINCT substr(message_key, 1, 4) FROM full_inbox WHERE handler = $1";
    let prefixes = sqlx::query_scalar(prefixes).bind(format!("{0}/{0}", Inbox::Random.name()));
    let mut prefixes = prefixes.fetch_all(pool).await?;
    ensure!(prefixes.len() == 1, "the random keys have {} prefixes, not one", prefixes.len());
    Ok(prefixes.remove(0))
}

async fn insert(pool: &PgPool, rows: u32, prefix: Vec<u8>) -> Result<()> {
    let indexes: Vec<(String, String)> = sqlx::query_as(INDEXES).fetch_all(pool).await?;
    let (drops, builds): (Vec<_>, Vec<_>) = indexes.into_iter().unzip();
    let mut transaction = pool.begin().await?;
    sqlx::raw_sql("SET LOCAL maintenance_work_mem = '1GB'").execute(&mut *transaction).await?;
    sqlx::raw_sql(AssertSqlSafe(drops.join(";"))).execute(&mut *transaction).await?;
    sqlx::query(ROWS).bind(i64::from(rows)).bind(prefix).execute(&mut *transaction).await?;
    sqlx::raw_sql(AssertSqlSafe(builds.join(";"))).execute(&mut *transaction).await?;
    Ok(transaction.commit().await?)
}
