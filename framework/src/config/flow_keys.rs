//! The rows of the key table that say how much is pulled, buffered and run.

use std::time::Duration;

use rocketmq_actors_syntax::{MAX_DURATION, parse_duration};

use super::kinds::{Kind, duration, duration_in, integer, size};
use super::table::Table;
use super::{Concurrency, Limits, PullPlan, ShedPlan};

pub(super) fn calls() -> Kind<usize> {
    integer(1..=1_000_000)
}

pub(super) fn concurrency(table: &mut Table<'_>) -> Concurrency {
    table.or_table(
        "concurrency",
        calls().then(|calls| Ok(Concurrency::fixed(calls))),
        "64",
        "The most handler calls at once in this process. Too low, and slow calls hold up the \
         rest. Too high overloads what the handlers call, and a crash repeats more.",
        concurrency_range,
    )
}

fn concurrency_range(table: &mut Table<'_>) -> Concurrency {
    let min = table.or(
        "min",
        calls(),
        "1",
        "Where a [varying concurrency](flow-control.md#concurrency) begins, and its floor. Too \
         low, and a burst waits for it to grow.",
    );
    let max = table.required(
        "max",
        calls(),
        "Its ceiling, in a table that takes the number's place. Too high, and a service that \
         never slows down gets that many calls.",
    );
    if table.is_sound("max") && min > max {
        table.refuse("min", format!("is above max ({max}); lower it, or raise max"));
    }
    Concurrency { min, max }
}

pub(super) fn pull(table: &mut Table<'_>) -> PullPlan {
    PullPlan {
        batch_size: table.or(
            "batch_size",
            integer(1..=1024),
            "32",
            "The messages asked for in one pull. Too few cost round trips. A broker gives more \
             than 32 only if its own limits are raised.",
        ),
        interval: table.or(
            "interval",
            duration_in(Duration::ZERO..=Duration::from_secs(60)),
            "0s",
            "A rest after each pull that found messages. Above zero, a queue has one pull at a \
             time, so it yields at most `batch_size` messages in each interval.",
        ),
    }
}

pub(super) fn queue_limits(table: &mut Table<'_>) -> Limits {
    limits(
        table,
        [
            "A queue stops pulling while it holds this many unfinished messages. Too few leave \
             handlers idle.",
            "The same for the memory that they take, within `client.memory`.",
            "A queue pulls no further than this beyond its lowest unfinished offset, which bounds \
             what a crash repeats. Too small, and one slow message stops its queue.",
        ],
    )
}

pub(super) fn topic_limits(table: &mut Table<'_>) -> Limits {
    limits(table, ["The same for each topic, shared evenly among its queues in this process."; 3])
}

fn limits(table: &mut Table<'_>, [messages, bytes, span]: [&'static str; 3]) -> Limits {
    let count = || integer(1..=1_000_000_000);
    Limits {
        messages: table.optional("messages", count(), "no limit", messages),
        bytes: table.optional("bytes", size(1 << 10), "no limit", bytes).map(|bytes| bytes as u64),
        span: table.optional("span", count(), "no limit", span),
    }
}

pub(super) fn shed(table: &mut Table<'_>) -> ShedPlan {
    ShedPlan {
        lag: table.optional(
            "lag",
            integer(1..=1_000_000_000_000),
            "off",
            "Skips a message **for good** if more than this many wait behind it in its queue.",
        ),
        age: table.optional(
            "age",
            duration(),
            "off",
            "Skips a message **for good** if the broker stored it longer ago than this. A clock \
             that is ahead of the broker's skips more.",
        ),
    }
}

/// A rate, read as the time that each message takes of it.
pub(super) fn rate() -> Kind<Duration> {
    const EXPECTS: &str = "a rate such as 200/s, 30/min or 5/100ms";
    Kind::scalar(EXPECTS, |text| {
        let mistake = |cause: &str| format!("{text:?} {cause}; give {EXPECTS}");
        let (count, period) = text.split_once('/').ok_or_else(|| mistake("has no period"))?;
        let count = count.trim().parse::<u32>().ok().filter(|count| *count > 0);
        let count = count.ok_or_else(|| mistake("does not begin with a whole number above 0"))?;
        let period = period.trim();
        let one = if period.starts_with(char::is_alphabetic) { "1" } else { "" };
        let period = parse_duration(&format!("{one}{period}")).ok();
        let period =
            period.filter(|period| (Duration::from_millis(1)..=MAX_DURATION).contains(period));
        Ok(period.ok_or_else(|| mistake("has no period that is understood"))? / count)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_read_as_people_write_them_or_refused_with_the_cause() {
        let millis = |text: &str| rate().parse(&text.into()).map(|spacing| spacing.as_millis());
        for text in ["200/s", " 200 / sec ", "200/second", "12000/min", "20/100ms", "720000/h"] {
            assert_eq!(millis(text), Ok(5), "{text}");
        }
        for (text, cause) in [
            ("200", "has no period"),
            ("0/s", "whole number above 0"),
            ("1.000/s", "whole number above 0"),
            ("5/0s", "no period that is understood"),
            ("5/fortnight", "no period that is understood"),
        ] {
            assert!(millis(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
