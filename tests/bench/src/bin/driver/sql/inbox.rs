//! The rate at which a handler drains a backlog, with an inbox or without.

use anyhow::{Context, Result, bail, ensure};
use rocketmq_actors::{App, Outgoing, Producer};
use rocketmq_actors_sqlx::Database;
use sqlx::PgPool;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::Servers;
use super::handlers::{Payment, Shape};
use crate::measure::PATIENCE;

pub const TOPIC: &str = "payments";
const ACCOUNTS: i64 = 100_000;
/// The property that holds a payment's random key: the 32 digits of a UUID.
const KEY: &str = "payment";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Inbox {
    /// It is emptied before each turn
    Empty,
    /// It holds --inbox-rows old rows
    Full,
    /// The full one, with `inbox_key` and random keys
    Random,
}

impl Inbox {
    pub fn label(self) -> &'static str {
        match self {
            Self::Empty => "`Tx`, empty inbox",
            Self::Full => "`Tx`, full inbox",
            Self::Random => "`Tx`, full inbox, random `inbox_key`",
        }
    }

    /// The name of its group and its handler. They last for all rounds, and so do the keys' prefixes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "empty",
            Self::Full => "full",
            Self::Random => "random",
        }
    }

    async fn attach(self, app: App, pool: &PgPool) -> Result<App> {
        let prefix = if self == Self::Empty { "empty" } else { "full" };
        let app = Database::builder(pool.clone()).table_prefix(prefix).build().await?.attach(app);
        if self == Self::Empty {
            sqlx::raw_sql("TRUNCATE empty_inbox").execute(pool).await?;
        }
        Ok(match self {
            Self::Empty | Self::Full => app,
            Self::Random => app.inbox_key(self.name(), |it| it.property(KEY).map(str::to_owned)),
        })
    }
}

pub async fn create_accounts(pool: &PgPool) -> Result<()> {
    let create = "CREATE TABLE accounts (id bigint PRIMARY KEY, balance bigint NOT NULL)";
    sqlx::raw_sql(create).execute(pool).await?;
    let insert = sqlx::query("INSERT INTO accounts SELECT generate_series(1, $1), 0");
    insert.bind(ACCOUNTS).execute(pool).await?;
    sqlx::raw_sql("VACUUM ANALYZE accounts").execute(pool).await?;
    Ok(())
}

/// The payments at the end of the topic, which no group has read yet.
pub struct Backlog(Vec<Payment>);

impl Backlog {
    /// Accounts come in random order and repeat as late as they can, so calls hardly ever wait for
    /// each other's locks. Such waits would hide the inbox's cost.
    pub async fn send(servers: &Servers, count: usize) -> Result<Self> {
        let mut accounts = Vec::from_iter(1..=ACCOUNTS);
        fastrand::shuffle(&mut accounts);
        let payment = |&account| Payment { account, amount: fastrand::i64(1..=1000) };
        let payments = Vec::from_iter(accounts.iter().cycle().take(count).map(payment));
        let messages = payments.iter().map(|payment| {
            let key = format!("{:032x}", fastrand::u128(..));
            // Without an order key, thousands of messages in a row would go to one queue.
            let message = Outgoing::json(TOPIC, payment)?.order_key(payment.account.to_string());
            Ok(message.property(KEY, key))
        });
        let messages = messages.collect::<Result<Vec<_>>>()?;
        Producer::connect(&servers.config("")?).await?.send_batch(messages).await?;
        Ok(Self(payments))
    }

    /// Gives messages a second. The first and the last tenth do not count, since they hold the
    /// app's start and the wait for the last batch to fill.
    pub async fn drain(
        &self,
        servers: &Servers,
        shape: Shape,
        inbox: Option<Inbox>,
        concurrency: u32,
    ) -> Result<f64> {
        let (pool, name) = (&servers.pool, inbox.map_or("bare", Inbox::name));
        let app = App::new(servers.config(&format!(
            "[groups.{name}]\nhandlers = ['{name}']\nstart_from = 'first'\nconcurrency = {concurrency}"
        ))?);
        let (booked, mut calls) = mpsc::unbounded_channel();
        let (app, handler) = match inbox {
            None => (app.state(pool.clone()), shape.bare(name, booked)),
            Some(inbox) => (inbox.attach(app, pool).await?, shape.with_inbox(name, booked)),
        };
        let mut expected = balances(pool).await?;
        for payment in &self.0 {
            expected[payment.account as usize - 1] += payment.amount;
        }

        let app = app.handlers([handler.topic(TOPIC)]).start().await?;
        let (count, mut done, mut middle) = (self.0.len(), 0, Vec::new());
        while done < count {
            let call = timeout(PATIENCE, calls.recv()).await.ok().flatten();
            let (at, messages) = call.with_context(|| format!("only {done} messages came"))?;
            done += messages;
            if middle.last().is_none_or(|&(_, before)| before < count * 9 / 10)
                && done >= count / 10
            {
                middle.push((at, done));
            }
        }
        app.shutdown().await?;

        let found = balances(pool).await?;
        let wrong =
            found.iter().zip(&expected).filter(|(found, expected)| found != expected).count();
        ensure!(found == expected, "{wrong} accounts have a wrong balance");
        let [(began, first), .., (ended, last)] = middle[..] else {
            bail!("too few calls to time: use more --messages")
        };
        Ok((last - first) as f64 / (ended - began).as_secs_f64())
    }
}

async fn balances(pool: &PgPool) -> sqlx::Result<Vec<i64>> {
    sqlx::query_scalar("SELECT array_agg(balance ORDER BY id) FROM accounts").fetch_one(pool).await
}
