//! Judges the tables by what the broker holds.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use harness::{Fixture, Payment, Stored, eventually_within};

use super::books::{ACCOUNTS, Account, Books};
use super::members::Repeats;

/// Only a failing test pays it. It allows for a backlog on a busy machine.
const RECOVERY: Duration = Duration::from_secs(120);

fn payment(message: &Stored) -> Payment {
    serde_json::from_slice(&message.body).unwrap()
}

async fn until_no_lag(group: &Fixture, what: &str) {
    let lags = async || {
        let mut lags = Vec::new();
        for (queue, committed) in group.queues.iter().zip(group.committed().await) {
            lags.push(group.referee.end(queue).await.abs_diff(committed.unwrap_or(0)));
        }
        lags
    };
    eventually_within(RECOVERY, what, lags, |lags| lags.iter().all(|lag| *lag == 0)).await;
}

/// Waits until nothing is left to do, without a look at the results.
pub async fn until_settled(books: &Books, payments: &Fixture, events: &Fixture) {
    let what = |state| format!("{state} on {}", books.kind());
    until_no_lag(payments, &what("the last payment")).await;
    let rows = async || books.outbox_rows().await;
    eventually_within(RECOVERY, &what("an empty outbox"), rows, |rows| *rows == 0).await;
    until_no_lag(events, &what("the last event")).await;
}

fn accounts_after(payments: impl Iterator<Item = Payment>) -> Vec<Account> {
    let mut accounts = vec![Account::default(); ACCOUNTS as usize];
    for Payment { number, account, amount } in payments {
        accounts[account as usize].balance += amount;
        accounts[account as usize].history.push(number);
    }
    accounts
}

/// In both tables, each account must list exactly the payments that its queue holds, in the
/// queue's order. Copies with a business key count once, and any other copy is a payment.
pub async fn judge(
    books: &Books,
    payments: &Fixture,
    events: &Fixture,
    confirmed: &[Payment],
    repeats: &Repeats,
) {
    let kind = books.kind();
    let held = payments.referee.read_queues(&payments.queues).await;
    let held = Vec::from_iter(held.iter().map(payment));
    let numbers = BTreeSet::from_iter(held.iter().map(|it| it.number));
    let lost = Vec::from_iter(confirmed.iter().filter(|it| !numbers.contains(&it.number)));
    assert!(lost.is_empty(), "the broker has lost {lost:?}");

    let mut keys = BTreeSet::new();
    let (due, resent): (Vec<Payment>, Vec<Payment>) =
        held.iter().partition(|it| it.business_key().is_none_or(|key| keys.insert(key)));
    let expected = accounts_after(due.iter().copied());
    assert!(expected.iter().all(|it| it.history.len() > 1), "{kind}: an account had no traffic");

    // The outbox may send a row again, but only under its first id.
    let published = events.referee.read_queues(&events.queues).await;
    let mut ids = BTreeSet::new();
    let firsts = published.iter().filter(|it| ids.insert(&it.properties["UNIQ_KEY"]));
    let announced = accounts_after(firsts.map(payment));
    println!(
        "{kind}: {} payments and {} copies with a business key; {} events and {} copies; \
         repeats dropped: {repeats:?}",
        due.len(),
        resent.len(),
        ids.len(),
        published.len() - ids.len(),
    );

    for (place, found) in [
        ("the first group's table", books.accounts("booked").await),
        ("the events' topic", announced),
        ("the second group's table", books.accounts("audited").await),
    ] {
        assert_eq!(found.len(), expected.len());
        for (account, (found, expected)) in found.iter().zip(&expected).enumerate() {
            assert_eq!(found, expected, "{kind}: account {account} in {place}");
        }
    }
    assert_eq!(books.outbox_rows().await, 0, "{kind}: rows in the outbox");
    for group in [payments, events] {
        let letters = group.referee.read(&format!("%DLQ%{}", group.group)).await;
        assert!(letters.is_empty(), "{kind}: dead letters {letters:?}");
    }

    // The faults must have caused repeats for each handler, beyond the producer's own.
    let mut own = BTreeMap::from(["book", "book_batch", "audit", "audit_batch"].map(|it| (it, 0)));
    resent.iter().for_each(|it| *own.get_mut(it.booker()).unwrap() += 1);
    for (handler, own) in own {
        assert!(repeats[handler] > own, "{kind}: {handler} met too few repeats");
    }
}
