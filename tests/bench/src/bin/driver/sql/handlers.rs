//! The handlers under test. Each has a twin that differs only in where its transaction comes from.

use std::collections::BTreeMap;
use std::time::Instant;

use rocketmq_actors::{Batch, Handler, Json, State};
use rocketmq_actors_sqlx::Tx;
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool, Postgres};
use tokio::sync::mpsc::UnboundedSender;

const BATCH_SIZE: usize = 100;

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Payment {
    pub account: i64,
    pub amount: i64,
}

/// Gets the time at which a call has run its statements, and the number of its messages.
pub type Booked = UnboundedSender<(Instant, usize)>;

#[derive(Clone, Copy)]
pub enum Shape {
    Single,
    Batch,
    Unnest,
}

impl Shape {
    pub fn label(self) -> &'static str {
        match self {
            Self::Single => "One message",
            Self::Batch => "Batch of 100",
            Self::Unnest => "Batch of 100 in one statement",
        }
    }

    pub fn target(self) -> &'static str {
        match self {
            Self::Single => "70%",
            Self::Batch => "90%",
            Self::Unnest => "",
        }
    }

    pub fn bare(self, name: &str, booked: Booked) -> Handler {
        let call = async move |payments: Vec<Payment>, pool: PgPool| {
            let mut transaction = pool.begin().await?;
            self.book(payments, &mut transaction, &booked).await?;
            transaction.commit().await
        };
        match self {
            Self::Single => Handler::from_fn(
                name,
                async move |Json(payment): Json<Payment>, State(pool): State<PgPool>| {
                    call(vec![payment], pool).await
                },
            ),
            Self::Batch | Self::Unnest => Handler::from_fn(
                name,
                async move |batch: Batch<Json<Payment>>, State(pool): State<PgPool>| {
                    call(payments(batch), pool).await
                },
            )
            .batch_size(BATCH_SIZE),
        }
    }

    pub fn with_inbox(self, name: &str, booked: Booked) -> Handler {
        match self {
            Self::Single => Handler::from_fn(
                name,
                async move |Json(payment): Json<Payment>, mut tx: Tx<Postgres>| {
                    self.book(vec![payment], &mut tx, &booked).await
                },
            ),
            Self::Batch | Self::Unnest => Handler::from_fn(
                name,
                async move |batch: Batch<Json<Payment>>, mut tx: Tx<Postgres>| {
                    self.book(payments(batch), &mut tx, &booked).await
                },
            )
            .batch_size(BATCH_SIZE),
        }
    }

    async fn book(
        self,
        payments: Vec<Payment>,
        connection: &mut PgConnection,
        booked: &Booked,
    ) -> sqlx::Result<()> {
        match self {
            Self::Single | Self::Batch => update_each(&payments, connection).await?,
            Self::Unnest => update_all(&payments, connection).await?,
        }
        // Nobody listens any more if the turn has failed.
        _ = booked.send((Instant::now(), payments.len()));
        Ok(())
    }
}

/// They are sorted by account, so that two batches cannot deadlock.
fn payments(batch: Batch<Json<Payment>>) -> Vec<Payment> {
    let mut payments = Vec::from_iter(batch.into_iter().map(|Json(payment)| payment));
    payments.sort_by_key(|payment| payment.account);
    payments
}

async fn update_each(payments: &[Payment], connection: &mut PgConnection) -> sqlx::Result<()> {
    for payment in payments {
        let update = sqlx::query("UPDATE accounts SET balance = balance + $1 WHERE id = $2");
        update.bind(payment.amount).bind(payment.account).execute(&mut *connection).await?;
    }
    Ok(())
}

async fn update_all(payments: &[Payment], connection: &mut PgConnection) -> sqlx::Result<()> {
    // One statement changes a row only once.
    let mut totals = BTreeMap::<i64, i64>::new();
    for payment in payments {
        *totals.entry(payment.account).or_default() += payment.amount;
    }
    let (accounts, amounts): (Vec<i64>, Vec<i64>) = totals.into_iter().unzip();
    let update = sqlx::query(
        "UPDATE accounts SET balance = balance + amount \
         FROM unnest($1::bigint[], $2::bigint[]) AS payments (account, amount) WHERE id = account",
    );
    update.bind(accounts).bind(amounts).execute(connection).await.map(drop)
}
