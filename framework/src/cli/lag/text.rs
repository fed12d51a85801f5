//! Reports for people.

use std::time::Duration;

use super::report::{QueueRow, Report, Trend};
use crate::cli::output::{Page, clean, count, or_dash, place};
use crate::protocol::RETRY_PREFIX;
use crate::status::rough;

const BAR_WIDTH: usize = 10;
const OWNER_WIDTH: usize = 16;
/// What a group's line needs beside the name: the figures, and the start of a reason.
const BESIDE_NAME: usize = 62;
const NARROWEST_NAME: usize = 12;

/// A line for each group. Then all about each if `in_full`, or else each one's worst reason.
pub fn overview(reports: &[Report], in_full: bool, page: Page) -> String {
    let lines = reports.iter().map(|report| (&*report.group, figures(report)));
    let mut text = group_lines(lines, page).join("\n") + "\n";
    for report in reports {
        let more = match report.reasons.all() {
            _ if in_full => reasons(report, page) + &queues(report, page),
            [] => continue,
            [worst] => worst.render(page),
            [worst, others @ ..] => {
                let others = count(others.len(), "more reason");
                worst.render(page) + &page.note(" ", format_args!("({others}; see --queues)"))
            }
        };
        match reports {
            [_] => text += &more,
            _ => text += &format!("\nGroup {}\n{}", clean(&report.group), more.trim_start()),
        }
    }
    let mut warnings = Vec::from_iter(reports.iter().flat_map(|report| &report.warnings));
    warnings.sort();
    warnings.dedup();
    if !warnings.is_empty() {
        text.push('\n');
    }
    text.extend(warnings.iter().map(|warning| page.note("warning:", warning)));
    text
}

/// The cells of a group's line that follow its name.
pub fn figures(report: &Report) -> [String; 7] {
    [
        report.members.to_string(),
        number(report.lag),
        age(report.lag, report.lag_seconds),
        or_dash(report.rate.map(rate)),
        number(report.waiting_retries),
        report.dead_letters.map_or("?".to_owned(), number),
        or_dash(report.reasons.title()),
    ]
}

/// The titles, and then exactly one line for each group.
pub fn group_lines<'a>(
    groups: impl Iterator<Item = (&'a str, [String; 7])>,
    page: Page,
) -> Vec<String> {
    let room = page.width().saturating_sub(BESIDE_NAME).max(NARROWEST_NAME);
    let titles = ["GROUP", ">MEMBERS", ">LAG", ">AGE", ">RATE", ">RETRIES", ">DEAD", "REASON"];
    let rows = groups.map(|(name, [members, lag, age, rate, retries, dead, reason])| {
        [end_of(name, room), members, lag, age, rate, retries, dead, reason]
    });
    page.lines(titles, rows)
}

/// It begins with an empty line, if there are any.
pub fn reasons(report: &Report, page: Page) -> String {
    report.reasons.all().iter().map(|reason| format!("\n{}", reason.render(page))).collect()
}

/// A table for each topic, each after an empty line.
pub fn queues(report: &Report, page: Page) -> String {
    let longest = report.queues.iter().map(|row| row.lag).max().unwrap_or_default();
    let mut topics = Vec::from_iter(
        report.queues.chunk_by(|left, right| left.queue.topic() == right.queue.topic()),
    );
    let is_retries = |rows: &&[QueueRow]| rows[0].queue.topic().starts_with(RETRY_PREFIX);
    topics.retain(|rows| !is_retries(rows) || rows.iter().any(|it| it.lag > 0 || it.rate > 0.0));
    topics.sort_by_key(is_retries);
    let table = |rows: &[QueueRow]| {
        let titles = ["QUEUE", "OWNER", ">LAG", ">AGE", ">RATE", ">CAUGHT UP", " "];
        let lines = page.lines(titles, rows.iter().map(|row| cells(row, longest)));
        format!("\n{}\n{}\n", clean(rows[0].queue.topic()), lines.join("\n"))
    };
    topics.into_iter().map(table).collect()
}

/// It begins with an empty line, if there are any.
pub fn members(report: &Report, page: Page) -> String {
    let rows = report.member_rows.iter().map(|member| {
        [member.id.clone(), member.state.clone(), or_dash(member.queues), or_dash(member.running)]
    });
    let table = page.table(["MEMBER", "STATE", ">QUEUES", ">RUNNING"], rows);
    if report.member_rows.is_empty() { String::new() } else { format!("\n{table}") }
}

fn cells(row: &QueueRow, longest: u64) -> [String; 7] {
    let owner = match &row.owners[..] {
        [] => None,
        // Members differ at the end of the host, and in the process.
        [id] => Some(end_of(id.split('#').next().unwrap_or(id), OWNER_WIDTH)),
        several => Some(count(several.len(), "member")),
    };
    let time = row.seconds_to_catch_up.and_then(|it| Duration::try_from_secs_f64(it).ok());
    let caught_up = match row.trend {
        Trend::CaughtUp => "yes".to_owned(),
        Trend::KeepingUp => "keeping up".to_owned(),
        Trend::Gaining => format!("in {}", or_dash(time.map(rough))),
        Trend::Losing => "losing".to_owned(),
        Trend::Stalled => "stalled".to_owned(),
        Trend::NotReadable => "not readable".to_owned(),
    };
    let share = if row.trend == Trend::KeepingUp { 0.0 } else { row.lag as f64 };
    let bar = "█".repeat((share / longest.max(1) as f64 * BAR_WIDTH as f64).ceil() as usize);
    let (lag, age) = (row.lag.to_string(), age(row.lag, row.lag_seconds));
    [place(&row.queue), or_dash(owner), lag, age, rate(row.rate), caught_up, bar]
}

fn number(number: u64) -> String {
    match number {
        ..100_000 => number.to_string(),
        100_000..10_000_000 => format!("{}k", number / 1000),
        _ => format!("{}M", number / 1_000_000),
    }
}

fn age(lag: u64, seconds: Option<f64>) -> String {
    match seconds.map(|seconds| seconds as u64) {
        _ if lag == 0 => "-".to_owned(),
        None => "?".to_owned(),
        Some(seconds @ ..120) => format!("{seconds}s"),
        Some(seconds @ 120..7200) => format!("{}m", seconds / 60),
        Some(seconds @ 7200..172_800) => format!("{}h", seconds / 3600),
        Some(seconds) => format!("{}d", seconds / 86_400),
    }
}

fn rate(rate: f64) -> String {
    match rate > 0.0 && rate < 1.0 {
        true => format!("{rate:.1}/s"),
        false => format!("{}/s", number(rate.round() as u64)),
    }
}

fn end_of(name: &str, width: usize) -> String {
    match name.chars().count().checked_sub(width) {
        None | Some(0) => name.to_owned(),
        Some(over) => "…".chars().chain(name.chars().skip(over + 1)).collect(),
    }
}
