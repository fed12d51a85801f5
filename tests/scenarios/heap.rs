//! The heap stays within `client.memory` plus 16 MiB. Each member is a process that counts its own.

use std::time::Duration;

use harness::{Draft, Fixture, Keys, Process, Signal, code, padded};
use rocketmq_actors::{Bytes, Compression};
use serde_json::Value;

const MIB: usize = 1 << 20;
const MEMORY: usize = 8 * MIB;
const ALLOWED: usize = MEMORY + 16 * MIB;
const LONG_ERROR: usize = 2000;
/// No breaker stops the calls, and failed messages do not come back while the test runs.
const LATE_RETRIES: &str = "handlers.record = { breaker = false, retry.backoff = '1h' }";

fn start(fixture: &Fixture, more: &str, work_millis: u64, error_bytes: usize) -> Process {
    let snippet = format!("client.memory = {MEMORY}\ngroup.start_from = 'first'\n{more}");
    let settings = fixture.settings(&snippet).to_string();
    Process::measured(&settings, Duration::from_millis(work_millis), error_bytes)
}

fn figure(report: &Value, name: &str) -> usize {
    report[name].as_u64().unwrap() as usize
}

/// Waits until the member's reports are as `wanted`, and fails if its heap grows too large first.
async fn watch(member: &Process, what: &str, wanted: impl Fn(&[Value]) -> bool) {
    let is_over = |all: &[Value]| all.last().is_some_and(|it| figure(it, "peak") > ALLOWED);
    let reports = member.events.until(what, |all| is_over(all) || wanted(all)).await;
    let last = reports.last().unwrap();
    let (peak, calls) = (figure(last, "peak") as f64 / MIB as f64, figure(last, "calls"));
    println!("measured: a heap of {peak:.1} MiB after {calls} calls");
    assert!(!is_over(&reports), "the heap grew to {peak:.1} MiB within {calls} calls");
}

async fn until_calls(member: &Process, count: usize) {
    let has_made = |all: &[Value]| all.last().is_some_and(|it| figure(it, "calls") >= count);
    watch(member, &format!("{count} calls"), has_made).await;
}

/// Waits until the member has made calls, and then none for two seconds.
async fn until_still(member: &Process) {
    let is_still = |all: &[Value]| {
        let calls = |back| all.iter().rev().nth(back).map(|it| figure(it, "calls"));
        calls(0) > Some(0) && calls(0) == calls(20)
    };
    watch(member, "the calls to end", is_still).await;
}

fn small(count: usize) -> impl Iterator<Item = Draft> {
    (0..count).map(|number| Draft::new(padded(number, 100)))
}

#[tokio::test]
async fn the_heap_is_bounded_while_every_call_fails_with_a_long_error() {
    let fixture = Fixture::new(4).await;
    fixture.publish(small(12_000)).await;
    until_calls(&start(&fixture, LATE_RETRIES, 0, LONG_ERROR), 12_000).await;
}

#[tokio::test]
async fn the_heap_is_bounded_behind_an_open_breaker() {
    let fixture = Fixture::new(4).await;
    fixture.publish((0..2000).map(|number| Draft::new(padded(number, 16 << 10)))).await;
    let member = start(&fixture, "", 0, 100_000);
    let has_probed = |all: &[Value]| {
        let calls = |back| all.iter().rev().nth(back).map(|it| figure(it, "calls"));
        calls(0) > Some(18) && calls(0) == calls(5)
    };
    watch(&member, "the probes to slow down", has_probed).await;
}

#[tokio::test]
async fn the_heap_is_bounded_while_the_broker_refuses_hand_backs() {
    let fixture = Fixture::new(4).await;
    fixture.publish(small(20_000)).await;
    let (relayed, relay) = fixture.relayed().await;
    relay.refuse(&[code::SEND, code::SEND_BACK], 14, "the disk is full");
    until_still(&start(&relayed, LATE_RETRIES, 0, LONG_ERROR)).await;
}

#[tokio::test]
async fn the_heap_is_bounded_while_the_broker_refuses_the_dead_letters_of_many_queues() {
    let fixture = Fixture::new(256).await;
    fixture.publish(small(20_000)).await;
    let (relayed, relay) = fixture.relayed().await;
    relay.refuse(&[code::SEND, code::SEND_BACK], 14, "the disk is full");
    let settings = "handlers.record = { breaker = false, retry.attempts = 1 }";
    until_still(&start(&relayed, settings, 0, LONG_ERROR)).await;
}

#[tokio::test]
async fn the_heap_is_bounded_while_every_key_fails_with_a_huge_error() {
    let fixture = Fixture::new(4).await;
    fixture.publish_keyed(&Keys(Vec::from_iter(0..20_000)), 100).await;
    let settings = format!("group.order = 'key'\n{LATE_RETRIES}");
    until_still(&start(&fixture, &settings, 0, 100_000)).await;
}

#[tokio::test]
async fn the_heap_is_bounded_with_bodies_that_inflate_to_megabytes() {
    let fixture = Fixture::new(16).await;
    let message = fixture.compressed(3 * MIB, Compression::Zstd).await;
    fixture.publish((0..96).map(|_| message())).await;
    until_calls(&start(&fixture, "", 50, 0), 96).await;
}

#[tokio::test]
async fn the_heap_is_bounded_when_the_long_polls_of_a_thousand_queues_answer_at_once() {
    let fixture = Fixture::new(1000).await;
    let send_to_each = async |body: Bytes| {
        for queue in &fixture.queues {
            fixture.referee.send(queue, Draft::new(body.clone())).await;
        }
    };
    send_to_each("small".into()).await;
    let member = start(&fixture, "", 20, 0);
    until_calls(&member, 1000).await;

    member.signal(Signal::SIGSTOP);
    send_to_each(padded(0, 64 << 10).into()).await;
    member.signal(Signal::SIGCONT);
    until_calls(&member, 2000).await;
}
